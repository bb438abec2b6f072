import pytest
from playwright.sync_api import expect


def send_example(page, path):
    """The part of the page that shows the reply."""
    page.locator(f'.opblock-post [data-path="{path}"]').click()
    page.get_by_role("button", name="Execute").click()
    return page.locator(".live-responses-table")


def test_under_a_key_it_sends_an_example_and_fits_a_phone(unlocked):
    page = unlocked("/docs", phone=True)
    reply = send_example(page, "/v1/completions")
    expect(reply).to_contain_text('"finish_reason"')
    expect(reply.locator(".response .response-col_status")).to_have_text("200")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_behind_a_prefix(proxied, open_page, path):
    page = open_page(proxied + path)
    expect(send_example(page, "/generate")).to_contain_text("Hello there")
