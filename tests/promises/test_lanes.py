import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.kit import together, until
from tests.promises.harness import reaches, restart_core

TOOLS = ["in_session", "by_field", "by_same_field"]


class Processes:
    def __init__(self, testbed, stack, log):
        self._testbed, self._stack, self._log = testbed, stack, log
        self.by_pid = {}
        log.touch()

    async def start(self, bus, count):
        command = [sys.executable, "-m", "toolbus", "worker", Path(__file__).with_name("lane_worker.py")]
        env = os.environ | self._testbed.env | {"LANE_LOG": str(self._log)}
        for _ in range(count):
            process = self._stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
            self._stack.callback(process.kill)
            self.by_pid[str(process.pid)] = process

        async def ready():
            return [tool.copies for tool in await bus.tools(TOOLS)] == [count] * len(TOOLS)

        await until(ready)

    def lines(self):
        return [line.split() for line in self._log.read_text().split("\n")[:-1]]

    def steps(self, lane):
        return [(what, int(number)) for what, name, number, _ in self.lines() if name == lane]


@pytest.fixture
def processes(testbed, tmp_path):
    with ExitStack() as stack:
        yield Processes(testbed, stack, tmp_path / "lanes.log")


async def test_calls_in_a_lane_run_one_at_a_time_and_in_order_across_processes(testbed, processes):
    bus = await testbed.start()
    await processes.start(bus, 2)

    async def fill(lane):
        for number in range(25):
            # A lane of a field spans sessions, users and tools.
            name = lane if lane.startswith("session") else f"chat-{number}"
            tool = "in_session" if name == lane else TOOLS[1 + number % 2]
            last = await bus.session(name, principal=name, tools=TOOLS).submit(tool, {"lane": lane, "number": number})
        await bus.wait(last.call_id)

    lanes = ["session-1", "session-2", "field-1", "field-2"]
    await together(*map(fill, lanes))
    for lane in lanes:
        assert processes.steps(lane) == [(what, number) for number in range(25) for what in ("start", "end")]
    assert {pid for *_, pid in processes.lines()} == processes.by_pid.keys()


async def test_a_lane_moves_on_when_its_worker_is_killed_while_no_executor_is_up(testbed, processes):
    bus = await testbed.start(lease=3)
    await processes.start(bus, 2)
    session = bus.session("chat", principal="ann", tools=TOOLS)
    calls = [await session.submit("by_field", {"lane": "a", "number": 0, "seconds": 50})]
    calls += [await session.submit("by_field", {"lane": "a", "number": number}) for number in (1, 2)]
    ((*_, pid),) = await until(processes.lines)
    await testbed.core.stop()
    processes.by_pid[pid].kill()
    await restart_core(testbed, cold=True)
    assert [(await bus.wait(call.call_id)).state for call in calls] == ["unknown", "succeeded", "succeeded"]
    assert processes.steps("a") == [("start", 0), ("start", 1), ("end", 1), ("start", 2), ("end", 2)]


async def test_a_stuck_lane_takes_one_slot_and_delays_no_other(testbed, shop):
    bus = await testbed.start(shop.worker(concurrency=2))
    session = shop.session(bus)
    await session.submit("ship", {"name": "hold", "order": 1})
    behind = await together(*(session.submit("ship", {"name": "behind", "order": 1}) for _ in range(50)))
    for tool in ("ship", "write", "read", "parallel"):
        assert (await session.call(tool, {"name": tool, "order": 2})).ok
    assert shop.started == ["hold", "ship", "write", "read", "parallel"]
    shop.release("hold")
    assert all([(await bus.wait(call.call_id)).ok for call in behind])


async def test_only_calls_that_share_a_lane_wait_for_each_other(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    free = [(session, "write"), (shop.session(bus, "other"), "write"), (shop.session(bus, principal="bob"), "write")]
    free += [(session, tool) for tool in ("read", "read", "parallel", "parallel", "ship")]
    for caller, tool in free:
        await reaches(bus, await caller.submit(tool, {"name": "hold"}), "running")
    waiting = [await session.submit(tool, {"name": "waits"}) for tool in ("write", "upsert", "refund", "ship")]
    await session.call("read", {"name": "overtakes"})
    assert "waits" not in shop.started
    shop.release("hold")
    assert all([(await bus.wait(call.call_id)).ok for call in waiting])


@pytest.mark.parametrize("cold", [False, True])
async def test_a_lane_keeps_the_order_of_approval_through_a_restart(testbed, shop, cold):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    third, first = [await session.call("erase", {"name": name}) for name in ("third", "first")]
    await session.submit("write", {"name": "hold"})
    await shop.running("hold")
    await bus.approve(first.call_id, by="ops")
    await reaches_lane(bus, first)
    await bus.cancel((await session.submit("write", {"name": "cancelled"})).call_id)
    await session.submit("write", {"name": "second"})
    await bus.approve(third.call_id, by="ops")
    await restart_core(testbed, cold=cold)
    await session.call("read", {"name": "read"})
    assert shop.started == ["hold", "read"]
    shop.release("hold")
    await bus.wait(third.call_id)
    assert shop.ended == ["read", "hold", "first", "second", "third"]


async def reaches_lane(bus, call):
    async for _ in bus.events(call_id=call.call_id, types="call.queued"):
        return


async def test_a_call_that_fails_or_is_unsure_frees_its_lane(testbed, shop):
    bus = await testbed.start(shop.worker())
    names = ["crashes", "declined", "unsure", "fine"]
    calls = [await shop.session(bus).submit("write", {"name": name}) for name in names]
    assert [(await bus.wait(call.call_id)).state for call in calls] == ["failed", "failed", "unknown", "succeeded"]
    assert shop.started == names
