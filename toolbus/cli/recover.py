"""`toolbus recover`: decide how a bus goes on whose journal has lost commits."""

from typing import Annotated

import anyio
import typer

from toolbus.cli.core_access import core_credentials, core_link
from toolbus.cli.invoke import run_async
from toolbus.cli.options import Creds, Url
from toolbus.cli.terminal import note
from toolbus_actors.executor.store.journal import Diverged, Journal
from toolbus_actors.executor.store.labels import next_generation
from toolbus_actors.executor.store.recovery import end_unfinished
from toolbus_actors.runtime.settings import load_settings
from toolbus_contracts.errors import WrongState

app = typer.Typer()

_BEGINS_WITHIN = 20.0


@app.command()
def recover(
    discard: Annotated[
        bool, typer.Option("--discard", help="Go on without the lost calls. If one is sent again, it runs again.")
    ] = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Let a bus go on that stopped because NATS lost commits. They are put back from an executor's index.

    A write that was unfinished may have run meanwhile, so it becomes `unknown`. It needs the core's credentials.
    """
    credentials = core_credentials(url, creds)

    async def work() -> None:
        async with core_link(credentials, "recover") as link:
            journal = Journal(link, load_settings())
            try:
                await journal.extent()
                if journal.labels.lost is None:
                    raise WrongState("No executor has found that the journal lost commits. There is nothing to do.")
                await (_discard(journal) if discard else _put_back(journal))
            except Diverged:
                raise WrongState("The journal is missing, or has changed meanwhile. See toolbus doctor.") from None

    run_async(work)
    print("The bus goes on without the lost calls." if discard else "The lost calls are back, and the bus goes on.")
    print("For the writes that were unfinished, see: toolbus calls --state unknown")
    print("For the flows, see: toolbus calls --state paused")


async def _discard(journal: Journal) -> None:
    await end_unfinished(journal)
    await journal.relabel(next_generation(journal.labels.generation))


async def _put_back(journal: Journal) -> None:
    await journal.relabel(journal.labels._replace(recovery="asked"))
    note("Waiting for the executor that has the lost calls.")
    give_up = anyio.current_time() + _BEGINS_WITHIN
    while journal.labels.lost:
        if journal.labels.recovery == "asked" and anyio.current_time() > give_up:
            await journal.relabel(journal.labels._replace(recovery=""))
            raise WrongState(
                "The executor whose index has the lost calls is not running. Start it, or go on without them: "
                "toolbus recover --discard"
            )
        await anyio.sleep(0.2)
        await journal.extent()
