import random
import tracemalloc

from shardline_router.api.openai.responses.store import ResponseStore, StoredResponse


def stored(id, size=0, items=1):
    inputs = {f"item_{id}_{n:024}": bytes(size) for n in range(items)}
    return StoredResponse(bytes(500), inputs, {f"msg_{id}": b"{}"})


def test_a_response_and_its_items_expire():
    now = [0.0]
    store = ResponseStore(10**6, ttl=10, clock=lambda: now[0])
    store.put(None, "a", stored("a"))
    now[0] = 9.9
    assert store.get(None, "a") and store.output_item(None, "msg_a")
    now[0] = 10.0
    assert not store.get(None, "a") and not store.output_item(None, "msg_a")


def test_a_busy_key_displaces_only_its_own_oldest():
    store = ResponseStore(4 * stored("0").size, ttl=60)
    store.put("quiet", "q", stored("q"))
    for id in "0123456789":
        store.put("busy", id, stored(id))
    assert store.get("quiet", "q")
    assert [id for id in "0123456789" if store.get("busy", id)] == ["7", "8", "9"]
    assert not store.put("busy", "large", stored("large", 10**5))
    assert store.get("busy", "7")


def test_the_bound_holds_for_the_memory_that_python_allocates():
    capacity, rng = 300_000, random.Random(0)
    store = ResponseStore(capacity, ttl=60)
    tracemalloc.start()
    try:
        for number in range(1000):
            id, key = f"resp_{number:032}", rng.choice("abc")
            assert store.put(key, id, stored(id, rng.choice([0, 50, 900]), rng.choice([1, 40])))
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    ours = [tracemalloc.Filter(True, __file__), tracemalloc.Filter(True, "*/responses/store.py")]
    assert capacity / 3 < sum(t.size for t in snapshot.filter_traces(ours).traces) <= capacity
