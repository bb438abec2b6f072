"""The state machine whose invariants are the limits.

Sequences go from being validated (`reserve`), to the queue (`submit`), to a place on a replica
(`plan`), and out (`steps.record`, `cancel`). Each limit is tested before the one move that could
break it, and every gauge is read from this state.
"""

from functools import cache
from itertools import islice

from shardline_router.config import Limits
from shardline_router.errors import InvalidRequest, Overloaded
from shardline_router.scheduling import steps
from shardline_router.scheduling.concat_policy import Admission
from shardline_router.scheduling.placement import choose
from shardline_router.scheduling.plan import Plan
from shardline_router.scheduling.queue import WaitQueue
from shardline_router.scheduling.replica import Replica
from shardline_router.scheduling.sequence import WAITING, Sequence
from shardline_router.scheduling.timeline import Stage


class Scheduler:
    def __init__(self, limits: Limits, replicas: int = 1) -> None:
        self.limits = limits
        self.queue: WaitQueue[Sequence] = WaitQueue()
        self.replicas = [Replica(limits) for _ in range(replicas)]
        self.validating = 0
        self._admissions: list[Admission] = []
        self._steps = 0

    @property
    def placed(self) -> int:
        return sum(len(replica.members) for replica in self.replicas)

    @property
    def concurrent(self) -> int:
        return self.validating + len(self.queue) + self.placed

    @property
    def delay_ends(self) -> float | None:
        """When `plan` should be called again though nothing has happened."""
        if self.queue.reason is not Stage.QUEUE_DELAY:
            return None
        return self.queue.head.submitted + self.limits.max_queue_delay

    def reserve(self, count: int) -> None:
        """Count sequences that are being validated, until `unreserve`."""
        limit = self.limits.max_concurrent_requests
        if count > limit:
            raise InvalidRequest(
                f"the request needs {count} sequences, and --max-concurrent-requests is {limit}"
            )
        if self.concurrent + count > limit:
            raise Overloaded(f"Model is overloaded: --max-concurrent-requests is {limit}")
        queue_limit = self.limits.max_queued_requests
        # Spares an overloaded router the validating of what `submit` would refuse as overload.
        hopeless = len(self.queue) == queue_limit and count <= len(self.queue) + 1
        if hopeless and not any(replica.free_places for replica in self.replicas):
            raise self._queue_full()
        self.validating += count

    def unreserve(self, count: int) -> None:
        self.validating -= count

    def submit(self, sequences: list[Sequence], now: float) -> None:
        """Queue a request's sequences, which were reserved, or refuse them all."""
        for sequence in sequences:
            self.queue.push(sequence)
        if len(self.queue) == len(sequences):
            self.explain_queue(now)
        limit = self.limits.max_queued_requests
        if limit is None or len(self.queue) <= limit:
            return
        self._admit(now, waive=True)  # nobody is refused while policy alone keeps a place empty
        if len(self.queue) <= limit:
            return
        for sequence in sequences:
            self.cancel(sequence, now)
        most = self._room_when_idle(sequences) + limit
        if len(sequences) > most:
            raise InvalidRequest(
                f"the request needs {len(sequences)} sequences, and the batch and the queue "
                f"together hold {most} like them (--max-queued-requests is {limit})"
            )
        raise self._queue_full()

    def explain_queue(self, now: float) -> None:
        """Note what holds back its head, after a change that no admission has yet seen."""
        if self.queue:
            obstacles = [replica.obstacle([self.queue.head]) for replica in self.replicas]
            self.queue.hold(_chief(obstacles) or Stage.QUEUE_STEP, now)

    def cancel(self, sequence: Sequence, now: float) -> None:
        """End a submitted sequence wherever it is. Its chunks in flight will be ignored."""
        if sequence.status is WAITING:
            self.queue.remove(sequence, now)
            sequence.end(now)
        elif not sequence.ended:
            next(replica for replica in self.replicas if sequence in replica).cancel(sequence, now)

    def plan(self, replica: Replica, now: float) -> Plan | None:
        """A replica's next step, if it has work and may be sent another."""
        if not steps.takes_a_step(replica, len(self.queue)):
            return None
        plan = Plan(self._steps)
        # Blocks go to those that run, then to those that were interrupted, then to newcomers.
        replica.isolate_suspect(now)
        steps.plan_decodes(replica, plan, now)
        replica.resume()
        self._rescue(replica)
        self._admit(now, waive=False)
        steps.plan_prefills(replica, plan, now)
        if not plan.sequences:
            return None
        replica.in_flight.append(plan)
        replica.policy.steps_since_admission += 1
        self._steps += 1
        return plan

    def take_admissions(self) -> list[Admission]:
        """Those made since the last call, less the sequences that were then refused."""
        admissions, self._admissions = self._admissions, []
        return [
            Admission(kept, concat)
            for sequences, concat in admissions
            if (kept := [sequence for sequence in sequences if not sequence.ended])
        ]

    def _queue_full(self) -> Overloaded:
        limit = self.limits.max_queued_requests
        return Overloaded(f"Model is overloaded: --max-queued-requests is {limit}")

    def _stranded(self) -> list[tuple[Replica, Sequence]]:
        """On replicas that are down. Suspects stay there, so as not to take another down."""
        lost = (replica for replica in self.replicas if not replica.up)
        return [(replica, each) for replica in lost for each in replica.members if not each.suspect]

    def _rescue(self, replica: Replica) -> None:
        for lost, sequence in self._stranded():
            if replica.obstacle([sequence]):
                return
            lost.remove(sequence)
            replica.place(sequence)

    def _admit(self, now: float, *, waive: bool) -> None:
        if not self.queue:
            return
        if self._stranded():  # they come first, and may need the blocks that a newcomer would get
            self.queue.hold(Stage.QUEUE_RESTART, now)
            return
        admissions: dict[Replica, Admission] = {}
        # A replica's policy is asked once, before any of these newcomers has joined it.
        policy = cache(lambda replica: None if waive else self._policy_obstacle(replica, now))
        while self.queue:
            head = self.queue.head
            obstacles = {replica: replica.obstacle([head]) for replica in self.replicas}
            reason = _chief(list(obstacles.values()))
            if not reason:
                roomy = [replica for replica, obstacle in obstacles.items() if not obstacle]
                replica = choose(roomy, head, lambda replica: not policy(replica))
                reason = policy(replica)
            if reason:
                self.queue.hold(reason, now)
                break
            if replica not in admissions:
                admissions[replica] = Admission(
                    [], replica.policy.reason if replica.members else None
                )
                replica.policy.steps_since_admission = 0
            self.queue.remove(head, now)
            head.timeline.enter(Stage.PREFILL_WAIT, now)
            replica.place(head)
            admissions[replica].sequences.append(head)
        self._admissions += admissions.values()

    def _policy_obstacle(self, replica: Replica, now: float) -> Stage | None:
        """Why a replica that has room should wait to fill a batch."""
        if not replica.members:
            gathering = now < self.queue.head.submitted + self.limits.max_queue_delay
            full = len(self.queue) >= replica.free_places or not gathering
            return None if full or replica.obstacle(list(self.queue)) else Stage.QUEUE_DELAY
        minimum = replica.policy.minimum(len(replica.members), replica.free_places)
        if len(self.queue) < minimum or replica.obstacle(list(islice(self.queue, minimum))):
            return Stage.QUEUE_CONCAT_POLICY
        return None

    def _room_when_idle(self, sequences: list[Sequence]) -> int:
        room = 0
        for replica in self.replicas:
            lengths = [each.prompt_length for each in sequences[room:]]
            fitting = min((m.fit_when_idle(lengths) for m in replica.cache.managers), default=0)
            room += min(fitting, replica.places)
        return room


def _chief(obstacles: list[Stage | None]) -> Stage | None:
    """None if any replica has room; else a reason, from a replica that is up if there is one."""
    if None in obstacles:
        return None
    return min(obstacles, key=lambda obstacle: obstacle is Stage.QUEUE_RESTART)
