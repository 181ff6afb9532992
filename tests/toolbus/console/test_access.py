"""Who gets into the console, and what it does with requests that its own pages would not send."""

import re

import httpx
import pytest
from typer.testing import CliRunner

import toolbus
from tests.deployments import add_app
from tests.toolbus.console.scene import signed_in
from tests.toolbus.deploy import company
from toolbus.cli import permissions
from toolbus.console import access, serve_console
from toolbus.core import Core
from toolbus.deploy.binary import find_server
from toolbus.deploy.process import NatsProcess
from toolbus_actors.runtime.credentials import load_credentials
from toolbus_contracts.lifecycle.records import Decided


@pytest.fixture
async def stranger(scene):
    async with httpx.AsyncClient(base_url=scene.address, timeout=30, trust_env=False) as client:
        yield client


@pytest.fixture
async def operator(scene):
    async with signed_in(scene.link) as client:
        yield client


async def hidden(client, name, path="/"):
    return re.search(rf'name="{name}" value="([^"]+)"', (await client.get(path)).text)[1]


async def test_nothing_is_shown_or_done_without_a_sign_in(stranger, operator, scene):
    call_id = await scene.park("S-1")
    pages = ["/", "/approvals", "/unknown", "/calls", f"/calls/{call_id}", "/tools", "/tools/refund_order"]
    pages += ["/flows", "/session", "/limits", "/erase", f"/calls/{call_id}/change", operator.base_url.path]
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
    assert re.fullmatch(r"/~[\w-]+/", response.headers["location"])


@pytest.mark.logs_error("backend: Permissions Violation")
async def test_each_operator_acts_under_their_own_name_until_they_are_removed(stranger, scene):
    app, grace = add_app(scene.testbed.server.deployment, "backend", True), await scene.add_operator("grace")
    for name, password in (("grace", "wrong"), ("grace", ""), ("backend", app.password), ("a.>", "x")):
        refused = await stranger.post("/sign-in", data={"name": name, "password": password})
        assert (refused.status_code, "set-cookie" in refused.headers) == (403, False)

    async with signed_in(scene.link, grace) as client:
        call_id, form = await scene.park("G-1"), {"token": await hidden(client, "token"), "by": "someone"}
        await client.post(f"/calls/{call_id}/approve", data=form)
        (decided,) = [each for each in (await scene.bus.history(call_id)).records if isinstance(each, Decided)]
        assert (decided.by, decided.via) == ("grace", "operator grace")

        await scene.remove_operator(grace)
        assert (await client.post(f"/calls/{await scene.park('G-2')}/approve", data=form)).status_code == 403
        assert (await client.get("/")).status_code == 303


@pytest.mark.logs_error("ops: Permissions Violation")
async def test_an_operator_signs_in_with_an_nkey_under_their_own_name_only(tmp_path):
    printed = CliRunner().invoke(permissions.app, ["--operator", "ops", "--operator", "grace"]).stdout
    config, _ = company.with_nkeys(tmp_path, printed)
    seed, settings = (tmp_path / "grace.nk").read_text(), toolbus.Settings(trust_flushing=True)
    with NatsProcess(find_server(), config, tmp_path / "log"):
        async with (
            Core(load_credentials("core", creds=tmp_path / "core.json"), settings, tmp_path).serve(),
            serve_console(load_credentials("app", creds=tmp_path / "ops.json"), settings) as link,
            httpx.AsyncClient(follow_redirects=True, timeout=30, trust_env=False) as client,
        ):
            for name, key, said in (
                ("ops", seed, "not the key of an operator"),
                ("ops", company.Identity(company.nkeys.PREFIX_BYTE_USER).seed, "not the key of an operator"),
                ("ops", "hello", "holds no NKey seed"),
                ("ops", "SUZ" + seed[3:], "seed is damaged"),
                ("", seed, "name too"),
                ("grace", f"\ufeff{seed}\r\n", "Signed in as <strong>grace</strong>"),
            ):
                page = (await client.post(link.partition("?")[0], data={"name": name, "key": key})).text
                assert (said in page, seed in page) == (True, False), said


async def test_a_sign_in_ends_with_its_lifetime_or_a_sign_out(operator, scene, monkeypatch):
    await operator.post("/sign-out", data={"token": await hidden(operator, "token")})
    assert (await operator.get("/")).status_code == 303
    async with signed_in(scene.link) as client:
        assert (await client.get("/")).status_code == 200
        monkeypatch.setattr(access, "LIFETIME", 0)
        assert (await client.get("/")).status_code == 303


async def test_a_tools_form_that_is_sent_twice_makes_one_call(operator, scene):
    address = operator.base_url.join((await operator.get("/tools/refund_order")).headers["location"])
    form = {name: await hidden(operator, name, address) for name in ("token", "principal")}
    inputs = ('\ufeff{"order_id": "W-1",\r\n "amount_cents": 5}\r\n', '{"amount_cents":5,"order_id":"W-1"}')
    first, second = [(await operator.post(address, data=form | {"input": each})).headers["location"] for each in inputs]
    assert second == f"{first}#notice"
    assert (await scene.bus.wait(first.rpartition("/")[2], 30)).ok
    assert scene.refunds.count(("W-1", 5)) == 1


async def test_bad_arguments_and_large_forms_get_a_clear_refusal(operator, scene):
    for path, code in (
        ("/calls?state=sleeping", 400),
        ("/calls?before=-1", 400),
        ("/calls?session=" + "x" * 513, 400),
        ("/calls?from=yesterday", 400),
        ("/calls?to=2030-01-01&to_zone=9999", 400),
        ("/calls?search=" + "x" * 129, 400),
        ("/session?session=only", 400),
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
        assert ("Secure" in welcome.headers["set-cookie"], welcome.headers["location"]) == (True, "/")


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
