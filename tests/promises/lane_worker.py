"""A worker process that notes each start and end in the file that LANE_LOG names."""

import os

import anyio

import toolbus

worker = toolbus.Worker("lanes", concurrency=2)


def note(*words):
    with open(os.environ["LANE_LOG"], "a") as log:
        print(*words, os.getpid(), file=log)


async def step(lane: str, number: int, seconds: float = 0.002) -> None:
    """Take a moment."""
    note("start", lane, number)
    await anyio.sleep(seconds)
    note("end", lane, number)


worker.tool(name="in_session", effect="write")(step)
worker.tool(name="by_field", effect="write", lane="lane:{lane}")(step)
worker.tool(name="by_same_field", effect="write", lane="lane:{lane}", idempotent=True)(step)
