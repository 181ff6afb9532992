"""What tests of every part share: waiting for a condition, and running things at once."""

import inspect
import time

import anyio

import toolbus

PATIENCE = 120


async def until(condition, what="a condition"):
    """Wait for a plain or async function to give something true, and return that."""
    with anyio.move_on_after(PATIENCE):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await anyio.sleep(0.02)
    raise TimeoutError(f"Waited {PATIENCE} s for {what}.")


def block_until(condition):
    """`until` for a test that has no event loop."""
    give_up = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up, "The condition never came true."
        time.sleep(0.02)
    return value


async def together(*jobs):
    """Run coroutines at once. A toolbus error is returned in place of its result."""
    results = [None] * len(jobs)

    async def run(number, job):
        try:
            results[number] = await job
        except toolbus.ToolbusError as error:
            results[number] = error

    async with anyio.create_task_group() as tasks:
        for number, job in enumerate(jobs):
            tasks.start_soon(run, number, job)
    return results
