"""What goes into a replica's next step, and what its result changes."""

from shardline_router.scheduling.plan import Plan, Sampled
from shardline_router.scheduling.replica import Replica
from shardline_router.scheduling.sequence import DECODING, FINISHED, PREFILLING, Sequence
from shardline_router.scheduling.timeline import Stage

_COMPUTING = Stage.PREFILL, Stage.IMAGE_ENCODING  # a prompt


def takes_a_step(replica: Replica, waiting: int) -> bool:
    in_flight, capacity = replica.in_flight, replica.capacity
    if not replica.up or len(in_flight) == capacity.steps_in_flight:
        return False
    if not (in_flight and capacity.whole_steps):
        return True
    if in_flight[-1].prefill_tokens or replica.preempted or (waiting and replica.free_places):
        return False
    speculating = _speculating(replica)
    return all(each.can_decode(speculating) for each in replica.members)


def plan_decodes(replica: Replica, plan: Plan, now: float) -> None:
    """One token for each decoding sequence, with drafts where they are cheap.

    Room is made here for prompts too, most urgent first, so that no victim is in the step yet.
    A block that a decode fills is published only when its sequence takes another, or ends.
    """
    speculating, decoding = _speculating(replica), []
    for sequence in replica.members:
        if sequence.can_decode(speculating):
            if sequence.planned + 1 == sequence.max_length:
                continue  # the last of all is on its way
            if sequence.planned < sequence.allocation.covered or replica.make_room(sequence, now):
                decoding.append(sequence)
        elif sequence.status is PREFILLING and sequence.least_end > sequence.allocation.covered:
            replica.make_room(sequence, now)
    plan.add_chunks(decoding, 1, samples=1)
    plan.decodes = len(decoding)
    for chunk, sequence in enumerate(decoding if speculating or replica.cache.states else ()):
        if speculating:
            drafts = _draft(replica, sequence)
            plan.draft_ids += drafts
            sequence.drafted = len(drafts)
            plan.lengths[chunk] = plan.sample_counts[chunk] = 1 + len(drafts)
        replica.cache.route_states(plan, chunk, 1, sequence.drafted)
    for chunk, sequence in enumerate(decoding):
        if sequence.allocation.unsent or sequence.mask is not None:
            plan.inform_shards(chunk)
        sequence.planned += 1
        sequence.chunks_in_flight += 1
        sequence.scheduled += 1


def plan_prefills(replica: Replica, plan: Plan, now: float) -> None:
    """Chunks of prompts, most urgent first, within the budgets of tokens and of time."""
    prefilling = [each for each in replica.members if each.status is PREFILLING]
    if not prefilling:
        return
    cost, cache = replica.capacity.cost, replica.cache
    contexts = [each.planned for each in replica.members if each.status is DECODING]
    seconds = cost.prefill_allowance(len(contexts), sum(contexts))
    for sequence in prefilling:
        if sequence.awaits_mask:
            continue
        if not sequence.allocation.joined:
            cache.reattach(sequence)
            if cache.awaits_snapshot(sequence, plan):
                continue
        start, budget = sequence.planned, replica.prefill_budget.tokens - plan.prefill_tokens
        remaining = len(sequence.tokens) - start
        limit = min(remaining, budget, cache.reach(sequence) - start)
        length = cost.longest_chunk(start, seconds, limit)
        if not length and plan.prefill_tokens:
            break
        encoded = len(plan.encodes)
        end = _outside_spans(sequence, plan, start + max(length, 1), cache.reach(sequence))
        length = _with_images(replica, sequence, plan, end, seconds) - start
        if not length:
            break
        tokens = sum(len(run.places) for run in plan.encodes[encoded:])
        replica.tally.encoded_image_tokens += tokens
        seconds -= cost.of_chunk(start, length) + tokens * cost.image_token_seconds
        cache.grow(sequence, start + length)
        _count_prompt(replica, sequence)
        if sequence.timeline.stage in (Stage.PREFILL_WAIT, *_COMPUTING):
            sequence.timeline.enter(Stage.IMAGE_ENCODING if tokens else Stage.PREFILL, now)
        _add_prefill(replica, plan, sequence, length, samples=length == remaining)
        if length < remaining:
            break  # those behind it may share the rest of its prompt
    for sequence in plan.sequences[plan.decodes :]:
        cache.trim(sequence)


def record(
    replica: Replica, token_counts: list[int], token_ids: list[int], now: float
) -> list[Sampled]:
    """Take the result of the oldest step in flight. A chunk that failed ends its sequence."""
    plan = replica.in_flight.popleft()
    replica.prefill_budget.succeed(plan.prefill_tokens)
    _time_prefills(plan, now)
    sampled: list[Sampled] = []
    end = 0
    for chunk, (sequence, count) in enumerate(zip(plan.sequences, token_counts, strict=True)):
        start, end = end, end + count
        sequence.chunks_in_flight -= 1
        if sequence.status is FINISHED or not plan.sample_counts[chunk]:
            continue
        sequence.scheduled -= 1
        if count == 1 and not sequence.drafted:  # nearly always
            reason = sequence.append(token_ids[start])
            sampled.append((sequence, chunk, start, 0, reason))
            if reason:
                replica.cancel(sequence, now)
            continue
        if sequence.drafted and count:
            _settle_drafts(replica, sequence, accepted=count - 1)
        reason = None
        for offset in range(start, end):
            reason = sequence.append(token_ids[offset])
            sampled.append((sequence, chunk, offset, offset - start, reason))
            if reason:
                break
        if reason or not count:
            replica.cancel(sequence, now)
    return sampled


def _outside_spans(sequence: Sequence, plan: Plan, end: int, reach: int) -> int:
    """Where a chunk may end. A step's first prompt gets a whole span, however long that takes."""
    if (span := sequence.span_around(end)) is None:
        return end
    if span.start > sequence.planned:
        return span.start
    return span.stop if not plan.prefill_tokens and span.stop <= reach else sequence.planned


def _with_images(replica: Replica, sequence: Sequence, plan: Plan, end: int, seconds: float) -> int:
    """How far towards `end` a chunk has its embeddings. A step may always encode one run."""
    start, each = sequence.planned, replica.capacity.cost.image_token_seconds
    for run in sequence.images:
        if max(run.places.start, start) >= min(run.places.stop, end):
            continue
        if run not in replica.images:
            seconds -= len(run.places) * each
            if seconds < 0 and (plan.encodes or plan.prefill_tokens):
                return max(run.places.start, start)
        if not replica.images.hold(run, plan):
            return max(run.places.start, start)
    return end


def _speculating(replica: Replica) -> bool:
    capacity = replica.capacity
    return capacity.speculate > 0 and capacity.cost.drafts_are_cheap(len(replica.members))


def _add_prefill(
    replica: Replica, plan: Plan, sequence: Sequence, length: int, *, samples: bool
) -> None:
    chunk = len(plan.sequences)
    plan.add_chunks([sequence], length, int(samples))
    plan.inform_shards(chunk)
    plan.prefill_tokens += length
    replica.cache.route_states(plan, chunk, length)
    sequence.planned += length
    sequence.chunks_in_flight += 1
    if samples:
        sequence.scheduled += 1
        sequence.status = DECODING
    replica.cache.publish(sequence)


def _draft(replica: Replica, sequence: Sequence) -> list[int]:
    limit = min(replica.capacity.speculate, sequence.max_length - len(sequence.tokens) - 1)
    if sequence.mask is not None or not limit:
        return []
    if sequence.scheduled:
        sequence.drafter.skip()
        return []
    drafts = sequence.drafter.propose(sequence.tokens, limit)
    # A guess is never worth a preemption.
    if states := replica.cache.states:
        del drafts[states.pool.available :]
    return drafts if replica.cache.grow(sequence, len(sequence.tokens) + len(drafts)) else []


def _settle_drafts(replica: Replica, sequence: Sequence, accepted: int) -> None:
    sequence.drafter.learn(accepted)
    replica.tally.drafted_tokens += sequence.drafted
    replica.tally.accepted_drafts += accepted
    sequence.drafted = 0
    if sequence.status is DECODING:  # and not preempted since
        sequence.planned += accepted


def _count_prompt(replica: Replica, sequence: Sequence) -> None:
    if sequence.cached_tokens is None:
        sequence.cached_tokens = sequence.planned
        replica.tally.prompt_tokens += sequence.prompt_length
        replica.tally.cached_tokens += sequence.planned


def _time_prefills(plan: Plan, now: float) -> None:
    """A step has ended. Its decodes change no stage: every way to decoding is a prefill."""
    for chunk in range(plan.decodes, len(plan.sequences)):
        sequence = plan.sequences[chunk]
        if plan.sample_counts[chunk]:
            if sequence.status is DECODING:  # and neither preempted nor ended since
                sequence.timeline.enter(Stage.DECODE, now)
        elif sequence.timeline.stage in _COMPUTING and sequence.chunks_in_flight == 1:
            sequence.timeline.enter(Stage.PREFILL_WAIT, now)
