"""Tables for people. Cells are never read as markup, and an id is never cut or wrapped."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from toolbus.cli.terminal import one_line

_STATE_STYLES = {
    "succeeded": "green",
    "failed": "red",
    "denied": "red",
    "unknown": "bold magenta",
    "awaiting-approval": "yellow",
    "running": "cyan",
    "waiting": "blue",
    "paused": "bold magenta",
}


def cell(value: object, style: str = "", longest: int | None = None) -> Text:
    text = Text(one_line("" if value is None else value), style)
    if longest:
        text.truncate(longest, overflow="ellipsis")
    return text


def state_cell(state: str) -> Text:
    return cell(state, _STATE_STYLES.get(state, ""))


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[cell(heading, "bold") for heading in headings]]
    lines += [[value if isinstance(value, Text) else cell(value) for value in row] for row in rows]
    widths = [max(cell_len(text.plain) for text in column) for column in zip(*lines, strict=True)]
    console = Console(soft_wrap=True)
    for line in lines:
        joined = Text()
        for text, width in zip(line, widths, strict=True):
            joined.append_text(text).append(" " * (width + 2 - cell_len(text.plain)))
        joined.rstrip()
        console.print(joined)
