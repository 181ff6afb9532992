import json
import os
import sqlite3
import sys
from pathlib import Path

import anyio
import pytest

import toolbus
from tests.toolbus.adapters.stand_in import stand_in


@pytest.mark.parametrize("recovery", ["runs the saved response", "asks the model again"])
async def test_an_agent_that_is_killed_in_mid_turn_refunds_once(testbed, tmp_path, recovery):
    database, worker = sqlite3.connect(tmp_path / "shop.db"), toolbus.Worker("shop")
    database.execute("create table refunds (order_id, cents)")
    refunded, killed = anyio.Event(), anyio.Event()
    asks_again = recovery == "asks the model again"

    # A saved response is caught by the default key alone. New ids need the business id.
    @worker.tool(effect="write", once="refund:{order_id}" if asks_again else None)
    async def refund_order(order_id: str, amount_cents: int) -> str:
        """Refund an order."""
        with database:
            database.execute("insert into refunds values (?, ?)", (order_id, amount_cents))
        refunded.set()
        await killed.wait()
        return "Refunded."

    await testbed.start(worker)
    saved = tmp_path / "response.json"
    command = [sys.executable, Path(__file__).with_name("crashing_agent.py"), saved]
    async with stand_in() as address:
        env = os.environ | testbed.env | {"OPENAI_BASE_URL": f"{address}/v1", "OPENAI_API_KEY": "x"}
        async with await anyio.open_process(command, env=env, stderr=None) as agent:
            await refunded.wait()
            agent.kill()
        killed.set()
        first_id = json.loads(saved.read_text())["choices"][0]["message"]["tool_calls"][0]["id"]
        if asks_again:
            saved.unlink()
        [answer] = json.loads((await anyio.run_process(command, env=env, stderr=None)).stdout)
    assert (answer["content"], answer["tool_call_id"] != first_id) == ("Refunded.", asks_again)
    assert database.execute("select * from refunds").fetchall() == [("A-1", 500)]
    database.close()
