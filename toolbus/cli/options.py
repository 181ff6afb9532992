"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_PANEL = "Which bus"
# Someone is waiting for a command, so it tries for only this many seconds to reach NATS.
CONNECT_WITHIN = 1

Url = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", help="Default: TOOLBUS_URL, else the one in the credentials.", rich_help_panel=_PANEL
    ),
]
Creds = Annotated[
    Path | None,
    typer.Option(
        "--creds",
        metavar="FILE",
        help="Default: TOOLBUS_CREDS, else those that `toolbus dev` left in TOOLBUS_DIR.",
        rich_help_panel=_PANEL,
    ),
]
MonitorAt = Annotated[
    str | None,
    typer.Option(
        "--monitor", metavar="[HOST:]PORT", help="Serve /healthz, /readyz and /metrics there. Default: TOOLBUS_MONITOR."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Policy = Annotated[
    str | None,
    typer.Option(
        "--policy",
        metavar="FILE",
        envvar="TOOLBUS_POLICY",
        help="A TOML file of rules, FILE.py:function, or `default`, under which only destructive tools ask. "
        "A bus that `serve` has run with a policy needs this option from then on.",
    ),
]
