"""Real browsers, which reach nothing but this machine. Firefox is for `make test-firefox`."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import SIMULATED, Server

from tests.router.agent_model import agent_model
from tests.router.fake_engine import FakeServer

OFF = (
    *("app.normandy.enabled", "app.update.auto", "browser.region.update.enabled"),
    *("browser.safebrowsing.malware.enabled", "browser.safebrowsing.phishing.enabled"),
    *("datareporting.healthreport.uploadEnabled", "datareporting.policy.dataSubmissionEnabled"),
    *("extensions.update.enabled", "media.gmp-manager.updateEnabled", "toolkit.telemetry.enabled"),
    *("network.captive-portal-service.enabled", "network.connectivity-service.enabled"),
)
# The pages are opened by address, so with no names to look up, nothing else can be reached.
BROWSERS = {
    "chromium": {
        "args": [
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
    },
    "firefox": {
        "channel": "moz-firefox",  # the system's own, through WebDriver BiDi
        "firefox_user_prefs": dict.fromkeys(OFF, False)
        | {"network.dns.disabled": True, "network.proxy.type": 0, "network.trr.mode": 5},
    },
}
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}


# While Playwright is open, its event loop counts as running, and no other test can start one.
@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.long)]
)
def browser(request):
    name = request.param
    if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {name} on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(executable_path=program, **BROWSERS[name])
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """No page may throw, break its security policy, or ask another server for anything."""
    contexts, faults = [], []

    def open_page(url, phone=False):
        size = {"width": 360, "height": 740} if phone else {"width": 1280, "height": 860}
        contexts.append(browser.new_context(viewport=size, has_touch=phone))
        page, own = contexts[-1].new_page(), ("/".join(url.split("/")[:3]) + "/", "data:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        page.add_init_script(
            "addEventListener('securitypolicyviolation', (e) => { throw Error(e.blockedURI); })"
        )
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    return agent_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture
def scripted(thinker):
    """The real HTTP server, before an engine that says what it is told to."""
    with FakeServer(*thinker) as server:
        yield server


@pytest.fixture(scope="package")
def guarded(tiny):
    """A real launcher and router, with a key and a name that looks like markup."""
    flags = ("--served-model-name", "<img src=x onerror=alert(1)>", "--api-key", "open-sésame")
    with Server("--model-id", tiny, *flags, "--max-batch-size", 4, command=SIMULATED) as server:
        server.name, server.key = flags[1::2]
        server.client.headers = {b"authorization": f"Bearer {server.key}".encode()}
        yield server


@pytest.fixture
def unlocked(guarded, open_page):
    def open_unlocked(path, **options):
        page = open_page(guarded.url + path, **options)
        page.get_by_label("API key").fill(guarded.key)
        page.get_by_role("button", name="Use key").click()
        return page

    return open_unlocked


@pytest.fixture
def proxied(scripted):
    """The address of `scripted` behind a proxy, which serves it under a prefix and nowhere else."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/team/llm/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix("/team/llm")
            reply = scripted.http.request(self.command, path, content=body)
            self.send_response(reply.status_code)
            for name in {"content-type", "location"} & reply.headers.keys():
                self.send_header(name, reply.headers[name])
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}/team/llm"
        proxy.shutdown()
