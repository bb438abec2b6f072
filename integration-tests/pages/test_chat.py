import pytest
from playwright.sync_api import expect

from shardline_router.errors import Overloaded
from tests.router.agent_model import prompt_of

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(scripted, open_page):
    """The scripted engine has no status of its own."""
    page = open_page(f"{scripted.url}/ui")
    model = {"model": "tiny", "sentence": "", "meters": [], "unit": "tokens", "produced": 0}
    status = {"clock": 1, "keys": [], "models": [model]}
    page.route("**/debug/status", lambda route: route.fulfill(json=status))
    expect(page.get_by_label("Model")).to_have_value("tiny")
    return page


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_reasoning_is_shown_apart_and_text_stays_text(scripted, page):
    scripted.engine.script = f"<think>Let me see.</think>{MARKUP}"
    say(page, MARKUP)
    expect(page.locator(".assistant")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(".reasoning p")).to_have_text("Let me see.")
    expect(page.locator("img")).to_have_count(0)


def test_a_reply_may_fill_the_context_and_then_says_so(scripted, page):
    scripted.engine.script = "x" * 2000
    say(page, "y" * 700)
    expect(page.locator(".ending")).to_contain_text("Cut off: the context is full")
    assert len(page.locator(".assistant").inner_text()) > 400
    say(page, "More")
    expect(page.locator(".ending").last).to_contain_text("too long for this model")


def test_a_double_click_sends_once_and_enter_during_a_reply_waits(scripted, page):
    scripted.engine.script, scripted.engine.pause_at = "12345", 3
    page.get_by_label("Message").fill("One")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".assistant")).to_have_text("123")
    say(page, "Two")
    scripted.engine.pause_at = None
    expect(page.locator(".assistant")).to_have_text(["12345"] * 2)
    assert len(scripted.engine.requests) == 2
    assert "One</s>\n<s>assistant\n12345</s>\n<s>user\nTwo" in prompt_of(scripted)


def test_a_reply_can_be_stopped(scripted, page):
    scripted.engine.script, scripted.engine.pause_at = "12345", 3
    say(page, "One")
    expect(page.locator(".assistant")).to_have_text("123")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped.")


def test_a_failure_is_put_in_words_and_can_be_tried_again(scripted, page):
    page.route("**/completions", lambda route: route.abort(), times=1)
    say(page, "One")
    expect(page.locator(".ending")).to_contain_text("The connection to the server was lost.")
    scripted.engine.admission_error = Overloaded("Model is overloaded: no place")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".ending")).to_contain_text("Model is overloaded")
    scripted.engine.admission_error = None
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".assistant")).to_have_text("Hello there")
