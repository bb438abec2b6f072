"""One candidate's tokens, and how far the shards have got with them."""

from shardline_router.events import FinishReason
from shardline_router.request import Candidate, Request
from shardline_router.scheduling.drafts import Drafter
from shardline_router.scheduling.queue import Waiter
from shardline_router.scheduling.timeline import Stage


class Sequence(Waiter):
    """Invariant: planned <= len(tokens) + promised <= max_length.

    It waits in the queue, then holds a slot until it ends. While it holds a slot it is
    prefilling, decoding, or preempted, which is to have no blocks.
    """

    def __init__(self, request: Request, candidate: Candidate, now: float) -> None:
        super().__init__(request.priority, now)
        self.request = request
        self.seed = candidate.seed
        self._end_ids = request.sampling.end_ids  # copied, as every token reads them
        self._guided = request.grammar is not None
        self.tokens = list(candidate.prompt_ids)  # the prompt, then every token recorded
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + candidate.max_new_tokens
        self.ended = False
        self.cached_tokens: int | None = None  # of the prompt; known once it first runs
        self.mask: bytes | None = None  # under a grammar, what may follow `tokens`
        self.drafter = Drafter()

        self.slot: int | None = None
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # of its leading full blocks, for the prefix cache
        self.published = 0  # leading blocks that the prefix cache has been offered
        self.blocks_sent = 0  # leading blocks that the shards know of; 0 until it has joined
        self.planned = 0  # positions that are cached, or will be by a step in flight
        self.decoding = False

        self.rows_in_flight = 0
        self.scheduled = 0  # tokens that steps in flight are sure to sample
        self.drafted = 0  # guesses that a step in flight is checking

        self.crashes = 0  # that it has been in since it last got further
        self.cleared_at = 0  # the length at which it has got further

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.request.score_prompt and not self.generated

    @property
    def awaits_mask(self) -> bool:
        return self._guided and (self.mask is None or self.scheduled > 0)

    @property
    def suspect(self) -> bool:
        return self.crashes >= 2

    def can_decode(self, speculating: bool) -> bool:
        """Whether it can have a decoding row in the step that is being planned."""
        if not self.decoding or self.drafted or self.awaits_mask:
            return False
        # Drafts need its last token, so it waits for one that might give some.
        return not (speculating and self.scheduled and self.drafter.may_propose_next(self.tokens))

    def end(self, now: float) -> None:
        self.ended = True
        self.timeline.enter(Stage.DELIVERY, now)

    def append(self, token_id: int) -> FinishReason | None:
        """Record a sampled token, and say whether it is the last."""
        self.tokens.append(token_id)
        self.mask = None
        if self.crashes and len(self.tokens) >= self.cleared_at:
            self.crashes = 0
        if token_id in self._end_ids:
            return "eos_token"
        return "length" if len(self.tokens) == self.max_length else None
