"""`toolbus doctor`: check a deployment."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from toolbus.cli.core_access import core_credentials, core_link
from toolbus.cli.exits import Exit
from toolbus.cli.invoke import run_async
from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.terminal import as_json, one_line
from toolbus.doctor.access import deployment_of
from toolbus.doctor.examination import examine
from toolbus.doctor.findings import Finding
from toolbus_actors.runtime.credentials import data_dir
from toolbus_actors.runtime.settings import load_settings

app = typer.Typer()

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


@app.command()
def doctor(
    users: Annotated[
        list[Path] | None,
        typer.Option(
            "--user",
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="Credentials whose rights to test; repeat it. Default: the rest of the deployment's folder.",
        ),
    ] = None,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Check version, flushing, replicas, disk, permissions and clocks, and find missing actors and workers.

    It also warns of unknown calls, paused flows and events that were set aside.
    It needs the core's credentials, and changes nothing. The exit code is 0 only if the bus can serve calls safely.
    """
    credentials = core_credentials(url, creds)
    own = Path(creds or os.environ.get("TOOLBUS_CREDS") or data_dir() / "creds" / "dev-core.json")
    files = list(dict.fromkeys([own, *(users or _neighbours(own))]))

    async def work() -> list[Finding]:
        async with core_link(credentials, "doctor") as link:
            return await examine(link, files, load_settings())

    findings = run_async(work)
    healthy = all(each.level != "problem" for each in findings)
    if json:
        print(as_json({"healthy": healthy, "findings": [each._asdict() for each in findings]}))
    else:
        _print(findings, healthy)
    raise typer.Exit(Exit.OK if healthy else Exit.FAILED)


def _neighbours(own: Path) -> list[Path]:
    if (deployment := deployment_of(own)) is None:
        return []
    paths = [deployment.credentials_path(name) for name in deployment.users]
    return [path for path in paths if os.access(path, os.R_OK) and not path.samefile(own)]


def _print(findings: list[Finding], healthy: bool) -> None:
    console = Console(soft_wrap=True)
    for level, check, found, advice in findings:
        console.print(Text.assemble((f"{level:<9}", _STYLES[level]), f"{check:<13}", one_line(found)))
        if advice:
            console.print(Text(f"{'':<22}{one_line(advice)}", "bold"))
    print(f"\nThe bus {'can' if healthy else 'cannot'} serve calls safely.")
