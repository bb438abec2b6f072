"""The state machine whose invariants are the limits.

Sequences go from being validated (`reserve`), to the queue (`submit`), to a place on a replica
(`plan`), and out (`steps.record`, `cancel`). Each limit is tested before the one move that could
break it, and every gauge is read from this state. Only sequences on standby wait beyond a limit.
"""

from collections import Counter
from itertools import islice

from shardline_router.config import Limits
from shardline_router.errors import InvalidRequest, Overloaded
from shardline_router.scheduling import steps
from shardline_router.scheduling.accounts import Key
from shardline_router.scheduling.concat_policy import Admission
from shardline_router.scheduling.placement import choose
from shardline_router.scheduling.plan import Plan
from shardline_router.scheduling.queue import WaitQueue
from shardline_router.scheduling.replica import FIRST_VERSION, Replica
from shardline_router.scheduling.sequence import WAITING, Sequence
from shardline_router.scheduling.standby import may_stand_by
from shardline_router.scheduling.timeline import Stage


class Scheduler:
    def __init__(self, limits: Limits, replicas: int = 1) -> None:
        self.limits = limits
        self.queue: WaitQueue[Sequence] = WaitQueue()
        self.replicas = [Replica(limits) for _ in range(replicas)]
        self.version: object = FIRST_VERSION  # that newcomers get; with None they wait for one
        self.is_frozen = False  # no step is planned
        self.validating = 0
        self._validating: dict[Key, int] = {}
        self._granted = 0  # the most that can still be on standby
        self._admissions: list[Admission] = []
        self._steps = 0
        self._replica_count = replicas  # any after these is being replaced by its twin

    @property
    def placed(self) -> int:
        return sum(len(replica.members) for replica in self.replicas)

    @property
    def concurrent(self) -> int:
        return self.validating + len(self.queue) + self.placed - self.standby

    @property
    def queued(self) -> int:
        return len(self.queue) - min(self._granted, self._excess(validating=0))

    @property
    def standby(self) -> int:
        """Sequences beyond --max-concurrent-requests or --max-queued-requests. None has a place."""
        return self._granted and min(self._granted, self._excess(self.validating))

    @property
    def delay_ends(self) -> float | None:
        """When `plan` should be called again though nothing has happened."""
        if self.queue.reason is not Stage.QUEUE_DELAY:
            return None
        return self.queue.head.submitted + self.limits.max_queue_delay

    def set_limits(self, limits: Limits) -> None:
        """Lower ones hold for what comes next, and end nothing."""
        self._granted, self.limits = self.standby, limits
        for replica in self.replicas:
            replica.set_limits(limits)

    def use(self, version: object, now: float) -> None:
        """Newcomers get this version, and so do those that wait for one."""
        self.version = version
        self.queue.era += 1  # an old replica must not wait for sequences behind a new one's
        for sequence in self.queue:
            sequence.version = sequence.version or version
        self.explain_queue(now)

    def reserve(self, count: int, key: Key = None, imminent: dict[Key, int] | None = None) -> None:
        """Count sequences that are being validated, until `unreserve`.

        Of the earlier ones, the `imminent` are taken to be in the queue already.
        """
        imminent = imminent or {}
        limit = self.limits.max_concurrent_requests
        if count > limit:
            raise InvalidRequest(
                f"the request needs {count} sequences, and --max-concurrent-requests is {limit}"
            )
        beyond = self.validating + len(self.queue) + self.placed + count > limit
        if beyond and not self._is_owed(key, count, limit, self._validating):
            raise Overloaded(f"Model is overloaded: --max-concurrent-requests is {limit}")
        queue_limit = self.limits.max_queued_requests
        # Spares an overloaded router the validating of what `submit` would refuse as overload.
        if (
            queue_limit is not None
            and count - 1 <= queue_limit <= len(self.queue) + sum(imminent.values())
            and not any(replica.free_places for replica in self.replicas)
            and not self._is_owed(key, count, self.placed + queue_limit, imminent)
        ):
            raise self._queue_full()
        self._granted = self.standby + (count if beyond else 0)
        self.validating += count
        self._validating[key] = self._validating.get(key, 0) + count

    def unreserve(self, count: int, key: Key = None) -> None:
        self.validating -= count
        if left := self._validating.pop(key, 0) - count:
            self._validating[key] = left

    def submit(self, sequences: list[Sequence], now: float) -> None:
        """Queue a request's sequences, which were reserved, or refuse them all."""
        for sequence in sequences:
            sequence.version = self.version
            self.queue.push(sequence)
        if self.standby:
            self._stand_by(sequences)
        if len(self.queue) == len(sequences):
            self.explain_queue(now)
        limit = self.limits.max_queued_requests
        if limit is None or len(self.queue) <= limit:
            return
        self._admit(now, waive=True)  # nobody is refused while policy alone keeps a place empty
        if len(self.queue) <= limit:
            return
        key, count = sequences[0].key, len(sequences)
        most = self._room_when_idle(sequences) + limit
        if count <= most and self._is_owed(key, count, self.placed + limit, {key: -count}):
            self._granted += count
            self._stand_by(sequences)
            return
        for sequence in sequences:
            self.cancel(sequence, now)
        if count > most:
            raise InvalidRequest(
                f"the request needs {count} sequences, and the batch and the queue "
                f"together hold {most} like them (--max-queued-requests is {limit})"
            )
        raise self._queue_full()

    def explain_queue(self, now: float) -> None:
        """Note what holds back its head, after a change that no admission has yet seen."""
        if self.queue:
            obstacles = [replica.obstacle([self.queue.head]) for replica in self.replicas]
            self.queue.hold(self._obstacle(obstacles) or Stage.QUEUE_STEP, now)

    def cancel(self, sequence: Sequence, now: float) -> None:
        """End a submitted sequence wherever it is. Its chunks in flight will be ignored."""
        if sequence.status is WAITING:
            self.queue.remove(sequence, now)
            sequence.end(now)
        elif not sequence.ended:
            next(replica for replica in self.replicas if sequence in replica).cancel(sequence, now)

    def plan(self, replica: Replica, now: float) -> Plan | None:
        """A replica's next step, if it has work and may be sent another."""
        if self.is_frozen or not steps.takes_a_step(replica, len(self.queue)):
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
        replica.adapters.plan_loads(plan)
        for sequence in plan.sequences if replica.cache.states else ():
            replica.cache.publish_states(sequence)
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

    def _excess(self, validating: int) -> int:
        waiting, limits = len(self.queue), self.limits
        over = validating + waiting + self.placed - limits.max_concurrent_requests
        queue_limit = limits.max_queued_requests
        return max(0, over, 0 if queue_limit is None else waiting - queue_limit)

    def _is_owed(self, key: Key, count: int, capacity: int, also: dict[Key, int]) -> bool:
        """Whether the key may stand by. Keys hold what waits or runs, and `also` that."""
        if key is None:
            return False
        held = Counter(also)
        for lane in self.queue.lanes.values():
            held[lane.key] += len(lane.waiters) + len(lane.running)
        return may_stand_by(held, key, count, capacity)

    def _stand_by(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.on_standby = True

    def _obstacle(self, obstacles: list[Stage | None]) -> Stage | None:
        """None if any replica has room; else a reason, from one that is up if there is one."""
        if self.is_frozen:
            return Stage.QUEUE_PAUSED
        reason = None if None in obstacles else min(obstacles, key=_remoteness)
        # Together, the replicas may have more places than the limit lets run.
        is_full = self._granted and self.placed >= self.limits.max_concurrent_requests
        return Stage.QUEUE_SHARE if is_full and not _remoteness(reason) else reason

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
        verdicts: dict[Replica, Stage | None] = {}

        def policy(replica: Replica) -> Stage | None:
            if waive or head.on_standby:  # no others may come to make up a group with it
                return None
            if replica not in verdicts:
                verdicts[replica] = self._policy_obstacle(replica, now)
            return verdicts[replica]

        while self.queue:
            head = self.queue.head
            obstacles = {replica: replica.obstacle([head]) for replica in self.replicas}
            reason = self._obstacle(list(obstacles.values()))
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
            self.queue.take(head, now, generates=True)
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
        for replica in self.replicas[: self._replica_count]:
            lengths = [each.prompt_length for each in sequences[room:]]
            fitting = min((m.fit_when_idle(lengths) for m in replica.cache.managers), default=0)
            room += min(fitting, replica.places, replica.capacity.states or replica.places)
        return room


def _remoteness(obstacle: Stage | None) -> int:
    """A replica that is only full explains a wait better than one that is down, or not for it."""
    return 2 if obstacle is Stage.QUEUE_PAUSED else int(obstacle is Stage.QUEUE_RESTART)
