import pytest
import requests
from starlette.responses import PlainTextResponse

from shardline_router.api.admin import routes
from shardline_router.api.endpoint import Operation

KEY = "sésame:1"


@pytest.fixture(autouse=True)
def guarded_route(monkeypatch):
    async def who(call):
        return PlainTextResponse("admin")

    guarded = Operation("POST", "/guarded", "A change", routes.DIALECT, who, needs_admin_key=True)
    monkeypatch.setattr(routes, "OPERATIONS", (*routes.OPERATIONS, guarded))


def test_without_the_flag_such_a_route_is_absent(start_server):
    http = start_server().http
    assert http.post("/guarded", json={}).status_code == 404
    assert "/guarded" not in http.get("/api-doc/openapi.json").json()["paths"]


@pytest.mark.parametrize("api_keys", [(), ("user",)])
def test_only_the_admin_key_opens_it(start_server, api_keys):
    http = start_server(admin_key=KEY, api_keys=api_keys).http
    for header in ("", "Bearer", "Bearer user", "Basic !", "Basic Og==", "Basic é", KEY):
        refused = http.post("/guarded", json={}, headers={"authorization": header.encode()})
        assert (refused.status_code, "--admin-key" in refused.text) == (401, True)
    for name, value in (("authorization", f"bearer {KEY}"), ("x-api-key", KEY)):
        assert http.post("/guarded", json={}, headers={name: value.encode()}).text == "admin"
    assert http.get("/info").status_code == (401 if api_keys else 200)


def test_as_the_password_of_a_url_it_opens_every_route(start_server):
    url = start_server(admin_key="secret", api_keys=("user",)).url.replace("//", "//me:secret@")
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(f"{url}/guarded", json={}).text == "admin"
        assert session.get(f"{url}/v1/models").status_code == 200
