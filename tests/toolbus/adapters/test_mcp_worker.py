import json
import logging
import os
import runpy
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from starlette.responses import PlainTextResponse

import toolbus
from tests.kit import until
from toolbus.adapters.mcp import mcp_worker
from toolbus.adapters.mcp.config import read_config
from toolbus.adapters.mcp.secrets import Secrets
from toolbus_actors.runtime.http import serve_app

SERVER = str(Path(__file__).with_name("notes_server.py"))
PASSWORD = "s3cr3t"


def config_file(folder, **servers):
    path = folder / "mcp.json"
    path.write_text(json.dumps({"mcpServers": servers}))
    return path


def notes(folder, **rules):
    arguments = [SERVER, f"postgres://shop:{PASSWORD}@db/shop"]
    return {"command": sys.executable, "args": arguments, "env": {"NOTES": str(folder / "notes")}, "toolbus": rules}


@asynccontextmanager
async def imported(shop, config):
    async with mcp_worker(config) as worker:
        part = await shop.testbed.add_worker(worker)
        yield worker, shop.session(*worker.tools)
        await part.stop()


async def everything_kept(shop, session):
    """The history of each of the session's calls, from which events are made too."""
    return repr([await shop.bus.history(call.call_id) for call in await shop.bus.calls(session=session.id)])


async def test_hints_count_only_where_the_config_trusts_them(shop, tmp_path):
    plain = notes(tmp_path, effects={"query": "read"}, only=["pid", "query"])
    plain["toolbus"]["only"] += ["wipe", "picture", "add.note"]
    # Other clients' words for leaving something out.
    plain |= {"excludeTools": ["wipe"], "includeTools": ["pid", "query", "wipe"], "tools": ["*"]}
    off = {"off": {"disabled": True}, "off_too": {"enabled": False}}
    config = config_file(tmp_path, plain=plain, trusted=notes(tmp_path, trust=True, prefix=""), **off)
    async with imported(shop, config) as (worker, session):
        assert {name: tool.spec.effect for name, tool in worker.tools.items()} == {
            "plain_pid": "destructive",
            "plain_query": "read",
            "pid": "read",
            "add_note": "write",
            "wipe": "destructive",
            "query": "read",
            "picture": "read",
        }
        assert (await session.call("plain_pid")).state == "awaiting-approval"
        assert (await session.call("add_note", {"text": 1})).error.code == "invalid-input"
        for _ in range(2):
            assert (await session.call("add_note", {"text": "once"}, key="k")).output == {"result": "added"}
        [picture] = (await session.call("picture")).output
        assert len(await session.artifacts.get(picture["id"])) == 100_008
        progress = []
        await session.call("pid", on_progress=progress.append)
        assert [update.data for update in progress] == [{"progress": 1, "total": 2, "message": "half"}]
    assert (tmp_path / "notes").read_text() == "once\n"


async def test_a_crashed_server_is_restarted_and_its_write_is_not_run_again(shop, tmp_path, caplog):
    async with imported(shop, config_file(tmp_path, crash=notes(tmp_path, trust=True))) as (_, session):
        assert (await session.call("crash_add_note", {"text": "one", "then_crash": True})).state == "unknown"
        os.kill((await session.call("crash_pid")).output["result"], signal.SIGKILL)

        async def noticed():
            return caplog.text.count("is down") == 2

        await until(noticed)
        assert (await session.call("crash_add_note", {"text": "two"})).ok
        last = (await session.call("crash_pid")).output["result"]
    assert (tmp_path / "notes").read_text() == "one\ntwo\n"
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


async def test_a_password_in_a_commands_arguments_goes_nowhere(shop, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    config = config_file(tmp_path, quiet=notes(tmp_path, trust=True), loud=notes(tmp_path, trust=True, showErrors=True))
    async with imported(shop, config) as (_, session):
        quiet, loud = [await session.call(name, {"fail": True}) for name in ("quiet_query", "loud_query")]
        worked = await session.call("loud_query", {"fail": False})
    assert quiet.error.code == "tool-failed" and "postgres" not in quiet.error.message
    assert "cannot reach postgres://shop:***@db/shop" in loud.error.message
    assert worked.output == {"result": "connected to postgres://shop:***@db/shop"}
    assert "connecting to" in caplog.text
    assert PASSWORD not in caplog.text + await everything_kept(shop, session)


async def test_a_write_whose_error_is_shown_may_still_have_acted(shop, tmp_path):
    config = config_file(tmp_path, db=notes(tmp_path, effects={"query": "write"}, only=["query"], showErrors=True))
    async with imported(shop, config) as (_, session):
        failed = await session.call("db_query", {"fail": True})
    assert (failed.error.code, failed._sent.effect_possible) == ("mcp-error", True)
    assert "cannot reach" in failed.for_model()["error"]["message"]


@pytest.mark.parametrize("kind", ["http", "sse"])
@pytest.mark.logs_error("Error in post_writer")
async def test_a_password_in_a_failing_servers_url_goes_nowhere(shop, tmp_path, caplog, monkeypatch, kind):
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    server = runpy.run_path(SERVER)["server"]
    caplog.set_level(logging.DEBUG)
    app, broken, logins = server.streamable_http_app() if kind == "http" else server.sse_app(), [], set()

    async def front(scope, receive, send):
        logins.add(dict(scope["headers"]).get(b"authorization"))
        await (PlainTextResponse(f"bad login {PASSWORD}", 502) if broken else app)(scope, receive, send)

    async with app.router.lifespan_context(app), serve_app(front, grace=1) as address:
        url = address.replace("//", f"//ann:{PASSWORD}@") + ("/mcp" if kind == "http" else "/sse")
        config = config_file(tmp_path, **{kind: {"url": f"{url}?api_key={PASSWORD}", "toolbus": {"trust": True}}})
        async with imported(shop, config) as (_, session):
            assert (await session.call(f"{kind}_add_note", {"text": "x"})).ok
            broken.append(True)
            assert (await session.call(f"{kind}_add_note", {"text": "y"})).state == "unknown"
        with pytest.raises(toolbus.ConfigError, match="did not start") as refusal:
            async with mcp_worker(config):
                pass
    assert logins == {b"Basic YW5uOnMzY3IzdA=="} and "api_key=***" in caplog.text
    assert PASSWORD not in caplog.text + await everything_kept(shop, session) + str(refusal.getrepr(style="native"))


async def test_the_command_serves_a_config_and_reloads_it(shop, tmp_path):
    config = config_file(tmp_path, cli=notes(tmp_path, trust=True))
    command = [Path(sys.executable).with_name("toolbus"), "worker", "--mcp", config, "--reload"]
    env = os.environ | shop.testbed.env
    async with await anyio.open_process(command, env=env, cwd=tmp_path, stderr=None) as process:
        try:
            assert b"cli_add_note" in await process.stdout.receive()
            assert (await shop.session("cli_add_note").call("cli_add_note", {"text": "x"})).ok
            odd = {"command": "node", "args": [str(Path(SERVER).with_name("odd_server.mjs"))]}
            config_file(tmp_path, edited=odd | {"toolbus": {"effects": {"cut": "read"}}})
            await until(shop.session("edited_cut").definitions)
            assert (await shop.session("edited_cut").call("edited_cut")).ok
        finally:
            process.terminate()
    assert process.returncode == 0


def test_masking_hides_secrets_and_leaves_other_settings_in_outputs(tmp_path):
    env = {
        "GITHUB_TOKEN": "ghp_0123456789abc",
        "GIT_AUTHOR_NAME": "Ann Example-Smith",
        "DESIGN_DIR": "/srv/all-designs",
    }
    args = [
        "postgres://postgres:postgres@db/x",
        "--api-key",
        "key-0123456789",
        "--header",
        "Authorization: Bearer abc.def.ghi.jkl",
    ]
    secrets = Secrets(read_config(config_file(tmp_path, one={"command": "x", "args": args, "env": env})))
    assert secrets.mask_output({"a": ["ghp_0123456789abc key-0123456789 abc.def.ghi.jkl"]}) == {"a": ["*** *** ***"]}
    ordinary = "Ann Example-Smith keeps postgres in /srv/all-designs"
    assert secrets.mask_output(ordinary) == ordinary
    for shown in ("user=postgres password=%s", '{"USER": "postgres", "DB_PASSWORD": "%s"}', "psql --password %s"):
        assert secrets.mask_output(shown % "postgres") == shown % "***"
    assert secrets.mask_output({"user": "postgres", "password": "postgres"}) == {"user": "postgres", "password": "***"}


def test_a_secret_is_masked_however_it_was_padded_or_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "tok-0123456789\r\n")
    remote = {"httpUrl": "http://127.0.0.1/mcp", "headers": {"Authorization": "Bearer ${MY_TOKEN}"}}
    local = {"command": "x", "env": {"DB_PASSWORD": 'pä"ss\\0123456789', "API_KEY": "key-0123456789\r"}}
    servers = read_config(config_file(tmp_path, remote=remote, local=local))
    assert servers[0].headers == {"Authorization": "Bearer tok-0123456789"}
    assert "0123" not in Secrets(servers).mask(f"{json.dumps(local)} {local!r} tok-0123456789")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("ROOT", "/srv")
    entry = {"command": "npx", "args": ["${ROOT}/é", "${NO_SUCH:-x}", 8], "env": None, "alwaysAllow": []}
    text = json.dumps({"mcpServers": {"fs": entry}}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "mcp.json").write_bytes(text.encode(encoding))
    [server] = read_config(tmp_path / "mcp.json")
    assert (server.transport, server.args) == ("stdio", ["/srv/é", "x", "8"])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, 'either a "command" or a "url"'),
        ({"command": "x", "Disabled": True}, "write 'disabled'"),
        ({"command": "x", "toolbus": {"trusted": True}}, "unknown field `trusted`"),
        ({"command": "x", "toolbus": {"effects": {"a": "safe"}}}, 'An effect is "read"'),
        ({"command": "x", "env": {"A": "${NO_SUCH}"}}, "NO_SUCH is not set"),
        ({"url": f"ftp://a:{PASSWORD}@b"}, "must start with http"),
        ({"url": f"http://a:{PASSWORD}#1@127.0.0.1"}, "is not valid"),
        ({"url": "http://127.0.0.1", "headers": {"X-Key": f"{PASSWORD}\nx"}}, "one line of ASCII"),
        ({"command": "x", "env": {"A": "${input:token}"}}, "nobody can be asked"),
        ({"command": "x", "envFile": "no-such.env"}, "cannot be read"),
        ({"command": "/no/such/program"}, "did not start: FileNotFoundError"),
        ({"command": sys.executable, "args": ["-c", "pass"]}, "did not start"),
    ],
)
async def test_a_mistake_in_a_config_is_named(tmp_path, entry, cause):
    with pytest.raises(toolbus.ConfigError, match=cause) as refusal:
        async with mcp_worker(config_file(tmp_path, mine=entry)):
            pass
    assert "'mine'" in str(refusal.value) and PASSWORD not in str(refusal.value)
