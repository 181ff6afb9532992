"""Who gets into the console, and what it does with requests that its own pages would not send."""

import re
from contextlib import asynccontextmanager

import anyio
import anyio.to_thread
import httpx
import pytest

import toolbus
from toolbus.console import access, serve_console
from toolbus_contracts.lifecycle.records import Decided


@pytest.fixture
async def stranger(scene):
    async with httpx.AsyncClient(base_url=scene.address, timeout=30, trust_env=False) as client:
        yield client


@pytest.fixture
async def operator(scene):
    async with httpx.AsyncClient(base_url=scene.address, timeout=30, trust_env=False) as client:
        await client.get(scene.link)
        yield client


@asynccontextmanager
async def changing_users(scene):
    yield scene.testbed.server.deployment
    await anyio.to_thread.run_sync(scene.testbed.server.process.reload)


async def hidden(client, name, path="/"):
    return re.search(rf'name="{name}" value="([^"]+)"', (await client.get(path)).text)[1]


async def test_nothing_is_shown_or_done_without_a_sign_in(stranger, operator, scene):
    call_id = await scene.park("S-1")
    pages = ["/", "/approvals", "/unknown", "/calls", f"/calls/{call_id}", "/tools", "/tools/refund_order"]
    for path in [*pages, "/models", "/workers", "/artifacts/art_" + "0" * 32]:
        response = await stranger.get(path)
        assert (response.status_code, response.headers["location"][:8], response.text) == (303, "/sign-in", "")
    form = {"token": await hidden(operator, "token")}
    assert (await stranger.post(f"/calls/{call_id}/approve", data=form)).status_code == 403
    for token in ("wrong", "é", scene.link[-10:]):
        assert (await stranger.get("/sign-in", params={"token": token})).status_code == 403
    assert not stranger.cookies
    assert await scene.state_of(call_id) == "awaiting-approval"


async def test_a_form_from_another_site_or_without_its_token_does_nothing(operator, scene):
    call_id, form = await scene.park("X-1"), {"token": await hidden(operator, "token")}
    approve = f"/calls/{call_id}/approve"
    for data, headers in (
        ({}, {}),
        ({"token": "guess"}, {}),
        (form, {"Origin": "https://shop.example"}),
        (form, {"Origin": "null"}),
        (form, {"Origin": "http://127.0.0.1:1"}),
        (form, {"Sec-Fetch-Site": "same-site"}),
        (form, {"Host": "rebound.example"}),
    ):
        assert (await operator.post(approve, data=data, headers=headers)).status_code == 403
    assert (await operator.get(approve, params=form)).status_code == 405
    assert await scene.state_of(call_id) == "awaiting-approval"
    assert (await operator.post(approve, data=form, headers={"Origin": scene.address})).status_code == 303
    assert (await scene.bus.wait(call_id, 30)).ok


async def test_no_page_can_be_framed_cached_or_read_under_a_foreign_name(stranger, scene):
    welcome = await stranger.get(scene.link)
    assert {"httponly", "samesite=lax"} <= set(welcome.headers["set-cookie"].lower().split("; "))
    headers = (await stranger.get("/")).headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert headers["cache-control"] == "no-store"
    assert (await stranger.get("/sign-in", headers={"Host": "rebound.example"})).status_code == 403


@pytest.mark.parametrize("wanted", ["//shop.example", "https://shop.example", "/\\shop.example", "/\t/shop.example"])
async def test_a_sign_in_never_leads_to_another_site(stranger, scene, wanted):
    response = await stranger.get("/sign-in", params={"token": scene.link.partition("=")[2], "next": wanted})
    assert response.headers["location"] == "/"


async def test_each_operator_acts_under_their_own_name_until_they_are_removed(stranger, scene, monkeypatch):
    async with changing_users(scene) as deployment:
        grace, app = deployment.add_operator("grace"), deployment.add_app("backend", approver=True)
    with anyio.fail_after(30):
        while (await stranger.post("/sign-in", data={"name": "grace", "password": grace.password})).is_error:
            await anyio.sleep(0.05)
    for name, password in (("grace", "wrong"), ("grace", ""), ("backend", app.password), ("a.>", "x")):
        refused = await stranger.post("/sign-in", data={"name": name, "password": password})
        assert (refused.status_code, "set-cookie" in refused.headers) == (403, False)

    call_id = await scene.park("G-1")
    await stranger.post(f"/calls/{call_id}/approve", data={"token": await hidden(stranger, "token"), "by": "someone"})
    (decided,) = [each for each in (await scene.bus.history(call_id)).records if isinstance(each, Decided)]
    assert (decided.by, decided.via) == ("grace", "operator grace")

    async with changing_users(scene) as deployment:
        deployment.remove("grace")
    monkeypatch.setattr(access, "_RECHECK_AFTER", 0.01)
    with anyio.fail_after(30):
        while (await stranger.get("/")).status_code != 303:
            await anyio.sleep(0.05)


async def test_a_sign_in_ends_with_its_lifetime_or_a_sign_out(stranger, operator, scene, monkeypatch):
    await operator.post("/sign-out", data={"token": await hidden(operator, "token")})
    assert (await operator.get("/")).status_code == 303
    await stranger.get(scene.link)
    assert (await stranger.get("/")).status_code == 200
    monkeypatch.setattr(access, "LIFETIME", 0)
    assert (await stranger.get("/")).status_code == 303


async def test_a_tools_form_that_is_sent_twice_makes_one_call(operator, scene):
    path = "/tools/refund_order"
    form = {name: await hidden(operator, name, path) for name in ("token", "key", "principal")}
    form["input"] = '\ufeff{"order_id": "W-1",\r\n "amount_cents": 5}\r\n'
    first, second = await operator.post(path, data=form), await operator.post(path, data=form)
    assert first.headers["location"] == second.headers["location"]
    assert (await scene.bus.wait(first.headers["location"].rpartition("/")[2], 30)).ok
    assert scene.refunds.count(("W-1", 5)) == 1


async def test_bad_arguments_and_large_forms_get_a_clear_refusal(operator, scene):
    for path, code in (
        ("/calls?state=sleeping", 400),
        ("/calls?before=-1", 400),
        ("/calls?session=" + "x" * 513, 400),
        ("/?period=1y", 400),
        ("/calls/nothing", 404),
        ("/tools/nothing", 404),
        ("/artifacts/nothing", 404),
        ("/nothing", 404),
    ):
        response = await operator.get(path)
        assert (response.status_code, 'role="alert"' in response.text) == (code, True), path
    call_id, token = await scene.park("B-1"), await hidden(operator, "token")
    too_long = await operator.post(f"/calls/{call_id}/deny", data={"token": token, "reason": "x" * 1001})
    assert (too_long.status_code, "Nothing was changed" in too_long.text) == (409, True)
    assert (await operator.post("/sign-in", content=b"x" * 20_000)).status_code == 413
    assert (await operator.post("/sign-in", content=b"name=%ff")).status_code == 400


async def test_behind_a_proxy_there_is_no_link_and_the_cookie_is_secure(scene, free_tcp_port):
    own = scene.testbed.server.credentials("app")
    serving = serve_console(own, scene.testbed.settings, port=free_tcp_port, public_url="HTTPS://Ops.example:443/")
    headers = {"Host": "ops.example", "Origin": "https://ops.example"}
    async with serving as address, httpx.AsyncClient(headers=headers, timeout=30, trust_env=False) as proxy:
        assert address == "https://ops.example"
        form = {"name": own.user, "password": own.password}
        welcome = await proxy.post(f"http://127.0.0.1:{free_tcp_port}/sign-in", data=form)
        assert "Secure" in welcome.headers["set-cookie"]


async def test_the_console_says_why_it_cannot_start(scene):
    server, settings = scene.testbed.server, scene.testbed.settings
    for role, options, cause in (
        ("worker", {}, "needs an operator's credentials"),
        ("app", {"port": int(scene.address.rpartition(":")[2])}, "already in use"),
        ("app", {"public_url": "ops.example"}, "a scheme and a host"),
    ):
        with pytest.raises(toolbus.ConfigError, match=cause):
            async with serve_console(server.credentials(role), settings, **options):
                pass


async def test_a_silent_bus_gives_a_page_that_says_so(testbed):
    testbed.configure(unavailable_after=1)
    async with (
        serve_console(testbed.server.credentials("app"), testbed.settings) as link,
        httpx.AsyncClient(follow_redirects=True, timeout=30, trust_env=False) as client,
    ):
        response = await client.get(link)
    assert (response.status_code, "The bus does not answer" in response.text) == (503, True)
