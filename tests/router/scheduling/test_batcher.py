import random
from collections import Counter

import pytest

from shardline_router.config import RowLimits
from shardline_router.errors import Overloaded
from shardline_router.scheduling.batcher import Batcher, Job, Reason, Worker
from shardline_router.scheduling.critical_path import critical_path
from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.timeline import Stage


def batcher(rows=8, tokens=None, delay=0.0, queued=None, workers=1):
    limits = RowLimits(
        max_concurrent_requests=1000,
        max_queued_requests=queued,
        max_batch_size=rows,
        max_batch_prefill_tokens=tokens,
        queue_timeout=None,
        max_queue_delay=delay,
    )
    made = Batcher(limits, workers)
    made.up = [True] * workers
    return made


def submit(batcher, rows, now=0.0, tokens=3, **options):
    job = Job(None, [tokens] * rows, **options)
    batcher.submit(job, now)
    return job


def run_all(batcher, now=0.0):
    batches = []
    while started := batcher.plan(now):
        for worker, batch in started:
            batches.append(batch)
            batcher.finish(worker, now)
    return batches


def shapes(batches):
    return [(batch.rows, batch.requests, batch.reason) for batch in batches]


@pytest.mark.parametrize(("requests", "together"), [(20, 20), (40, 10), (80, 5)])
def test_n_requests_of_n_rows_fill_batches_of_400(requests, together):
    rows = batcher(400, delay=10)
    for _ in range(requests):
        submit(rows, requests)
    assert shapes(run_all(rows)) == [(400, together, Reason.FULL)] * (requests // together)


def test_an_unfilled_batch_is_held_from_its_oldest_request_even_behind_an_urgent_one():
    rows = batcher(delay=10)
    oldest = submit(rows, 1, now=1)
    submit(rows, 1, now=4, priority=-5)
    assert rows.plan(4) == [] and rows.delay_ends == 11
    assert shapes(run_all(rows, 11)) == [(2, 2, Reason.DELAY_OVER)]
    assert oldest.parts[0].timeline.seconds(11)[Stage.QUEUE_DELAY] == 7


def test_a_request_that_fits_is_not_split_and_a_larger_one_is():
    rows = batcher(8)
    for count in (5, 5, 19):
        submit(rows, count)
    assert [batch.rows for batch in run_all(rows)] == [5, 5, 8, 8, 3]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_word_goes_next_beside_a_request_of_many_batches(workers):
    rows = batcher(128, workers=workers)
    large = submit(rows, 8192)
    assert [batch.rows for _, batch in rows.plan(0)] == [128] * workers
    word = submit(rows, 1, now=0.5)
    rows.finish(0, 1)
    assert [part.job for part in rows.plan(1)[0][1].parts] == [word]
    rows.finish(0, 2)
    assert [part.job for part in rows.plan(2)[0][1].parts] == [large]


def test_large_requests_take_turns_and_a_stream_of_small_ones_does_not_starve_them():
    rows = batcher(8)
    first, second, order = submit(rows, 24), submit(rows, 24), []
    for now in range(12):
        order.append(rows.plan(now)[0][1].parts[0].job)
        submit(rows, 1, now=now + 0.5)
        rows.finish(0, now + 1)
    assert [job for job in order if job in (first, second)] == [first, second] * 3


def test_a_request_of_many_batches_reports_its_computing_and_its_waits_as_they_were():
    rows = batcher(8)
    large = submit(rows, 24)
    rows.plan(0)
    submit(rows, 1, now=5)
    for now in (10, 11):  # the word has the second between these
        rows.finish(0, now)
        rows.plan(now)
    Worker(rows, 0).close(13)
    rows.up[0] = True
    for now in (17, 27):
        rows.plan(now)
        rows.finish(0, now + 10)
    seconds, _ = large.parts[-1].progress(37)
    assert sum(seconds.values()) == 37
    assert seconds[Stage.COMPUTE] == 10 + 2 + 10 + 10
    assert (seconds[Stage.RESTART], seconds[Stage.QUEUE_BATCH_SIZE]) == (4, 1)


def test_the_last_rows_of_a_large_request_are_not_held_for_the_delay_again():
    rows = batcher(8, delay=10)
    submit(rows, 9)
    rows.plan(0)
    rows.finish(0, 10)
    assert shapes(run_all(rows, 10)) == [(1, 1, Reason.DELAY_OVER)]


def test_the_token_budget_closes_a_batch():
    rows = batcher(8, tokens=100)
    for _ in range(3):
        submit(rows, 1, tokens=40)
    assert shapes(run_all(rows)) == [(2, 2, Reason.TOKENS), (1, 1, Reason.DELAY_OVER)]


def test_priority_orders_the_queue_and_kinds_never_mix():
    rows = batcher(2)
    late, odd, plain = submit(rows, 1, priority=1), submit(rows, 1, kind="odd"), submit(rows, 1)
    jobs = [[part.job for part in batch.parts] for batch in run_all(rows)]
    assert jobs == [[odd], [plain, late]]


def test_a_full_queue_starts_a_held_batch_before_it_refuses():
    rows = batcher(delay=10, queued=2)
    for _ in range(5):
        submit(rows, 1)
    with pytest.raises(Overloaded, match="--max-queued-requests is 2"):
        submit(rows, 1)
    assert shapes(run_all(rows, 1)) == [(3, 3, Reason.QUEUE_FULL)]
    assert rows.waiting == 2


def test_with_no_queue_an_idle_model_still_takes_a_request_of_many_batches():
    rows = batcher(2, queued=0)
    submit(rows, 7)
    assert sum(batch.rows for batch in run_all(rows)) == 7


def test_a_request_that_crashes_shards_is_found_and_the_others_finish():
    rows, recovery = batcher(), Recovery(max_restarts=2)
    jobs = [submit(rows, 1) for _ in range(4)]
    finished, culprits = [], []
    while started := rows.plan(0):
        if any(part.job is jobs[2] for part in started[0][1].parts):
            restart, culprit = recovery.judge(Worker(rows, 0), 0, out_of_memory=False)
            assert restart
            culprits.append(culprit and culprit.job)
            rows.up[0] = True
        else:
            finished += [part.job for part, _ in rows.finish(0, 0)]
    assert culprits == [None, None, jobs[2]]
    assert finished == [jobs[0], jobs[1], jobs[3]]


def test_running_out_of_memory_halves_the_budget_and_uses_no_restart():
    rows, recovery = batcher(8, tokens=80), Recovery(max_restarts=1)
    submit(rows, 8, tokens=10)
    for tokens in (80, 40):
        assert rows.plan(0)[0][1].tokens == tokens
        assert recovery.judge(Worker(rows, 0), 0, out_of_memory=True) == (True, None)
        rows.up[0] = True
    assert [batch.tokens for batch in run_all(rows)] == [20] * 4


def test_a_lowered_budget_also_holds_for_what_was_already_queued():
    rows = batcher(8, tokens=80)
    for _ in range(3):
        submit(rows, 8, tokens=10)
    rows.plan(0)
    Recovery(max_restarts=1).judge(Worker(rows, 0), 0, out_of_memory=True)
    rows.up[0] = True
    assert [batch.tokens for batch in run_all(rows)] == [40] * 6
    assert rows.waiting == 0


def test_one_small_batch_out_of_memory_does_not_cripple_the_budget():
    rows = batcher(8, tokens=8000)
    submit(rows, 2)
    rows.plan(0)
    Recovery(max_restarts=1).judge(Worker(rows, 0), 0, out_of_memory=True)
    assert rows.budget.tokens == 1000


def test_a_request_that_still_waits_says_why():
    rows = batcher(delay=10)
    (part,) = submit(rows, 1, now=1).parts
    rows.plan(1)
    seconds, stage = part.progress(4)
    assert (stage, seconds[stage], sum(seconds.values())) == (Stage.QUEUE_DELAY, 3, 3)


@pytest.mark.parametrize("seed", range(30))
def test_limits_hold_and_every_row_runs_once_whatever_happens(seed):
    rng = random.Random(seed)
    most, queued = rng.randint(1, 9), rng.choice([None, 0, 3])
    rows = batcher(most, 60, rng.choice([0, 3]), queued, workers=rng.randint(1, 3))
    jobs, answered, now = [], Counter(), 0.0

    def finish(worker):
        for part, place in rows.finish(worker, now):
            assert place.stop - place.start == part.size
            answered.update((part.job, row) for row in range(part.rows.start, part.rows.stop))

    for turn in range(600):
        now += rng.random()
        action = rng.random() if turn < 200 else 1
        if action < 0.4:
            lengths = [rng.randint(1, 30) for _ in range(rng.randint(1, 12))]
            job = Job(None, lengths, rng.randint(-1, 1), rng.randint(0, 1))
            try:
                rows.submit(job, now)
                jobs.append(job)
            except Overloaded:
                assert queued is not None and len(rows.running) == len(rows.up)
        elif action < 0.45 and jobs:
            rows.cancel(job := jobs.pop(rng.randrange(len(jobs))), now)
        elif action < 0.55 and rows.running:
            rows.retry(rng.choice(list(rows.running)), now)
        elif action < 0.56:
            rows.budget.fail(2 * rng.randint(30, 60))
        elif rows.running:
            finish(rng.choice(list(rows.running)))
        for _, batch in rows.plan(now):
            assert batch.rows <= most and batch.tokens <= rows.budget.tokens
            assert len({part.job.kind for part in batch.parts}) == 1
        assert rows.waiting == sum(not job.started for job in jobs)
        assert queued is None or rows.waiting <= queued
    assert not rows.queue and not rows.running
    for job in jobs:
        assert all(answered[job, row] == 1 for row in range(len(job.row_tokens)))
        for part in job.parts:
            seconds, _ = part.progress(now)
            assert sum(seconds.values()) == pytest.approx(now - job.parts[0].submitted)
        assert not any(part.earlier.get(Stage.DELIVERY) for part in job.parts)


def test_the_critical_path_follows_the_slower_branch():
    spans = [(0, 1, "first"), (1, 3, "quick"), (1.1, 8, "slow"), (3, 4, "quick too"), (8, 9, "end")]
    assert critical_path(spans) == ["first", "slow", "end"]
