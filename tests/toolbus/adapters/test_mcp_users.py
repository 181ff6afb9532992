"""`toolbus mcp --http` for many users."""

import os
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx2
import jwt
import mcp_types as types
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from starlette.responses import JSONResponse
from typer.testing import CliRunner

import toolbus
from toolbus.adapters.mcp import BridgeUsers, IssuerUsers, User, http, mcp_app_for_users
from toolbus.cli.mcp import app as command
from toolbus_actors.runtime.http import serve_app
from toolbus_bridge.tokens import Tokens

SECRET = "a-secret-for-these-tests-0123456789"
AUDIENCE = "https://tools.example/mcp"
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
POLICY = """
[[limit]]
name = "daily"
tools = ["pay"]
per = "principal"
max = 1
window = "24h"
"""


def token_of(principal, may_call=True, **options):
    return Tokens(SECRET).mint(principal=principal, chat="chat-1", may_call=may_call, **options)


@asynccontextmanager
async def served(bus, tools, users):
    async with mcp_app_for_users(bus, tools, users) as app, serve_app(app, grace=1) as address:
        yield f"{address}/mcp"


@asynccontextmanager
async def client_at(url, token, mode="auto", **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as web,
        Client(streamable_http_client(url, http_client=web), mode=mode, **options) as client,
    ):
        yield client


async def post(web, url, token, method="initialize", connection=None):
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": HELLO if method == "initialize" else {}}
    return await web.post(url, json=request, headers=headers | ({"mcp-session-id": connection} if connection else {}))


class Issuer:
    def __init__(self):
        self.keys, self.fetches, self.down = {}, 0, False
        self.add_key("first")

    def add_key(self, id):
        self.keys[id] = ec.generate_private_key(ec.SECP256R1())

    def token(self, kid="first", key=None, **claims):
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "ann", "exp": time.time() + 300, "scope": "a tools"} | claims
        given = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(given, key or self.keys[kid], "ES256", {"kid": kid})

    async def __call__(self, scope, receive, send):
        self.fetches += scope["path"] == "/keys"
        to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        page = {
            "/keys": {"keys": [to_jwk(key.public_key(), as_dict=True) | {"kid": id} for id, key in self.keys.items()]},
            "/.well-known/oauth-authorization-server": {"issuer": self.url, "jwks_uri": f"{self.url}/keys"},
        }.get(scope["path"])
        await JSONResponse(page, 503 if self.down else 200 if page else 404)(scope, receive, send)


@pytest.fixture
async def issuer():
    issuer = Issuer()
    async with serve_app(issuer, grace=1) as issuer.url:
        yield issuer


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_keys_limits_and_artifacts_are_each_users_own(testbed, tmp_path, mode):
    worker, paid = toolbus.Worker("bank"), []

    @worker.tool(effect="write")
    async def pay(ctx: toolbus.Context) -> toolbus.Artifact:
        """Pay, and give a receipt."""
        paid.append((ctx.principal, ctx.session, ctx.claims))
        return await ctx.artifacts.put(ctx.principal.encode(), media_type="text/plain")

    (tmp_path / "policy.toml").write_text(POLICY)
    bus, same_key = await testbed.start(worker, policy=tmp_path / "policy.toml"), {"toolbus/key": "k"}
    async with (
        served(bus, ["pay"], BridgeUsers(SECRET)) as url,
        client_at(url, token_of("ann", claims={"plan": "gold"}), mode) as ann,
        client_at(url, token_of("bob"), mode) as bob,
    ):
        _, receipt = (await ann.call_tool("pay", meta=same_key)).content
        assert (await ann.call_tool("pay", meta=same_key)).meta["toolbus/call"]["replayed"]
        assert (await ann.call_tool("pay")).meta["toolbus/call"]["code"] == "limit-exceeded"
        assert not (await bob.call_tool("pay", meta=same_key)).is_error
        assert (await ann.read_resource(receipt.uri)).contents[0].text == "ann"
        with pytest.raises(MCPError, match="No artifact"):
            await bob.read_resource(receipt.uri)
    assert paid == [("ann", "chat-1", {"plan": "gold"}), ("bob", "chat-1", {})]


async def test_only_the_user_who_was_asked_can_answer_or_see_a_parked_call(shop):
    async def decline(*_):
        return types.ElicitResult(action="decline")

    yes, order = {"approval": types.ElicitResult(action="accept", content={"approve": True})}, {"order_id": "A"}
    async with (
        served(shop.bus, ["delete_order"], BridgeUsers(SECRET)) as url,
        client_at(url, token_of("ann"), elicitation_callback=decline) as ann,
        client_at(url, token_of("bob"), elicitation_callback=decline) as bob,
    ):
        state = (await ann.session.call_tool("delete_order", order, allow_input_required=True)).request_state
        assert (await bob.call_tool("delete_order", order, input_responses=yes, request_state=state)).is_error
        assert "chat-1" not in shop.done
        done = await ann.call_tool("delete_order", order, input_responses=yes, request_state=state)
        with pytest.raises(MCPError, match="No call"):
            await bob.read_resource(f"toolbus://calls/{done.meta['toolbus/call']['call_id']}")
    assert shop.done["chat-1"] == ["delete A"]


async def test_a_connection_is_its_users_alone_and_a_flood_of_them_closes_only_that_users(shop, monkeypatch):
    monkeypatch.setattr(http, "MAX_CONNECTIONS_PER_USER", 2)
    ann, bob = token_of("ann"), token_of("bob")
    async with served(shop.bus, ["get_order"], BridgeUsers(SECRET)) as url, httpx2.AsyncClient() as web:
        for token in ("x", f"{ann}x", token_of("ann", may_call=False), token_of("ann", lifetime=1e-9)):
            assert (await post(web, url, token)).status_code == 401
        hers, *his = [(await post(web, url, token)).headers["mcp-session-id"] for token in (ann, bob, bob, bob)]
        tries = [(ann, hers), (bob, hers), *((bob, each) for each in his)]
        statuses = [(await post(web, url, token, "ping", connection)).status_code for token, connection in tries]
    assert statuses == [200, 404, 404, 200, 200]


async def test_only_a_current_token_of_the_issuer_for_this_audience_names_a_user(issuer):
    users = IssuerUsers(issuer.url, AUDIENCE, scopes=["tools"], refetch_after=3600)
    facts = {"iss": issuer.url, "aud": AUDIENCE, "sub": "ann", "scope": "a tools", "tenant": "acme"}
    assert await users.verify(issuer.token(tenant="acme")) == User("ann", "mcp", facts)
    assert (await users.verify(issuer.token(chat="c7", scope=None, scp=["tools"]))).session == "c7"
    assert (await users.verify(issuer.token(chat=7))).session == "7"
    stranger, whole = ec.generate_private_key(ec.SECP256R1()), facts | {"exp": time.time() + 300}
    for token in [
        issuer.token(aud="https://other.example"),
        issuer.token(aud=None),
        issuer.token(iss=issuer.url[:-1]),
        issuer.token(exp=time.time() - 300),
        issuer.token(exp=None),
        issuer.token(sub=None),
        issuer.token(scope="toolshed"),
        issuer.token(key=stranger),
        issuer.token("unheard-of", stranger),
        jwt.encode(whole, SECRET, "HS256", {"kid": "first"}),
        jwt.encode(whole, None, "none"),
        "not a token",
    ]:
        assert await users.verify(token) is None
    assert issuer.fetches == 1


async def test_a_new_key_is_fetched_and_known_keys_outlast_an_outage_of_the_issuer(issuer):
    users, old = IssuerUsers(issuer.url, AUDIENCE, refetch_after=0), issuer.token()
    assert await users.verify(old)
    issuer.add_key("second")
    issuer.down = True
    assert not await users.verify(issuer.token("second")) and await users.verify(old)
    issuer.down = False
    del issuer.keys["first"]
    assert await users.verify(issuer.token("second")) and not await users.verify(old)
    with pytest.raises(toolbus.ConfigError, match="https://"):
        IssuerUsers("http://login.example", AUDIENCE)


async def test_the_command_tells_clients_where_to_sign_in_and_acts_for_the_tokens_user(shop, issuer):
    arguments = ["mcp", "--http", "--tools", "get_order", "--issuer", issuer.url, "--audience", AUDIENCE]
    arguments = [Path(sys.executable).with_name("toolbus"), *arguments, "--principal-claim", "email"]
    async with await anyio.open_process(arguments, env=os.environ | shop.testbed.env, stderr=None) as process:
        try:
            url, known = (await process.stdout.receive()).decode().split()[-1], "/.well-known/oauth-protected-resource"
            async with httpx2.AsyncClient() as web:
                challenge = (await web.post(url)).headers["www-authenticate"]
                about = (await web.get(url.replace("/mcp", f"{known}/mcp"))).json()
                assert (await post(web, url, issuer.token(email=["no text"]))).status_code == 401
            assert challenge == f'Bearer resource_metadata="https://tools.example{known}/mcp"'
            assert (about["resource"], about["authorization_servers"]) == (AUDIENCE, [issuer.url])
            async with client_at(url, issuer.token(email="ann@shop.example", chat="signed-in")) as client:
                await client.call_tool("get_order", {"order_id": "A"})
        finally:
            process.terminate()
    assert [call.principal for call in await shop.bus.calls(session="signed-in")] == ["ann@shop.example"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--bridge-tokens", "needs --http"),
        ("--http --issuer https://login.example", "needs --audience"),
        ("--http --bridge-tokens --principal ann", "comes from each user's token"),
        ("--http --bridge-tokens --require-scope tools", "needs --issuer"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(arguments, cause):
    assert cause in str(CliRunner().invoke(command, ["--tools", "a", *arguments.split()]).exception)
