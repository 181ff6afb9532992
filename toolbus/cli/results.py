"""Asking the bus from a command, and telling how a call stands."""

import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from toolbus.cli.exits import Exit
from toolbus.cli.invoke import run_async
from toolbus.cli.options import CONNECT_WITHIN
from toolbus.cli.terminal import as_json, note
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.client.result import Result
from toolbus_contracts.errors import BusUnavailable, ConfigError

T = TypeVar("T")


def with_bus(url: str | None, creds: Path | None, work: Callable[[Bus], Awaitable[T]]) -> T:
    async def main() -> T:
        async with connect(url, creds, connect_within=CONNECT_WITHIN) as bus:
            return await work(bus)

    try:
        return run_async(main)
    except BusUnavailable as error:
        if error.key is None:
            raise
        raise BusUnavailable(f"{error} Use --key {shlex.quote(error.key)}") from None
    except ValueError as error:
        # How the client refuses an argument.
        raise ConfigError(str(error)) from error


def exit_for(result: Result) -> Exit:
    if not result.finished:
        return Exit.UNFINISHED
    return Exit.OK if result.ok else Exit.UNKNOWN if result.state == "unknown" else Exit.FAILED


def print_result(result: Result, *, json: bool) -> None:
    """Standard output gets the tool's output alone, or with `json` the whole result."""
    if json:
        fields: tuple[str, ...]
        fields = ("call_id", "tool", "key", "state", "output", "error", "replayed", "attempts", "approver")
        fields += ("tried",) if result.tried else ()
        fields += ("edited_input",) if result.edited_input is not None else ()
        print(as_json({name: msgspec.to_builtins(getattr(result, name)) for name in fields}))
        return
    if result.edited_input is not None:
        note(f"An approver changed the input to {as_json(result.edited_input)}")
    if result.ok:
        print(as_json(result.output, indent=2), flush=True)
    note(f"{result.call_id} {result.state}{' (replayed)' if result.replayed else ''}{_explanation(result)}")


def _explanation(result: Result) -> str:
    if result.state == "awaiting-approval":
        return f". To let it run: toolbus approve {result.call_id}"
    if result.error is None:
        return ""
    said = f": {result.error.code}: {result.error.message}"
    if result.state == "unknown":
        return f"{said} Find out, then: toolbus resolve {result.call_id} succeeded|failed"
    if result.error.code in ("tool-failed", "invalid-output", "policy-error") or result.error.code.startswith("model-"):
        return f"{said} The cause: toolbus calls {result.call_id}"
    return f"{said} The tool may have run." if result.error.ran == "maybe" else said
