from contextlib import ExitStack
from itertools import count

from playwright.sync_api import expect

SECRET = "a prompt of my own"


def pretend(page, answer):
    """The page reads `answer()` as the server's status. None is a lost connection."""

    def handle(route):
        status = answer()
        route.abort() if status is None else route.fulfill(json={"keys": []} | status)

    page.route("**/debug/status", handle)


def model(name, produced=0):
    return {"model": name, "sentence": "", "meters": [], "unit": "rows", "produced": produced}


def test_it_asks_for_a_key_and_shows_nothing_without_one(guarded, open_page):
    page = open_page(f"{guarded.url}/ui")
    for key, complaint in (("wrong", "needs an API key"), (guarded.key, "does not know that key")):
        expect(page.get_by_role("status")).to_contain_text(complaint)
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use key").click()
    expect(page.locator(".model h2")).to_have_text(guarded.name)
    expect(page.locator("#keys [data-field=name]")).to_have_text("key-1")
    expect(page.locator("img")).to_have_count(0)
    assert guarded.key not in page.content()


def test_it_says_why_requests_wait(guarded, unlocked):
    page = unlocked("/ui")
    with ExitStack() as streams:
        for _ in range(4):
            next(streams.enter_context(guarded.open_stream(SECRET, 480)))
        with guarded.paused():  # or a slow browser could miss the moment
            for _ in range(2):
                streams.enter_context(guarded.open_stream(SECRET, 480))
            waits = "2 sequences wait because the batch is full: raise --max-batch-size"
            expect(page.locator(".sentence")).to_contain_text(waits)
            expect(page.locator(".meter b").first).to_have_text("4 of 4")
            expect(page.locator("#requests .state").first).to_have_text("queue: batch size")
            bars = page.evaluate("""() => ["decode", "queue_batch_size"].map((stage) => {
                const part = document.querySelector(`.bar [data-stage=${stage}]`);
                return [getComputedStyle(part).backgroundColor, part.offsetHeight];
            })""")
        assert len({colour for colour, height in bars if height}) == 2
        assert SECRET not in page.content()


def test_an_old_request_is_found_by_its_id_and_a_row_opens_by_keyboard(guarded, unlocked):
    old, *_, last = (guarded.post_completion("a", 1).headers["x-request-id"] for _ in range(25))
    page = unlocked("/ui", phone=True)
    row = page.locator("#requests details").first
    expect(row.locator(".id")).to_have_text(last[:8])
    row.locator("summary").press("Enter")
    expect(row.locator(".facts")).to_be_visible()
    expect(row.locator(".facts")).to_contain_text(last)
    expect(row.locator(".times")).to_contain_text("prefill")
    page.get_by_label("Find a request").fill(old)
    expect(page.locator("#requests .facts")).to_contain_text([old])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("Find a request").fill("no such id")
    expect(page.locator("#note")).to_contain_text("No request")


def test_a_refresh_keeps_a_selection_and_the_place_of_the_input(guarded, unlocked):
    first = guarded.post_completion("a", 1).headers["x-request-id"][:8]
    page = unlocked("/ui")
    page.get_by_text(first, exact=True).select_text()
    place, requests = page.get_by_label("Message").bounding_box(), "#keys [data-field=requests]"
    before = int(page.locator(requests).inner_text())
    for _ in range(15):
        guarded.post_completion("a", 1)
    expect(page.locator(requests)).to_have_text(str(before + 15))
    assert page.evaluate("getSelection().toString()") == first
    assert page.get_by_label("Message").bounding_box() == place
    page.get_by_label("Pause").check()
    expect(page.locator("#note")).to_contain_text("Paused")


def test_a_model_that_is_gone_and_a_server_that_is_lost(scripted, open_page):
    page, status = open_page(f"{scripted.url}/ui"), {"clock": 1, "models": [model("a"), model("b")]}
    pretend(page, lambda: status)
    expect(page.locator(".model h2")).to_have_text(["a", "b"])
    status = {"clock": 2, "models": [model("b")]}
    expect(page.locator(".model h2")).to_have_text(["b"])
    status = None
    expect(page.get_by_role("status")).to_contain_text("does not answer. The figures are from")
    expect(page).to_have_title("Shardline (lost)")


def test_speed_follows_the_servers_clock(scripted, open_page):
    page, polls = open_page(f"{scripted.url}/ui"), count()
    pretend(page, lambda: {"clock": 2 * (now := next(polls)), "models": [model("a", 3000 * now)]})
    expect(page.locator(".speed p")).to_have_text("rows/s1,500")


def test_behind_a_prefix_and_with_a_trailing_slash(proxied, open_page):
    page = open_page(f"{proxied}/ui/")
    expect(page.locator("#note")).to_have_text("None yet.")
    assert page.url == f"{proxied}/ui"
