import os
import runpy
import shutil
import sys
from pathlib import Path

import anyio
import pytest

from tests.toolbus.adapters.stand_in import stand_in
from toolbus.adapters.mcp import mcp_worker

EXAMPLES = Path(__file__).parents[3] / "examples" / "agents"


@pytest.mark.parametrize(
    "name",
    [
        "with_openai.py",
        "with_openai_responses.py",
        "with_anthropic.py",
        "with_pydantic_ai.py",
        "with_langchain.py",
        "with_openai_agents.py",
        "with_mcp_client.py",
        "with_ai_sdk.mjs",
    ],
)
async def test_an_example_agent_makes_its_refund(testbed, tmp_path, monkeypatch, request, name):
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    shop = runpy.run_path(str(EXAMPLES / "shop.py"))
    await testbed.start(shop["worker"])
    model = {"with_langchain.py": "openai:stand-in", "with_openai_agents.py": "stand-in"}.get(name)
    command = [sys.executable, EXAMPLES / name, model or "openai-chat:stand-in"]
    if name.endswith(".mjs"):
        project = request.getfixturevalue("node_project")
        command = ["node", "--import", project / "stand_in.mjs", shutil.copy(EXAMPLES / name, project), "stand-in"]
    async with stand_in() as address:
        env = {"OPENAI_BASE_URL": f"{address}/v1", "ANTHROPIC_BASE_URL": address}
        env |= {
            "OPENAI_API_KEY": "x",
            "ANTHROPIC_API_KEY": "x",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        ran = await anyio.run_process(command, env=os.environ | testbed.env | env, input=b"y\n", stderr=None)
    assert b"Refunded 500 cents." in ran.stdout
    assert shop["query"]("select * from refunds") == [("A-1", 500)]


async def test_the_published_filesystem_server_works_behind_the_bus(testbed, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED_FOLDER", str(tmp_path))
    # npx finds the server here, and so downloads nothing.
    monkeypatch.chdir(EXAMPLES.parents[1] / "bridge" / "web")
    assert Path("node_modules/.bin/mcp-server-filesystem").exists(), "Run: npm ci --prefix bridge/web"
    async with mcp_worker(EXAMPLES / "mcp_servers.json") as worker:
        bus = await testbed.start(worker)
        session, note = bus.session("s", principal="ann", tools=worker.tools), tmp_path / "note.txt"
        parked = await session.call("files_write_file", {"path": str(note), "content": "hello"})
        assert parked.state == "awaiting-approval" and not note.exists()
        await session.approve(parked.call_id)
        assert (await session.wait(parked.call_id)).ok
        assert (await session.call("files_read_text_file", {"path": str(note)})).output == {"content": "hello"}
