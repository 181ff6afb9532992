"""What the demo runs on: a bus, the shop's database and two worker processes, all in a temporary folder."""

import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import Process
from msgspec import structs

import toolbus
from toolbus.demo.shop import POLICY, Shop

# Short, so that a killed worker is missed quickly.
LEASE = 2.0
_WORKERS = 2


@dataclass
class Stage:
    bus: toolbus.Bus
    shop: Shop
    workers: list[Process]
    # The bus's TOOLBUS_DIR.
    folder: Path
    _stack: AsyncExitStack

    async def add_workers(self, count: int) -> None:
        log = self.folder.with_name("workers.log")
        started = [await self._stack.enter_async_context(_worker(self.shop, self.folder, log)) for _ in range(count)]
        for worker in started:
            assert worker.stdout is not None
            try:
                await worker.stdout.receive()
            except anyio.EndOfStream:
                cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise toolbus.ToolbusError(f"The shop's worker did not start: {cause}") from None
        self.workers += started


@asynccontextmanager
async def open_stage() -> AsyncIterator[Stage]:
    """Variables that are meant for another bus have no effect here."""
    async with AsyncExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="toolbus-demo-")))
        shop, folder = Shop(home / "shop.db"), home / "bus"
        shop.create()
        settings = structs.asdict(toolbus.Settings(lease=LEASE))
        bus = await stack.enter_async_context(toolbus.local(policy=POLICY, dir=folder, **settings))
        stage = Stage(bus, shop, [], folder, stack)
        await stage.add_workers(_WORKERS)
        yield stage


@asynccontextmanager
async def _worker(shop: Shop, folder: Path, log: Path) -> AsyncIterator[Process]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOOLBUS_")}
    # -P keeps the user's files, such as a `queue.py` in the current folder, from being imported.
    command = [sys.executable, "-P", "-m", "toolbus.demo.worker_process", str(shop.path)]
    with log.open("ab") as errors:
        process = await anyio.open_process(
            command, stderr=errors, env=env | {"TOOLBUS_DIR": str(folder)}, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        with anyio.CancelScope(shield=True):
            await process.aclose()
