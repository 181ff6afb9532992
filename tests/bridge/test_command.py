"""`toolbus bridge` as it is deployed: real processes, with the credentials that `toolbus init --bridge` writes."""

import os
import re
import sys
from contextlib import suppress

import anyio.to_thread
import httpx
import pytest

from tests.bridge.rig import SECRET, claim
from tests.promises.deployed import deploy
from tests.toolbus.cli.processes import Shell
from toolbus.bridge import BridgeClient, BridgeError, Returned, Tokens

SOURCE = """
from toolbus.adapters.vercel import VercelChat
from toolbus.bridge import Bridge, Catalog
from toolbus.demo.web.script import ScriptedModel

catalog = Catalog()
catalog.add("note", "save", description="Save.", effect="write", input_schema={"type": "object"})
bridge = Bridge(catalog, chat=VercelChat(ScriptedModel(seconds_per_word=0)))
"""
MANIFEST = {"version": "1", "components": [{"id": "note", "tools": ["save"]}]}


async def test_two_processes_share_a_browser_call_and_a_new_one_still_replays_it(tmp_path):
    token = Tokens(SECRET).mint(principal="ada", chat="c", may_call=True)
    async with deploy(tmp_path / "bus", "--bridge", "web=note_save") as deployed:
        await deployed.add_core()
        creds = str(deployed.deployment.credentials_path("web"))
        with Shell(tmp_path / "app", TOOLBUS_CREDS=creds, TOOLBUS_BRIDGE_SECRET=SECRET) as shell:
            (shell.folder / "page.py").write_text(SOURCE)

            async def start():
                process = await anyio.to_thread.run_sync(shell.start, "bridge", "page.py", "--port", 0)
                return process, BridgeClient(process.ready.split()[-1], token)

            (first, one), (second, other) = await start(), await start()
            async with one, other, anyio.create_task_group() as tasks:
                (tool,) = await one.tools(MANIFEST)

                async def save(client, text="a"):
                    return await client.call(tool.name, {"text": text}, turn="t", step=0, manifest=MANIFEST)

                tasks.start_soon(save, one)
                events = other.events()
                call = (await anext(events)).call
                await events.aclose()
                await claim(one, call)
                await other.answer(call.id, "mine", Returned(output="saved"))
            second.kill()
            await anyio.to_thread.run_sync(shell.stop, first)
            assert token not in first.log.read_text()
            process, third = await start()
            async with third:
                replay = await save(third)
                assert (replay.id, replay.output, replay.replayed) == (call.id, "saved", True)
                assert (await save(third, "b")).error.code == "adapter-failed"
                with pytest.raises(BridgeError, match="adapter-failed"):
                    await third.answer(call.id, "mine", Returned(output="changed"))
                # Its credentials name none of the chat's own tools.
                asked = {"messages": [{"role": "user", "parts": [{"type": "text", "text": "Hello"}]}]}
                async with httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}, timeout=60) as http:
                    reply = await http.post(f"{process.ready.split()[-1]}/v1/chat", json=asked)
                assert '"finishReason":"stop"' in reply.text


def test_without_a_secret_or_a_bridge_the_command_says_what_to_do(tmp_path):
    with Shell(tmp_path) as shell:
        (tmp_path / "page.py").write_text(SOURCE)
        assert "TOOLBUS_BRIDGE_SECRET" in shell.error("bridge", "page.py")
        assert "Bridge(catalog)" in shell.error("bridge", "shop.py")


MOUNTED = """
from fastapi import FastAPI
from toolbus.bridge import Bridge, Catalog, Limits

bridge = Bridge(Catalog(), limits=Limits(stream_lifetime=600))
app = FastAPI(lifespan=bridge.lifespan)
app.mount("/agent", bridge)
"""


async def test_an_open_event_stream_does_not_keep_the_hosts_uvicorn_from_stopping(testbed, tmp_path):
    await testbed.start()
    (tmp_path / "mounted.py").write_text(MOUNTED)
    env = os.environ | testbed.env | {"TOOLBUS_BRIDGE_SECRET": SECRET}
    headers = {"authorization": f"Bearer {Tokens(SECRET).mint(principal='ada', chat='c')}"}
    command, log = [sys.executable, "-m", "uvicorn", "mounted:app", "--port", "0"], ""
    async with await anyio.open_process(command, cwd=tmp_path, env=env) as host, httpx.AsyncClient(timeout=60) as http:
        try:
            while not (url := re.search(r"running on (\S+) ", log)):
                log += (await host.stderr.receive()).decode()
            async with http.stream("GET", f"{url[1]}/agent/v1/events", headers=headers) as stream:
                assert stream.status_code == 200
                host.terminate()
                with anyio.fail_after(30):
                    await host.wait()
        finally:
            with suppress(ProcessLookupError):
                host.kill()
