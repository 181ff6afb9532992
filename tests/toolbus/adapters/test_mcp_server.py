import asyncio
import base64
import json
import os
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import httpx2
import mcp_types as types
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import toolbus
from tests.kit import until
from toolbus.adapters.mcp import mcp_app, mcp_server, server
from toolbus_actors.runtime.http import serve_app

TOKEN = "a-token-for-this-test"
TOOLBUS = str(Path(sys.executable).with_name("toolbus"))
PNG = b"\x89PNG\r\n\x1a\n"
REFUND = {"order_id": "A", "cents": 5}

both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])


@dataclass
class Node:
    name: str
    children: list["Node"]


@pytest.fixture(scope="module", autouse=True)
async def more_tools(shop):
    worker = toolbus.Worker("more")

    @worker.tool(effect="read")
    async def tree() -> list[Node]:
        """A recursive output that is no object."""
        return [Node("a", [Node("b", [])])]

    @worker.tool(effect="read", model_output=lambda rows: {"rows": len(rows)})
    async def private_rows() -> list[str]:
        """An output that models must not see."""
        return ["secret"]

    @worker.tool(effect="read")
    async def steps(ctx: toolbus.Context) -> None:
        """Report progress."""
        ctx.progress({"progress": 1, "total": 3, "message": "one"})
        ctx.progress("two")
        await shop.gate(ctx.session).wait()

    @worker.tool(effect="read")
    async def export(size: int, ctx: toolbus.Context) -> toolbus.Artifact:
        """Make a file."""
        return await ctx.artifacts.put(bytes(size), media_type="application/x-test")

    @worker.tool(effect="destructive")
    async def purge(folder: str, recursive: bool = True) -> None:
        """Empty a folder."""

    @worker.tool(effect="read")
    async def draw(size: int, ctx: toolbus.Context) -> toolbus.Artifact:
        """Make a picture."""
        return await ctx.artifacts.put(PNG.ljust(size, b"."), media_type="image/png")

    kinds = {
        "node": {"$ref": "#/$defs/node"},
        "tags": {"type": ["array", "null"]},
        "text": {"type": "string"},
        "either": {"anyOf": [{"type": "object"}, {"type": "string"}]},
        "loose": {"anyOf": [{"type": "object"}, {}]},
        "anything": {},
    }
    schema = {"type": "object", "properties": kinds, "$defs": {"node": {"type": "object"}}}
    worker.add_tool(lambda input, _: input, name="echo", description="Echo.", effect="read", input_schema=schema)

    @worker.flow(effect="destructive", tools=["delete_order"])
    async def close_orders(flow: toolbus.Flow) -> list[str]:
        """Delete one order, and then two at once."""
        first = await flow.call("delete_order", {"order_id": "A"})
        others = await asyncio.gather(*(flow.call("delete_order", {"order_id": id}) for id in "BC"))
        return [each.state for each in (first, *others)]

    @worker.flow(effect="write", tools=["refund", "slow_write"])
    async def settle(how: str, flow: toolbus.Flow) -> str:
        """Refund, and then wait or break."""
        await flow.call("refund", REFUND)
        if how == "break":
            raise RuntimeError("password=hunter2")
        if how == "slow":
            return (await flow.call("slow_write")).unwrap()
        return await flow.wait("address", str, prompt="Where to?") if how == "wait" else "settled"

    part = await shop.testbed.add_worker(worker)
    yield
    await part.stop()


@asynccontextmanager
async def client_at(url, mode="auto", **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode, **options) as client,
    ):
        yield client


@asynccontextmanager
async def client_of(session, mode="auto", **options):
    async with (
        mcp_app(mcp_server(session), TOKEN) as app,
        serve_app(app) as address,
        client_at(f"{address}/mcp", mode, **options) as client,
    ):
        yield client


def user_who(action, approve=None, asked=None):
    async def answer(context, params):
        if asked is not None:
            asked.append(params.message)
        return types.ElicitResult(action=action, content=None if approve is None else {"approve": approve})

    return answer


def about(result):
    return result.meta["toolbus/call"]


@both_protocols
async def test_tools_carry_annotations_and_structured_output(shop, mode):
    session = shop.session("get_order", "refund", "delete_order", "tree", "private_rows")
    async with client_of(session, mode) as client:
        hints = [tool.annotations for tool in (await client.list_tools()).tools]
        assert [(hint.read_only_hint, hint.destructive_hint) for hint in hints[:3]] == [
            (True, False),
            (False, False),
            (False, True),
        ]
        # The client checks each of these against the tool's output schema.
        assert (await client.call_tool("get_order", {"order_id": "A"})).structured_content["status"] == "shipped"
        assert (await client.call_tool("refund", REFUND)).structured_content == {"result": "refunded 5"}
        assert (await client.call_tool("tree")).structured_content["result"][0]["children"][0]["name"] == "b"
        private = await client.call_tool("private_rows")
        assert private.structured_content == {"rows": 1} and "secret" not in private.model_dump_json()


async def test_the_bus_checks_scope_and_input_and_hides_exceptions(shop):
    async with client_of(shop.session("refund")) as client:
        for name, arguments, code in [
            ("delete_order", {"order_id": "A"}, "out-of-scope"),
            ("no such tool", {}, "out-of-scope"),
            ("refund", {"order_id": "A"}, "invalid-input"),
            ("refund", REFUND | {"cents": -1}, "tool-failed"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and about(result)["code"] == code
            assert "hunter2" not in result.model_dump_json()
        with pytest.raises(MCPError, match="1 to 512"):
            await client.call_tool("refund", REFUND, meta={"toolbus/key": 7})


@both_protocols
async def test_a_charge_that_is_sent_again_with_its_key_is_made_once(shop, mode):
    session, meta = shop.session("refund"), {"toolbus/key": "charge-1"}
    async with client_of(session, mode) as client:
        await client.call_tool("refund", REFUND, meta=meta)
    async with client_of(session, mode) as client:
        again = await client.call_tool("refund", REFUND, meta=meta)
        other = await client.call_tool("refund", REFUND | {"cents": 1000}, meta=meta)
    assert (again.content[0].text, about(again)["replayed"]) == ("refunded 5", True)
    assert about(other)["code"] == "key-conflict"
    assert shop.did(session) == ["refund A 5"]


@both_protocols
async def test_a_cancelled_read_is_interrupted_and_frees_its_lock(shop, mode):
    session = shop.session("slow_read")
    async with client_of(session, mode) as client:
        async with anyio.create_task_group() as group:
            group.start_soon(client.call_tool, "slow_read")
            await shop.until_did(session, "slow_read")
            group.cancel_scope.cancel()
        assert (await client.call_tool("slow_read", {"hold": False})).content[0].text == "read"
    await shop.until_states(session, "cancelled", "succeeded")


@both_protocols
async def test_progress_reaches_the_client(shop, mode):
    session, seen = shop.session("steps"), []

    async def on_progress(*update):
        seen.append(update)
        if len(seen) == 2:
            shop.gate(session.id).set()

    async with client_of(session, mode) as client:
        await client.call_tool("steps", progress_callback=on_progress)
    assert seen == [(1, 3, "one"), (2, None, "two")]


@both_protocols
@pytest.mark.parametrize(
    ("reply", "state"),
    [
        (("accept", True), "succeeded"),
        (("accept", False), "denied"),
        (("decline", None), "denied"),
        (("cancel", None), "awaiting-approval"),
    ],
)
async def test_only_the_users_yes_runs_a_parked_call(shop, mode, reply, state):
    session, asked = shop.session("delete_order"), []
    async with client_of(session, mode, elicitation_callback=user_who(*reply, asked)) as client:
        result = await client.call_tool("delete_order", {"order_id": "A\u202e"})
    assert len(asked) == 1 and '"order_id": "A\\u202e"' in asked[0]
    assert about(result)["state"] == state and await shop.states(session) == [state]
    assert len(shop.did(session)) == (state == "succeeded")


@both_protocols
async def test_the_user_is_shown_the_input_that_the_tool_will_get(shop, mode):
    asked = []
    async with client_of(shop.session("purge"), mode, elicitation_callback=user_who("decline", None, asked)) as client:
        await client.call_tool("purge", {"folder": "a"})
    assert '"recursive": true' in asked[0]


@both_protocols
async def test_a_client_that_cannot_be_asked_hears_that_the_call_is_parked(shop, mode):
    session = shop.session("delete_order")
    async with client_of(session, mode) as client:
        result = await client.call_tool("delete_order", {"order_id": "A"})
        told = json.loads(result.content[0].text)
        assert result.is_error and told["status"] == "awaiting-approval" and not shop.did(session)
        await shop.bus.approve(told["call_id"], by="ops")
        later = await client.call_tool("delete_order", {"order_id": "A"}, meta={"toolbus/key": about(result)["key"]})
    assert later.content[0].text == "deleted" and shop.did(session) == ["delete A"]


async def test_an_answer_counts_once_and_only_for_the_call_that_was_asked_about(shop):
    session = shop.session("delete_order")
    yes = {"approval": types.ElicitResult(action="accept", content={"approve": True})}
    async with client_of(session, elicitation_callback=user_who("decline")) as client:
        question = await client.session.call_tool("delete_order", {"order_id": "A"}, allow_input_required=True)

        async def answer(order, state=question.request_state):
            result = await client.call_tool(
                "delete_order", {"order_id": order}, input_responses=yes, request_state=state
            )
            return about(result).get("code", "ok")

        assert [await answer("B"), await answer("A"), await answer("A")] == ["key-conflict", "ok", "ok"]
        assert await answer("C", "never-asked") == "cancelled"
    assert shop.did(session) == ["delete A"]


async def test_a_client_is_not_asked_what_only_an_operator_may_approve(testbed):
    worker, asked = toolbus.Worker("bank"), []
    worker.add_tool(lambda *_: 1, name="pay", description="Pay.", effect="write", input_schema={"type": "object"})
    bus = await testbed.start(worker, policy=lambda request: "ask")
    session = bus.session("s", principal="ann", tools=["pay"])
    yes = {"approval": types.ElicitResult(action="accept", content={"approve": True})}
    async with client_of(session, elicitation_callback=user_who("accept", True, asked)) as client:
        parked = await client.call_tool("pay")
        unasked = await client.call_tool("pay", input_responses=yes, request_state=about(parked)["key"])
    assert not asked and about(parked)["state"] == about(unasked)["state"] == "awaiting-approval"


async def test_a_yes_for_a_call_that_was_changed_meanwhile_and_now_needs_an_operator_says_so(testbed):
    worker = toolbus.Worker("bank")
    worker.add_tool(lambda *_: 1, name="pay", description="Pay.", effect="destructive", input_schema={"type": "object"})
    (policy := testbed.folder / "policy.toml").write_text(
        '[[rule]]\ntools = ["pay"]\nwhen = "has(input.tip)"\ndecision = "ask"\napprover = "operator"\n'
        '[[rule]]\ntools = ["pay"]\ndecision = "ask"\napprover = "principal"\n'
    )
    bus = await testbed.start(worker, policy=policy)
    session = bus.session("s", principal="ann", tools=["pay"])

    async def changed_in_another_window(*_):
        [parked] = await bus.calls(session="s", limit=1)
        assert (await session.approve(parked.call_id, input={"tip": 1})).approver == "operator"
        return types.ElicitResult(action="accept", content={"approve": True})

    for mode in ("auto", "legacy"):
        async with client_of(session, mode, elicitation_callback=changed_in_another_window) as client:
            assert about(await client.call_tool("pay")).get("state") == "awaiting-approval"
    scope = toolbus.ToolScope(session, turn="t", approve=changed_in_another_window)
    [result] = await scope.run([toolbus.ToolCall("pay", {}, "1")], step=0)
    assert (result.state, result.approver) == ("awaiting-approval", "operator")


@pytest.mark.parametrize(("mode", "limit"), [("auto", 16 * 2**20), ("legacy", 700 * 2**10)])
async def test_an_artifact_is_a_resource_for_its_principal_alone(shop, mode, limit):
    theirs = await shop.bus.session("s", principal="bob", tools=[]).artifacts.put(b"private", media_type="text/plain")
    async with client_of(shop.session("export"), mode) as client:
        for size in (10, limit):
            _, link = (await client.call_tool("export", {"size": size})).content
            [content] = (await client.read_resource(link.uri)).contents
            assert (link.size, content.mime_type) == (size, "application/x-test")
            assert base64.b64decode(content.blob) == bytes(size)
        _, link = (await client.call_tool("export", {"size": limit + 1})).content
        with pytest.raises(MCPError, match="the limit for a resource"):
            await client.read_resource(link.uri)
        for uri in (f"toolbus://artifacts/{theirs.id}", "file:///notes.txt"):
            with pytest.raises(MCPError, match="No artifact"):
                await client.read_resource(uri)


@both_protocols
async def test_a_small_image_is_image_content_and_a_large_one_a_link(shop, mode):
    async with client_of(shop.session("draw"), mode) as client:
        _, image, link = (await client.call_tool("draw", {"size": 710_000})).content
        assert (image.mime_type, link.size) == ("image/png", 710_000)
        assert base64.b64decode(image.data) == PNG.ljust(710_000, b".")
        large = await client.call_tool("draw", {"size": 900_000})
        assert [block.type for block in large.content] == ["text", "resource_link"]


async def test_json_text_is_taken_for_an_object_only_where_the_schema_allows_no_text(shop):
    texts = dict.fromkeys(["text", "either", "loose", "anything", "undeclared"], '{"a": 1}')
    async with client_of(shop.session("echo")) as client:
        result = await client.call_tool("echo", texts | {"node": ' {"a": "[1]"}', "tags": "[1]"})
        assert result.structured_content == texts | {"node": {"a": "[1]"}, "tags": [1]}
        for broken in ('{"a": ', "[1]", '{"a": NaN}'):
            assert about(await client.call_tool("echo", {"node": broken}))["code"] == "invalid-input"


@both_protocols
async def test_the_user_is_asked_about_a_flow_and_then_about_each_parked_child(shop, mode, monkeypatch):
    session, asked, waits = shop.session("close_orders"), [], []
    wait = session.wait

    async def noted_wait(call_id, timeout=None, **options):
        waits.append(timeout)
        return await wait(call_id, timeout, **options)

    monkeypatch.setattr(session, "wait", noted_wait)

    async def all_but_b(_context, params):
        asked.append(params.message.split()[1])
        return types.ElicitResult(action="accept", content={"approve": '"B"' not in params.message})

    async with client_of(session, mode, elicitation_callback=all_but_b) as client:
        result = await client.call_tool("close_orders")
    assert result.structured_content == {"result": ["succeeded", "denied", "succeeded"]}
    assert asked == ["close_orders", *["delete_order"] * 3] and shop.did(session) == ["delete A", "delete C"]
    if mode == "legacy":
        # All of it is one request, which must end before its client gives up and starts the flow again.
        assert waits.count(server.FLOW_PATIENCE) == 1


@both_protocols
async def test_a_child_whose_question_is_dismissed_stays_parked_and_the_model_is_told(shop, mode):
    session, actions = shop.session("close_orders"), ["accept", "cancel"]

    async def user(*_):
        return types.ElicitResult(action=actions.pop(0), content={"approve": True})

    async with client_of(session, mode, elicitation_callback=user) as client:
        told = json.loads((await client.call_tool("close_orders")).content[0].text)
    [child] = told["waiting_for"]
    assert (told["status"], child["kind"], actions) == ("waiting", "approval", [])
    assert (await session.wait(child["call_id"], 0)).state == "awaiting-approval"


@both_protocols
async def test_a_flow_that_waits_or_is_paused_is_reported_and_its_outcome_can_be_read_later(shop, mode, monkeypatch):
    session = shop.session("settle")
    async with client_of(session, mode) as client:
        assert (await client.call_tool("settle", {"how": "at once"})).structured_content == {"result": "settled"}

        paused = await client.call_tool("settle", {"how": "break"})
        assert about(paused)["state"] == "paused" and "hunter2" not in paused.model_dump_json()
        assert "Do not call it again" in paused.content[0].text

        text, link = (await client.call_tool("settle", {"how": "wait"})).content
        told = json.loads(text.text)
        assert (told["status"], told["waiting_for"][0]["prompt"]) == ("waiting", "Where to?")
        await session.signal(told["call_id"], "address", "Oslo")
        await session.wait(told["call_id"])
        [outcome] = (await client.read_resource(link.uri)).contents
        assert json.loads(outcome.text) == {"status": "succeeded", "output": "Oslo"}

        monkeypatch.setattr(server, "FLOW_PATIENCE", 0.1)
        slow = about(await client.call_tool("settle", {"how": "slow"}))
        assert slow["state"] in ("queued", "running", "waiting")
    await until(lambda: "slow_write" in shop.did(session))
    shop.gate(session.id).set()
    assert (await session.wait(slow["call_id"])).output == "written"


async def test_half_an_emoji_from_a_javascript_client_arrives(shop):
    session = shop.session("echo")
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": "echo", "arguments": {"text": "cut \ud83d"}, "_meta": meta}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()
    headers = {
        "Authorization": f"Bearer {TOKEN}",
        "Origin": "http://localhost:6274",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call",
        "Mcp-Name": "echo",
    }
    async with mcp_app(mcp_server(session), TOKEN) as app, serve_app(app) as address, httpx2.AsyncClient() as http:
        assert "cut \ufffd" in (await http.post(f"{address}/mcp", content=request, headers=headers)).text.replace(
            "\\ufffd", "\ufffd"
        )
    command = [TOOLBUS, "mcp", "--tools", "echo"]
    async with await anyio.open_process(command, env=os.environ | shop.testbed.env, stderr=None) as process:
        await process.stdin.send(request + b"\n")
        assert json.loads(await process.stdout.receive())["result"]["structuredContent"] == {"text": "cut \ufffd"}
        await process.stdin.aclose()
    assert process.returncode == 0


async def test_the_command_serves_stdio(shop):
    session = shop.session()
    arguments = ["mcp", "--tools", "get_order, delete_order", "--session", session.id]
    command = StdioServerParameters(command=TOOLBUS, args=arguments, env=shop.testbed.env)
    async with Client(command, elicitation_callback=user_who("accept", True)) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["get_order", "delete_order"]
        assert (await client.call_tool("delete_order", {"order_id": "A"})).content[0].text == "deleted"
    assert shop.did(session) == ["delete A"]


async def test_the_command_serves_http_only_with_the_token(shop):
    command, env = [TOOLBUS, "mcp", "--tools", "get_order", "--http"], os.environ | shop.testbed.env
    refused = await anyio.run_process(command, env=env | {"TOOLBUS_MCP_TOKEN": ""}, check=False)
    assert refused.returncode != 0 and b"Set TOOLBUS_MCP_TOKEN" in refused.stderr
    async with await anyio.open_process(command, env=env | {"TOOLBUS_MCP_TOKEN": TOKEN}, stderr=None) as process:
        try:
            url = (await process.stdout.receive()).decode().split()[-1]
            async with httpx2.AsyncClient() as http:
                for headers, status in [
                    ({}, 401),
                    ({"Authorization": f"Bearer {TOKEN}x"}, 401),
                    ({"Authorization": f"Bearer {TOKEN}", "Origin": "https://page.example"}, 403),
                ]:
                    assert (await http.post(url, json={}, headers=headers)).status_code == status
            async with client_at(url) as client:
                assert not (await client.call_tool("get_order", {"order_id": "A"})).is_error
        finally:
            process.terminate()
    assert process.returncode == 0


@both_protocols
async def test_the_result_of_a_call_whose_input_was_changed_fits_the_output_schema(shop, mode):
    async with client_of(shop.session("delete_order"), mode) as client:
        parked = await client.call_tool("delete_order", {"order_id": "A"}, meta={"toolbus/key": "k"})
        await shop.bus.approve(parked.meta["toolbus/call"]["call_id"], by="olga", input={"order_id": "B"})
        done = await client.call_tool("delete_order", {"order_id": "A"}, meta={"toolbus/key": "k"})
    assert done.structured_content["result"] == "deleted"
    for told in (done.structured_content, json.loads(done.content[0].text)):
        assert told["edited_input"] == {"order_id": "B"}


@both_protocols
async def test_a_call_that_was_resolved_without_an_output_is_told_as_succeeded(shop, mode):
    lost = {"order_id": "A", "cents": 0}
    async with client_of(shop.session("refund"), mode) as client:
        unknown = await client.call_tool("refund", lost, meta={"toolbus/key": "k"})
        await shop.bus.resolve(unknown.meta["toolbus/call"]["call_id"], state="succeeded", by="olga")
        told = json.loads((await client.call_tool("refund", lost, meta={"toolbus/key": "k"})).content[0].text)
    assert told["status"] == "succeeded" and "Do not call it again" in told["message"]
