"""One candidate's tokens, and how far the shards have got with them."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from shardline_router.events import FinishReason
from shardline_router.request import Candidate, Request
from shardline_router.scheduling.accounts import Key
from shardline_router.scheduling.cache.manager import BlockTable
from shardline_router.scheduling.cache.states import StateTable
from shardline_router.scheduling.drafts import Drafter, ModelDrafter
from shardline_router.scheduling.queue import Waiter
from shardline_router.scheduling.timeline import Stage


class Status(Enum):
    """As planned: steps in flight count as done. The middle three hold a place on a replica."""

    WAITING = auto()
    PREFILLING = auto()
    DECODING = auto()
    PREEMPTED = auto()  # by a full cache or a crash: it has no blocks, and will be computed afresh
    FINISHED = auto()


# Every token reads these, and looking up an enum's member is slow.
WAITING, PREFILLING, DECODING, PREEMPTED, FINISHED = Status


@dataclass(slots=True)
class Allocation:
    """What a sequence holds of a replica's cache."""

    tables: list[BlockTable]  # one for each cache group
    states: StateTable | None = None  # of a model with recurrent layers
    resets: int = 0  # of the prefix cache, when it was attached
    covered: int = 0  # positions that every table reaches
    published: int = 0  # leading blocks that the prefix cache has been offered
    joined: bool = False  # the shards have its tokens
    unsent: list[tuple[int, int, int]] = field(default_factory=list)  # group, column and block


class Sequence(Waiter):
    """Invariant: planned <= len(tokens) + scheduled <= max_length."""

    # Every step reads every sequence, and beyond 30 attributes a dict would scatter them.
    __slots__ = (
        "_cleared_at",
        "_end_ids",
        "_guided",
        "adapter_slot",
        "allocation",
        "block_keys",
        "cached_tokens",
        "chunks_in_flight",
        "drafted",
        "drafter",
        "images",
        "mask",
        "max_length",
        "on_standby",
        "planned",
        "prompt_length",
        "request",
        "scheduled",
        "seed",
        "slot",
        "source_length",
        "spans",
        "status",
        "tokens",
        "version",
    )

    def __init__(self, request: Request, candidate: Candidate, now: float, key: Key = None) -> None:
        super().__init__(request, request.priority, now, key, len(candidate.prompt_ids))
        self.request = request
        self.seed = candidate.seed
        self._end_ids = request.sampling.end_ids  # copied, as every token reads them
        self._guided = request.grammar is not None
        self.tokens = list(candidate.prompt_ids)  # the prompt, then every token recorded
        self.source_length = 0 if candidate.start_id is None else len(self.tokens)
        if candidate.start_id is not None:  # the last token is never cached, so there is room
            self.tokens.append(candidate.start_id)
        self.images, self.spans = candidate.images, candidate.spans
        if self.images:  # or the time taken would tell that someone else has sent one
            salt = request.cache_salt.encode(errors="surrogatepass")
            self.images = tuple(replace(run, key=salt + run.key) for run in self.images)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + candidate.max_new_tokens
        self.cached_tokens: int | None = None  # of the prompt; known once it first runs
        self.mask: bytes | None = None  # under a grammar, what may follow `tokens`
        self.drafter: Drafter | ModelDrafter = Drafter()

        self.status = WAITING
        self.on_standby = False  # it was accepted beyond a limit, for its key's share
        self.slot = -1  # while it holds a place
        self.adapter_slot: int | None = None  # likewise
        self.version: object = None  # of the weights that answer it; None until that is decided
        self.allocation = Allocation([])
        self.block_keys: list[bytes] = []  # of its leading full blocks, for the prefix cache
        self.planned = 0  # positions that are computed, or will be by a step in flight

        self.chunks_in_flight = 0
        self.scheduled = 0  # tokens that steps in flight are sure to sample
        self.drafted = 0  # guesses that a step in flight is checking
        self._cleared_at = 0  # the length at which it has got past its crashes

    @property
    def ended(self) -> bool:
        return self.status is FINISHED

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.request.score_prompt and not self.generated

    @property
    def awaits_mask(self) -> bool:
        return self._guided and (self.mask is None or self.scheduled > 0)

    def span_around(self, end: int) -> range | None:
        """The span that a chunk would cut by ending there."""
        return next((span for span in self.spans if span.start < end < span.stop), None)

    @property
    def least_end(self) -> int:
        """Of its next chunk."""
        span = self.span_around(self.planned + 1) if self.spans else None
        return span.stop if span else self.planned + 1

    def can_decode(self, speculating: bool) -> bool:
        """Whether it can decode in the step that is being planned."""
        if self.status is not DECODING or self.drafted or (self._guided and self.awaits_mask):
            return False
        # Drafts need its last token, so it waits for one that might give some.
        return not (speculating and self.scheduled and self.drafter.may_propose_next(self.tokens))

    def note_crash(self) -> None:
        super().note_crash()
        reached = len(self.tokens) + max(self.scheduled + self.drafted, 1)
        self._cleared_at = max(self._cleared_at, reached)

    def end(self, now: float) -> None:
        self.status = FINISHED
        self.lane.release(self)
        self.timeline.enter(Stage.DELIVERY, now)

    def append(self, token_id: int) -> FinishReason | None:
        """Record a sampled token, and say whether it is the last."""
        self.tokens.append(token_id)
        self.mask = None
        if self.crashes and len(self.tokens) >= self._cleared_at:
            self.crashes, self.suspect = 0, False
        if token_id in self._end_ids:
            return "eos_token"
        return "length" if len(self.tokens) == self.max_length else None
