"""Imported MCP servers that refuse calls, are down, or send what the SDK would not take."""

import json
import runpy
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import mcp_types as types
import pytest
from mcp import MCPError
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

import toolbus
from tests.kit import together, until
from toolbus.adapters.mcp import imported as importing
from toolbus.adapters.mcp import mcp_worker, mending
from toolbus_actors.runtime.http import serve_app

ODD = str(Path(__file__).with_name("odd_server.mjs"))
WRITES = {"effects": dict.fromkeys(["cut", "draw", "chart", "novel", "grow", "off_schema", "echo"], "write")}


@asynccontextmanager
async def imported(shop, folder, **servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    async with mcp_worker(folder / "mcp.json") as worker:
        part = await shop.testbed.add_worker(worker)
        try:
            yield worker
        finally:
            await part.stop()


def call(shop, tool, input=None, **options):
    return shop.session(tool).call(tool, input, **options)


@asynccontextmanager
async def odd_over_http(port=0):
    async with await anyio.open_process(["node", ODD, str(port)], stderr=None) as process:
        try:
            yield f"http://127.0.0.1:{int(await process.stdout.receive())}/mcp"
        finally:
            process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("kind", ["stdio", "http"])
async def test_what_a_write_returns_arrives_and_a_bad_tool_takes_no_other_down(shop, tmp_path, caplog, kind):
    async with AsyncExitStack() as stack:
        entry = {"command": "node", "args": [ODD]}
        if kind == "http":
            entry = {"url": await stack.enter_async_context(odd_over_http())}
        worker = await stack.enter_async_context(imported(shop, tmp_path, **{kind: entry | {"toolbus": WRITES}}))
        assert set(worker.tools) == {f"{kind}_{name}" for name in WRITES["effects"]}
        assert caplog.text.count("Left out the tool") == 4 and "only as an MCP task" in caplog.text
        session = shop.session(*worker.tools)

        async def output(name):
            return (await session.call(f"{kind}_{name}")).unwrap()

        assert await output("cut") == "ok 😀\ufffd"
        [picture] = await output("draw")
        assert len(await session.artifacts.get(picture["id"])) == 900_000
        structure, caption, picture = await output("chart")
        assert (structure, caption, picture["size"]) == ({"points": 3, "picture": picture}, "A chart.", 100_000)
        assert await output("novel") == 'done\n{"type": "hologram"}'
        assert await output("off_schema") == {"saved": True}
        assert await output("echo") == {}

        await output("grow")
        await until(lambda: shop.session(f"{kind}_added").definitions())
        assert (await call(shop, f"{kind}_added")).state == "awaiting-approval"
        assert await output("cut") == "ok 😀\ufffd"


def test_half_an_emoji_is_mended_wherever_the_stream_is_cut(monkeypatch):
    sent = '"é\\ud83d\\ude00 \\\\ud83d \\ud83d"\r\n"\\ude00"'.encode()
    for cut in range(len(sent)):
        lines = mending.WholeLines()
        mended = lines.feed(sent[:cut]) + lines.feed(sent[cut:]) + lines.feed(b"", final=True)
        assert [json.loads(line) for line in mended.splitlines()] == ["é😀 \\ud83d \ufffd", "\ufffd"]
    monkeypatch.setattr(mending, "MAX_MESSAGE_BYTES", 10)
    with pytest.raises(ConnectionError, match="a message of over"):
        mending.WholeLines().feed(sent)


async def test_a_server_that_is_down_joins_later_and_its_calls_wait_when_it_goes_again(shop, tmp_path, caplog):
    port = free_port()
    late = {"url": f"http://127.0.0.1:{port}/mcp", "toolbus": WRITES}
    up, missing = {"command": "node", "args": [ODD], "toolbus": WRITES}, {"command": "/no/such/program"}
    async with imported(shop, tmp_path, late=late, missing=missing, up=up):
        assert (await call(shop, "up_cut")).ok
        async with odd_over_http(port):
            await until(lambda: shop.session("late_cut").definitions())
            assert (await call(shop, "late_cut")).ok
        gave_up = await call(shop, "late_cut", start_within=0.3)
        assert gave_up.finished and gave_up.error.ran == "no" and "ConnectError" in caplog.text
        session = shop.session("late_cut")
        waiting = await session.submit("late_cut")
        assert (await call(shop, "up_cut")).ok
        async with odd_over_http(port):
            assert (await session.wait(waiting.call_id)).ok


async def test_a_tool_that_the_bus_refuses_is_left_out_and_the_others_are_served(shop, tmp_path, caplog):
    entry = {"command": "node", "args": [ODD], "toolbus": WRITES}
    other = toolbus.Worker("other")
    other.add_tool(lambda *_: "theirs", name="clash_cut", description="Taken.", effect="read", input_schema={})
    part = await shop.testbed.add_worker(other)
    async with imported(shop, tmp_path, clash=entry) as worker:
        assert "clash_cut" not in worker.tools and "already serves a tool named 'clash_cut'" in caplog.text
        assert (await call(shop, "clash_cut")).output == "theirs" and (await call(shop, "clash_echo")).ok
    with pytest.raises(toolbus.ConfigError, match="already serves"):
        async with imported(shop, tmp_path, clash=entry | {"includeTools": ["cut"]}):
            pass
    await part.stop()


@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_a_write_that_the_server_refuses_waits_and_runs_once(shop, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    server = runpy.run_path(str(Path(__file__).with_name("notes_server.py")))["server"]
    begun, go_on, statuses = anyio.Event(), anyio.Event(), []

    @server.tool()
    async def slow() -> str:
        begun.set()
        await go_on.wait()
        return "done"

    app = server.streamable_http_app() if kind == "http" else server.sse_app()

    async def front(scope, receive, send):
        refuses = statuses and scope["method"] == "POST"
        await (PlainTextResponse("No.", statuses.pop(0)) if refuses else app)(scope, receive, send)

    async with app.router.lifespan_context(app), serve_app(front, grace=1) as address:
        rules = {"effects": {"add.note": "write", "slow": "write"}, "prefix": f"refusing_{kind}_"}
        url, add = address + ("/mcp" if kind == "http" else "/sse"), f"refusing_{kind}_add_note"
        async with imported(shop, tmp_path, notes={"url": url, "toolbus": rules}):
            bystander = await shop.session(f"refusing_{kind}_slow").submit(f"refusing_{kind}_slow")
            await begun.wait()
            statuses += [401, 429]
            waited = await call(shop, add, {"text": "waited"})
            assert (waited.state, waited.attempts, statuses) == ("succeeded", 1, [])
            statuses += [413]
            assert "too large" in (await call(shop, add, {"text": "large"})).error.message
            statuses += [502]
            assert (await call(shop, add, {"text": "perhaps"})).state == "unknown"
            statuses += [403] * 100
            assert (await call(shop, add, {"text": "never"}, start_within=0.2)).error.ran == "no"
            statuses.clear()
            go_on.set()
            assert (await shop.bus.wait(bystander.call_id)).output == {"result": "done"}
            # As from a server that has forgotten the session.
            statuses += [404]
            assert (await call(shop, add, {"text": "renewed"})).ok and not statuses
    assert (tmp_path / "notes").read_text().split() == ["waited", "renewed"]


async def test_a_write_whose_own_error_comes_with_a_400_is_not_sent_again(shop, tmp_path):
    server, paid = MCPServer("bank"), []

    @server.tool()
    async def pay() -> str:
        paid.append(True)
        if len(paid) == 1:
            raise MCPError(code=types.MISSING_REQUIRED_CLIENT_CAPABILITY, message="Cannot ask about a receipt.")
        return "paid"

    app = server.streamable_http_app()
    async with app.router.lifespan_context(app), serve_app(app, grace=1) as address:
        entry = {"url": f"{address}/mcp", "toolbus": {"effects": {"pay": "write"}}}
        async with imported(shop, tmp_path, bank=entry):
            assert ((await call(shop, "bank_pay")).state, len(paid)) == ("unknown", 1)


async def test_a_stuck_server_holds_up_no_other_and_its_writes_finish_when_the_worker_stops(
    shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(importing, "_WAIT_FOR_OTHERS", 1)
    server, begun, go_on = MCPServer("stuck"), [], anyio.Event()

    @server.tool()
    async def hold() -> str:
        begun.append(True)
        await go_on.wait()
        return "done"

    app = server.streamable_http_app()
    async with app.router.lifespan_context(app), serve_app(app, grace=1) as address:
        servers = {
            "stuck": {"url": f"{address}/mcp", "toolbus": {"effects": {"hold": "write"}}},
            "silent": {"command": "node", "args": ["-e", "process.stdin.resume()"]},
            "brisk": {"command": "node", "args": [ODD], "toolbus": WRITES},
        }
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        async with mcp_worker(tmp_path / "mcp.json") as worker:
            worker.concurrency = 2
            part = await shop.testbed.add_worker(worker, drain=60)
            await until(lambda: shop.session("brisk_cut").definitions())
            await until(lambda: shop.session("stuck_hold").definitions())
            held = [await shop.session("stuck_hold").submit("stuck_hold") for _ in range(2)]
            await until(lambda: len(begun) == 2)
            assert (await call(shop, "brisk_cut")).ok

            async def release_once_stopping():
                async def stopping():
                    return not (await call(shop, "brisk_cut", start_within=0.2)).ok

                await until(stopping)
                go_on.set()

            await together(part.stop(), release_once_stopping())
    assert [(await shop.bus.wait(each.call_id)).state for each in held] == ["succeeded"] * 2
