"""Whatever a tool's tasks raise fails that call alone."""

import asyncio
import sys

import anyio
import pytest

import toolbus


async def leave():
    sys.exit(2)


async def interrupt():
    raise KeyboardInterrupt


async def in_task_group(work):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(work())


async def in_anyio_group(work):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)


async def from_thread(work):
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(work(), loop).result())


WAYS = {
    "directly": lambda work: work(),
    "wait_for": lambda work: asyncio.wait_for(work(), 60),
    "nested": lambda work: asyncio.gather(asyncio.wait_for(work(), 60)),
    "task_group": in_task_group,
    "anyio": in_anyio_group,
    "thread": from_thread,
}


@pytest.mark.filterwarnings("error")
async def test_an_exit_in_any_task_of_a_tool_or_handler_leaves_the_worker_running(testbed):
    worker, handled, made = toolbus.Worker("shop"), anyio.Event(), []

    def hosts_factory(loop, work, **options):
        made.append(task := asyncio.Task(work, loop=loop, **options))
        return task

    asyncio.get_running_loop().set_task_factory(hosts_factory)

    @worker.tool(effect="read")
    async def fail(way: str, exits: bool) -> None:
        """Exit in a task."""
        await WAYS[way](leave if exits else interrupt)

    @worker.tool(effect="read")
    async def hosted() -> bool:
        """Tell whether the host program's task factory still makes tasks."""
        task = asyncio.create_task(leave())
        task.cancel()
        return task in made

    @worker.on("call.succeeded")
    async def audit(event):
        try:
            await asyncio.gather(leave())
        except Exception:
            handled.set()

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["fail", "hosted"])
    for way in WAYS:
        for exits in (True, False):
            assert (await session.call("fail", {"way": way, "exits": exits})).error.code == "tool-failed"
    assert (await session.call("hosted")).output is True
    await handled.wait()
    asyncio.get_running_loop().set_task_factory(None)
