"""The worker of the crash tests. Each tool writes to the ledger, and behaves as its input says."""

import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import anyio

import toolbus
from tests.chaos import ledger
from tests.chaos.clock import true_time
from tests.chaos.order_flow import add_order_flow

SECRET = "hunter2-7f3a9c"
REPEATABLE = ("lookup", "store")

worker = toolbus.Worker("shop", concurrency=32)


@contextmanager
def recorded(tool, ticket, lane, mode, ctx):
    run = os.urandom(6).hex()

    def write(event):
        entry = ledger.Entry(event, run, ctx.call_id, ctx.attempt, tool, ticket, lane, os.getpid(), true_time())
        ledger.append(os.environ["CHAOS_LEDGER"], entry)

    write("start")
    try:
        yield run
        if mode == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if mode == "decline":
            raise toolbus.ToolError("Declined.", code="declined") from RuntimeError(SECRET)
        if mode == "crash":
            raise RuntimeError(f"The database refused the password {SECRET}.")
    except BaseException:
        write("stop")
        raise
    write("done")


def waiting(pause, gate, mode, ctx):
    """Yields how long to wait next: for `pause` seconds, and until the test has made the file `gate`."""
    end = time.monotonic() + pause
    while (left := end - time.monotonic()) > 0 or (
        gate and not Path(os.environ["CHAOS_LEDGER"]).with_name(gate).exists()
    ):
        if mode == "obey" and ctx.cancelled:
            raise toolbus.ToolError("Stopped.", code="stopped")
        yield 0.02 if gate or mode == "compute" else left


def occupy(seconds, mode):
    if mode == "compute":
        sum(number * number for number in range(100_000))
    else:
        time.sleep(seconds)


def add_async_tool(name, lane_of, **options):
    async def tool(
        ticket: str, ctx: toolbus.Context, account: int = 0, pause: float = 0, gate: str = "", mode: str = "ok"
    ) -> str:
        with recorded(name, ticket, lane_of(ctx, account), mode, ctx) as run:
            for seconds in waiting(pause, gate, mode, ctx):
                if mode in ("block", "compute"):
                    occupy(seconds, mode)
                else:
                    await anyio.sleep(seconds)
        return run

    worker.tool(name=name, description=f"The shop's {name}.", **options)(tool)


add_async_tool("lookup", lambda ctx, account: None, effect="read")
add_async_tool("charge", lambda ctx, account: ctx.session, effect="write")
add_async_tool("erase", lambda ctx, account: ctx.session, effect="destructive")
add_async_tool("refund", lambda ctx, account: None, effect="write", lane=None, once="refund:{ticket}")
add_async_tool(
    "store", lambda ctx, account: f"account:{account}", effect="write", idempotent=True, lane="account:{account}"
)


@worker.tool(effect="write", lane="account:{account}")
def move(
    ticket: str, ctx: toolbus.Context, account: int = 0, pause: float = 0, gate: str = "", mode: str = "ok"
) -> str:
    """A plain function, which runs in a thread."""
    with recorded("move", ticket, f"account:{account}", mode, ctx) as run:
        for seconds in waiting(pause, gate, mode, ctx):
            occupy(seconds, mode)
    return run


add_order_flow(worker, recorded)
