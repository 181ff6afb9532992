"""Asking the bus from a command, and telling how a call stands."""

import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from toolbus.cli.arguments import past_a_bound
from toolbus.cli.exits import Exit
from toolbus.cli.invoke import run_async
from toolbus.cli.options import CONNECT_WITHIN
from toolbus.cli.tables import local_time
from toolbus.cli.terminal import as_json, note, one_line
from toolbus_actors.client.bus import Bus, connect
from toolbus_actors.client.result import Result
from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.errors import BusUnavailable, ConfigError, RequestRejected

T = TypeVar("T")

_CAUSE_ON_RECORD = ("tool-failed", "flow-error", "invalid-output", "policy-error")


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
    except RequestRejected as error:
        if (mistake := past_a_bound(str(error))) is None:
            raise
        raise ConfigError(mistake) from error
    except UnicodeEncodeError as error:
        raise ConfigError("An argument is not UTF-8 text. Check the terminal's encoding.") from error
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
        fields += ("parked_by",) if result.parked_by else ()
        fields += ("parking",) if result.parking > 1 else ()
        fields += ("waiting_for",) if result.waiting_for else ()
        print(as_json({name: msgspec.to_builtins(getattr(result, name)) for name in fields}))
        return
    if result.edited_input is not None:
        note(f"An approver changed the input to {as_json(result.edited_input)}")
    if result.ok:
        print(as_json(result.output, indent=2), flush=True)
    note(f"{result.call_id} {result.state}{' (replayed)' if result.replayed else ''}{_explanation(result)}")
    for each in result.waiting_for:
        note(_waiting_for(each))


def _waiting_for(reason: WaitingFor) -> str:
    name, call_id = one_line(reason.name), reason.call_id
    match reason.kind:
        case "signal":
            asks = f" {one_line(reason.prompt)}" if reason.prompt else ""
            return f"It waits for a signal.{asks} To send it: toolbus signal {call_id} {shlex.quote(name)} VALUE"
        case "timer":
            return f"It sleeps until {local_time(reason.until or 0)}."
        case "approval":
            return f"Its call to {name} waits for approval. To let it run: toolbus approve {call_id}"
        case "call":
            return f"It waits for its call to {name}."
    return f"Its call to {name} is {reason.kind}. See: toolbus calls {call_id}"


def _explanation(result: Result) -> str:
    if result.state == "awaiting-approval":
        over = f": over the limit {', '.join(result.parked_by)}" if result.parked_by else ""
        again = f" --parking {result.parking}" if result.parking > 1 else ""
        return f"{over}. To let it run: toolbus approve {result.call_id}{again}"
    if result.error is None:
        return ""
    said = f": {result.error.code}: {result.error.message}"
    if result.state == "paused":
        return f"{said} See toolbus calls {result.call_id}, then deploy a fix, or resume or cancel it."
    if result.state == "unknown":
        return f"{said} Find out, then: toolbus resolve {result.call_id} succeeded|failed"
    if result.error.code in _CAUSE_ON_RECORD or result.error.code.startswith("model-"):
        return f"{said} The cause: toolbus calls {result.call_id}"
    return f"{said} The tool may have run." if result.error.ran == "maybe" else said
