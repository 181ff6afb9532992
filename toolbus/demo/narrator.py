"""How the tour speaks, and how it holds itself to what it says."""

from collections.abc import Callable

import anyio
from rich.console import Console
from rich.text import Text

from toolbus import Result, ToolbusError
from toolbus.cli.terminal import as_json, one_line

_PATIENCE = 30
_LABEL_WIDTH = 11


class ClaimFailed(ToolbusError):
    """The bus did not do what the demo says it does."""


class Narrator:
    def __init__(self) -> None:
        self._console = Console(soft_wrap=True)
        self._steps = 0
        self.claims = 0

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    def step(self, title: str) -> None:
        self._steps += 1
        self.say(f"\n{self._steps}. {title}", "bold")

    def show(self, who: str, what: object, style: str = "") -> None:
        self._console.print(Text.assemble((f"   {who:<{_LABEL_WIDTH}}", "dim"), (one_line(what), style)))

    def result(self, result: Result) -> None:
        state = f"{result.state}, replayed" if result.replayed else result.state
        if result.error:
            self.show("bus", f"{state}: {result.error.code}: {result.error.message}", "yellow")
        else:
            self.show("bus", f"{state}: {as_json(result.output)}" if result.ok else state, "cyan")

    def claim(self, holds: bool, text: str) -> None:
        if not holds:
            self.show("NOT TRUE", text, "bold red")
            raise ClaimFailed(f"Step {self._steps} of the demo went wrong. This should have been true: {text}")
        self.claims += 1
        self.show("checked", text, "green")


async def until(condition: Callable[[], object]) -> None:
    """Gives up without a word, and leaves it to the next claim to fail."""
    with anyio.move_on_after(_PATIENCE):
        while not condition():
            await anyio.sleep(0.02)
