"""`toolbus backup` and `toolbus restore`."""

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from toolbus.backups import restore as restoring
from toolbus.backups.archive import open_backup, write_backup
from toolbus.cli.core_access import core_credentials, core_link
from toolbus.cli.invoke import clean_up_on_sigterm, run_async
from toolbus.cli.options import Creds, Url
from toolbus.cli.tables import local_time
from toolbus.cli.terminal import one_line
from toolbus.deploy.local import LocalServer
from toolbus_actors.runtime.credentials import data_dir
from toolbus_actors.runtime.settings import load_settings
from toolbus_contracts.errors import State

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, such as toolbus-backup.zip.")],
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Copy the journal and the artifacts into one file, while the bus goes on working.

    It needs the core's credentials. The file holds every call's input, output and raw errors, and is not encrypted.
    """
    clean_up_on_sigterm()
    credentials = core_credentials(url, creds)

    async def work() -> None:
        async with core_link(credentials, "backup") as link:
            manifest = await write_backup(link, file)
        size = decimal(file.stat().st_size)
        print(one_line(f"Wrote {file} ({size}), with all that was stored before {local_time(manifest.made_at)}."))

    run_async(work)


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `toolbus backup` wrote.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Erase the calls and artifacts that the bus holds now.")
    ] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Let unfinished calls go on. Safe only if no executor has run since the backup began."
        ),
    ] = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Put a backup on a bus whose core actors are stopped. Keys in the backup replay afterwards; later ones do not.

    A call that was unfinished in the backup may have run since, so if it is not repeatable it comes back as `unknown`.
    It needs the core's credentials. With none given, it restores into the folder of a stopped `toolbus dev`.
    """
    clean_up_on_sigterm()
    settings = load_settings()
    with ExitStack() as stack:
        saved = stack.enter_context(open_backup(file))
        if url or creds or os.environ.get("TOOLBUS_URL") or os.environ.get("TOOLBUS_CREDS"):
            credentials = core_credentials(url, creds)
            where = credentials.urls[0].rpartition("@")[2]
        else:
            credentials = stack.enter_context(LocalServer(data_dir())).credentials("core")
            where = f"the development bus in {data_dir()}"

        async def work() -> Counter[State]:
            async with core_link(credentials, "restore") as link:
                return await restoring.restore(link, saved, settings, replace=replace, resume=resume)

        ended = run_async(work)
    print(one_line(f"Restored {file} to {where}."))
    print(f"Calls made after {local_time(saved.manifest.made_at)} are forgotten: if one is sent again, it runs again.")
    if ended["unknown"]:
        print(f"Unfinished calls that are now unknown: {ended['unknown']:,}. See: toolbus calls --state unknown")
    if ended["failed"]:
        print(f"Unfinished idempotent calls that have failed, though they may have run: {ended['failed']:,}.")
    if not resume:
        print("Any flow that was under way and can write is paused. See: toolbus calls --state paused")
