"""Random flows under cancels and restarts. TOOLBUS_TEST_SEEDS=50 tries more of them."""

import asyncio
import os
import random
from contextlib import suppress

import pytest

import toolbus
from tests.actors.flows.random_orders import UNDO_STYLES, Effects, flow_worker, plan
from tests.promises.harness import restart_core

ORDERS = [str(number) for number in range(30)]
RESTARTS = 6


async def place(bus, id, chance):
    await asyncio.sleep(chance.random() * 2)
    session = bus.session(id, principal=id, tools=["order", "hurried"])
    given = {"id": id, "plan": plan(chance), "style": chance.choice(UNDO_STYLES)}
    call = await session.submit(chance.choice(["order", "order", "hurried"]), given)
    for number in range(chance.randint(0, 2)):
        await asyncio.sleep(chance.random() / 3)
        with suppress(toolbus.WrongState):
            await bus.signal(call.call_id, "go", number)
    if chance.random() < 0.7:
        await asyncio.sleep(chance.random())
        await bus.cancel(call.call_id)
    return await bus.wait(call.call_id, 100)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOOLBUS_TEST_SEEDS", 1))))
async def test_each_write_happens_once_and_is_undone_once_unless_its_flow_succeeds(testbed, seed):
    chance, effects = random.Random(seed), Effects()
    bus = await testbed.start(effects.worker, flow_linger=chance.choice([0.01, 0.3, 30]))
    copy = await testbed.add_worker(flow_worker())
    async with asyncio.TaskGroup() as tasks:
        orders = {id: tasks.create_task(place(bus, id, random.Random(f"{seed} {id}"))) for id in ORDERS}
        for _ in range(RESTARTS):
            await asyncio.sleep(chance.random() * 0.8)
            if chance.random() < 0.15:
                await restart_core(testbed, cold=chance.random() < 0.5)
            else:
                await copy.stop()
                copy = await testbed.add_worker(flow_worker())

    for id, task in orders.items():
        result, done = task.result(), effects.done[id]
        assert result.ok or (result.finished and result.error.code in ("cancelled", "timeout", "declined")), result
        assert len({name.rpartition(".")[2] for name in done}) == len(done)
        assert sorted(result.output if result.ok else effects.undone[id]) == sorted(done), result
        assert not (result.ok and effects.undone[id])
    assert any(effects.undone.values())
