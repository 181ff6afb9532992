"""`toolbus artifacts`: put files into the store, get them out, list them and remove them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Annotated

import anyio.to_thread
import msgspec
import typer
from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.tables import cell, local_time, print_table
from toolbus.cli.terminal import as_json, note
from toolbus_actors.client.bus import Bus
from toolbus_contracts.artifacts import Artifact, ArtifactEntry
from toolbus_contracts.errors import ConfigError, RequestRejected

app = typer.Typer(help="Put, get, list and remove stored files.", no_args_is_help=True)

_STANDARD = Path("-")


@contextmanager
def _progress_bar(total: int | None) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)


@app.command()
def put(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file, or - for standard input.")],
    principal: Annotated[str, typer.Option(help="The end user who will own it.")] = "cli",
    media_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Default: what the first bytes show, such as image/png.")
    ] = None,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Store a file, and print its id."""
    if file != _STANDARD and (file.is_dir() or not file.exists()):
        raise ConfigError(f"{file} is a folder, not a file." if file.is_dir() else f"There is no file {file}.")

    async def send(bus: Bus) -> Artifact:
        artifacts = bus.session("cli", principal=principal, tools=[]).artifacts
        with _progress_bar(None if file == _STANDARD else file.stat().st_size or None) as advance:
            return await artifacts.put(sys.stdin.buffer if file == _STANDARD else file, media_type, on_progress=advance)

    artifact = with_bus(url, creds, send)
    print(as_json(msgspec.to_builtins(artifact)) if json else artifact.id)


@app.command()
def get(
    id: Annotated[str, typer.Argument(metavar="ID")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it, or - for standard output.")] = (
        _STANDARD
    ),
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Fetch an artifact, and check its SHA-256."""
    if file == _STANDARD:
        if sys.stdout.isatty():
            raise ConfigError("An artifact's bytes could upset the terminal. Name a file, or use a pipe.")
    elif file.is_dir():
        raise ConfigError(f"{file} is a folder. Name a file in it.")
    elif not file.parent.is_dir():
        raise ConfigError(f"There is no folder {file.parent}.")
    elif file.exists() and not force:
        raise ConfigError(f"{file} exists. Use --force to replace it.")

    async def fetch(bus: Bus) -> None:
        artifact, done = await bus.artifacts.info(id), 0
        with _progress_bar(artifact.size) as advance:
            if file != _STANDARD:
                return await bus.artifacts.download(artifact, file, on_progress=advance)
            async with aclosing(bus.artifacts.stream(artifact)) as chunks:
                async for chunk in chunks:
                    done += await anyio.to_thread.run_sync(sys.stdout.buffer.write, chunk, abandon_on_cancel=True)
                    advance(done)

    with_bus(url, creds, fetch)


@app.command()
def ls(
    app: Annotated[str | None, typer.Option(help="Only this app's.")] = None,
    principal: Annotated[str | None, typer.Option(help="Only this end user's.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many to show.")] = 50,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """List artifacts, newest first."""
    found = with_bus(url, creds, lambda bus: bus.artifacts.list(app=app, principal=principal, limit=limit + 1))
    if json:
        print(as_json(msgspec.to_builtins(found[:limit])))
    elif found:
        print_table(["ID", "CREATED", "SIZE", "TYPE", "APP", "PRINCIPAL"], map(_row, found[:limit]))
    else:
        note("No artifacts.")
    if len(found) > limit:
        note("There are more. Raise --limit to see them.")


def _row(entry: ArtifactEntry) -> list[object]:
    kind, principal = cell(entry.media_type, longest=40), cell(entry.principal, longest=40)
    return [entry.id, local_time(entry.created_at), filesize.decimal(entry.size), kind, entry.app, principal]


@app.command()
def rm(
    ids: Annotated[list[str], typer.Argument(metavar="ID...")],
    force: Annotated[bool, typer.Option("--force", help="Even if a kept call names it. For operators.")] = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Remove artifacts. One that cannot be removed does not stop the rest."""

    async def remove(bus: Bus) -> None:
        refusals = []
        for id in dict.fromkeys(ids):
            try:
                await bus.artifacts.delete(id, force=force)
            except RequestRejected as error:
                refusals.append(f"{id}: {error}")
        if refusals:
            raise RequestRejected(" ".join(refusals))

    with_bus(url, creds, remove)
