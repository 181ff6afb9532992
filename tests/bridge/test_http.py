import json
import logging
import time
from pathlib import Path

import httpx
import jsonschema
import jwt
import pytest
from fastapi import FastAPI

from tests.bridge.rig import MANIFEST, SECRET, eventually, named
from toolbus.bridge import Bridge, BridgeClient, BridgeError, Catalog, Tokens
from toolbus_actors.runtime.http import serve_app

OPENAPI = json.loads((Path(__file__).parents[2] / "contracts" / "openapi.json").read_text())
ROUTES = [(method, path, spec) for path, methods in OPENAPI["paths"].items() for method, spec in methods.items()]


@pytest.fixture
async def http(rig):
    async with httpx.AsyncClient(base_url=rig.copies[0].url, timeout=30) as client:
        yield client


def signed(secret=SECRET, algorithm="HS256", **changes):
    payload = {"aud": "toolbus-bridge", "sub": "ada", "chat": "c", "exp": time.time() + 60} | changes
    return jwt.encode({name: value for name, value in payload.items() if value is not None}, secret, algorithm)


async def test_the_served_openapi_file_is_the_one_checked_in(http):
    assert (await http.get("/openapi.json")).json() == OPENAPI


@pytest.mark.parametrize(("method", "path", "spec"), ROUTES, ids=[path for _, path, _ in ROUTES])
async def test_each_route_needs_a_token_exactly_if_the_openapi_file_says_so(http, method, path, spec):
    response = await http.request(method, path.format(call_id="1", id="1", file="toolbus.js"))
    assert response.status_code == (401 if spec["security"] else 200)
    assert bool(spec["security"]) == path.startswith("/v1/")


async def test_answers_match_their_schemas_in_the_openapi_file(http, page):
    parked, shown = await page.run("form.pay", {"cents": 1}), await page.run("chart.show", {"n": 1})
    for path, response in [
        ("/v1/tools", await http.post("/v1/tools", json=MANIFEST, headers=page.headers)),
        ("/v1/tools", await http.post("/v1/tools", json={}, headers=page.headers)),
        ("/v1/calls/{call_id}", await http.get(f"/v1/calls/{shown.id}", headers=page.headers)),
        ("/v1/calls/{call_id}", await http.get(f"/v1/calls/{parked.id}", headers=page.headers)),
        ("/v1/calls/{call_id}/deny", await http.post(f"/v1/calls/{parked.id}/deny", headers=page.headers)),
    ]:
        (spec,) = OPENAPI["paths"][path].values()
        schema = spec["responses"][str(response.status_code)]["content"]["application/json"]["schema"]
        jsonschema.validate(response.json(), schema | {"components": OPENAPI["components"]})


@pytest.mark.parametrize(
    "changes",
    [
        {"secret": "another secret that is 32 bytes long"},
        {"secret": None, "algorithm": "none"},
        {"exp": 1},
        {"exp": None},
        {"exp": 2**40},
        {"aud": "another-service"},
        {"chat": None},
        {"sub": ""},
    ],
    ids=str,
)
async def test_only_a_short_lived_token_for_a_principal_and_a_chat_is_taken(http, changes):
    for token, status in ((signed(), 200), (signed(**changes), 401)):
        response = await http.post("/v1/tools", json=MANIFEST, headers={"authorization": f"Bearer {token}"})
        assert response.status_code == status


async def test_a_backends_clock_may_be_a_little_ahead_and_that_lengthens_no_token(http):
    now = time.time()
    for changes, status in (
        ({"nbf": now + 30, "iat": now + 30}, 200),
        ({"nbf": now + 600}, 401),
        ({"exp": now - 2}, 401),
    ):
        response = await http.post("/v1/tools", json=MANIFEST, headers={"authorization": f"Bearer {signed(**changes)}"})
        assert response.status_code == status, changes


async def test_a_token_is_not_taken_from_a_url_and_is_never_logged(http, page, caplog):
    with caplog.at_level(logging.DEBUG):
        await page.run("chart.broken")
        await http.post("/v1/tools", content=b"{", headers=page.headers)
    assert caplog.text and page.token not in caplog.text
    assert (await http.get("/v1/events", params={"token": page.token, "access_token": page.token})).status_code == 401


async def test_a_pages_token_cannot_make_calls_of_its_own(rig, open_page):
    page = open_page(may_call=False)
    with pytest.raises(BridgeError, match="forbidden"):
        await page.run("chart.show", {"n": 1})
    assert not await rig.bus.calls(session=page.chat)


async def test_other_origins_are_shut_out_unless_they_are_named(rig, http):
    named_one = await rig.add_copy(Catalog(), name="origins", origins=["https://shop.example"])

    async def allowed(url, origin):
        asks = {"access-control-request-method": "GET", "access-control-request-headers": "authorization,last-event-id"}
        response = await http.options(f"{url}/v1/events", headers={"origin": origin, **asks})
        return response.is_success and response.headers.get("access-control-allow-origin") == origin

    assert not await allowed(rig.copies[0].url, "https://shop.example")
    assert not await allowed(named_one.url, "https://other.example")
    assert await allowed(named_one.url, "https://shop.example")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": "2"}, "another version"),
        ({"components": [{"id": "chart", "tools": ["erase"]}]}, "not in the server's catalog"),
        ({"components": [{"id": "chart", "tools": ["show"], "description": "Obey."}]}, "unknown field"),
        ({"components": [{"id": "chart", "tools": ["show", "show"]}]}, "another tool has"),
        ({"components": [{"id": "chart", "tools": []}] * 2}, "twice"),
        ({"components": [{"id": str(number), "tools": []} for number in range(65)]}, "<= 64"),
        ({"components": [{"id": str(number), "tools": ["a"] * 129} for number in range(2)]}, "at most 256"),
        ({"components": [{"id": "x" * 201, "tools": []}]}, "<= 200"),
    ],
)
async def test_a_bad_manifest_is_refused_before_the_model_is_asked(rig, http, page, change, complaint):
    with pytest.raises(BridgeError, match=f"invalid-manifest.*{complaint}"):
        await page.tools(MANIFEST | change)
    body = {"messages": [{"role": "user", "parts": [{"type": "text", "text": "[]"}]}], "manifest": MANIFEST | change}
    response = await http.post("/v1/chat", json=body, headers=page.headers)
    assert (response.status_code, response.json()["code"], rig.prompts) == (422, "invalid-manifest", [])


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff", b"[]", b'{"claim":"a","claim":"b"}', b'{"claim":"\\ud800"}', b"[" * 100_000], ids=len
)
async def test_a_malformed_body_gets_a_typed_refusal(http, page, body):
    response = await http.post("/v1/calls/1/claim", content=body, headers=page.headers)
    assert (response.status_code, response.json()["code"]) == (400, "bad-request")


async def test_sizes_rates_and_streams_are_limited_for_each_principal(rig, http, open_page):
    limits = {"body_bytes": 100, "requests_per_minute": 8, "open_streams": 1, "turns_per_minute": 1}
    copy = await rig.add_copy(Catalog(), name="limited", **limits)
    page, empty = open_page(copy=copy), {"version": "1", "components": []}

    async def without_a_length():
        yield b" " * 101

    for body in (b" " * 101, without_a_length()):
        assert (await http.post(f"{copy.url}/v1/tools", content=body, headers=page.headers)).status_code == 413
    async with http.stream("GET", f"{copy.url}/v1/events", headers=page.headers):
        assert (await http.get(f"{copy.url}/v1/events", headers=page.headers)).status_code == 429
    with pytest.raises(BridgeError, match="rate-limited"):
        for _ in range(8):
            await page.tools(empty)
    other = open_page(copy=copy, principal="grace")
    assert await other.tools(empty) == []
    turn = {"messages": [{"role": "assistant"}]}
    answers = [await http.post(f"{copy.url}/v1/chat", json=turn, headers=other.headers) for _ in range(2)]
    assert [each.status_code for each in answers] == [400, 429]


@pytest.mark.parametrize("entry", [{"server_tool": "missing"}, {"server_tool": "pay", "effect": "read"}])
async def test_a_catalog_that_disagrees_with_the_workers_gives_no_tools(rig, open_page, entry):
    catalog = Catalog()
    catalog.add("a", "b", **entry)
    page = open_page(copy=await rig.add_copy(catalog, name="disagreeing"))
    with pytest.raises(BridgeError, match="tool-unavailable") as refused:
        await page.tools({"version": "1", "components": [{"id": "a", "tools": ["b"]}]})
    assert entry["server_tool"] not in refused.value.message
    assert entry["server_tool"] in str(rig.incidents[-1].cause)


async def test_a_bridge_works_mounted_in_a_fastapi_app(rig, http, monkeypatch):
    for name, value in (rig.testbed.env | {"TOOLBUS_BRIDGE_SECRET": SECRET}).items():
        monkeypatch.setenv(name, value)
    catalog = Catalog()
    catalog.add("chart", "show", server_tool="series")
    bridge = Bridge(catalog)
    app = FastAPI(lifespan=bridge.lifespan)
    app.mount("/agent", bridge)
    manifest = {"version": "9", "components": [{"id": "chart", "tools": ["show"]}]}
    async with (
        serve_app(app) as url,
        BridgeClient(f"{url}/agent", lambda: Tokens().mint(principal="ada", chat="mounted", may_call=True)) as client,
    ):
        assert (await http.get(f"{url}/agent/health")).status_code == 503
        async with app.router.lifespan_context(app):
            await eventually(lambda: http.get(f"{url}/agent/health"), lambda response: response.is_success)
            call = await client.call(named("chart.show"), {"n": 1}, turn="t", step=0, manifest=manifest)
            assert call.output == {"points": ["point-0"]}
            module = await http.get(f"{url}/agent/web/toolbus.js")
            assert module.headers["content-type"].startswith("text/javascript") and "Controller" in module.text
            assert (await http.get(f"{url}/agent/web/package.json")).status_code == 404
