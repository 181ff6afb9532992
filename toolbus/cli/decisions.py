"""`toolbus approve`, `deny`, `cancel`, `resolve`, `signal` and `resume`: what a person decides about one call."""

import getpass
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

from toolbus.cli.exits import Exit
from toolbus.cli.json_argument import FORMS, json_text, json_value
from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import exit_for, print_result, with_bus
from toolbus.cli.terminal import note
from toolbus.flow_tree import pauses_of
from toolbus_actors.client.bus import Bus, History
from toolbus_actors.client.result import Result
from toolbus_contracts.errors import AlreadyDecided, ConfigError, WrongState

app = typer.Typer()

CallId = Annotated[str, typer.Argument(metavar="CALL_ID", help="As `toolbus calls` lists it.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides, for the record. Default: your login name.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the outcome, and exit as `toolbus call` does.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="For the record. Only operators see it.")]


@app.command()
def approve(
    call_id: CallId,
    input: Annotated[
        str | None, typer.Option(metavar="JSON", help=f"The whole input for the tool to get instead: {FORMS}.")
    ] = None,
    parking: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="For a call that was parked again: which time, counted from 1."),
    ] = None,
    by: By = None,
    reason: Reason = "",
    wait: Wait = False,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Let a call that waits for approval run, if policy still agrees. `toolbus calls CALL_ID` shows its input.

    If someone else has answered first, nothing is recorded, and the error says who. If the call was then parked
    again, by a limit or with a changed input, read it again and pass the `--parking` that the error names.
    """
    changed = None if input is None else json_text(input)

    async def work(bus: Bus) -> Result:
        result = await bus.approve(call_id, by=name_of(by), input=changed, reason=reason, parking=parking)
        return await bus.wait(call_id, until="parked") if wait else result

    result = with_bus(url, creds, work)
    print_result(result, json=json)
    if wait or result.state in ("denied", "awaiting-approval"):
        raise typer.Exit(exit_for(result))


@app.command()
def deny(
    call_id: CallId,
    message: Annotated[str, typer.Option(metavar="TEXT", help="What the caller and the model are told.")] = "",
    by: By = None,
    reason: Reason = "",
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """End a call that waits for approval. It never runs."""
    result = with_bus(url, creds, lambda bus: bus.deny(call_id, by=name_of(by), message=message, reason=reason))
    print_result(result, json=json)


@app.command()
def cancel(
    call_id: CallId,
    force: Annotated[bool, typer.Option("--force", help="End a flow without letting it undo its work.")] = False,
    by: By = None,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Stop a call, as far as that is safe. The exit code is 0 only if the call is now cancelled.

    A running call that is not repeatable is only told to stop, and ends with its real outcome.
    """
    result = with_bus(url, creds, lambda bus: bus.cancel(call_id, by=name_of(by), force=force))
    print_result(result, json=json)
    if not result.finished:
        note("It has been told to stop, but a write is not interrupted and a flow may undo. Its outcome will follow.")
        raise typer.Exit(Exit.UNFINISHED)
    if result.state != "cancelled":
        note("The call had already ended, so nothing was cancelled.")
        raise typer.Exit(Exit.REJECTED)


@app.command()
def resolve(
    call_id: CallId,
    state: Annotated[Literal["succeeded", "failed"], typer.Argument(metavar="STATE", help="succeeded or failed.")],
    output: Annotated[str | None, typer.Option(metavar="JSON", help=f"What a success returned: {FORMS}.")] = None,
    ran: Annotated[
        Literal["no", "yes", "maybe"] | None,
        typer.Option(help="Whether a failure's tool ran: no, yes or maybe (the default). `no` frees its business id."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Even though its worker is still running it.")] = False,
    overrule: Annotated[
        bool, typer.Option("--overrule", help="With `--ran no`: even though it has been settled since it was unknown.")
    ] = False,
    by: By = None,
    reason: Reason = "",
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Record how an `unknown` call really ended, once you have looked at what its tool acts on.

    `failed --ran no` also frees the business id of a call that has failed, but turned out to have had no effect.
    """
    if state == "failed" and output is not None:
        raise ConfigError("A failure has no --output.")
    if state == "succeeded" and ran not in (None, "yes"):
        raise ConfigError("A call that succeeded has run. Leave --ran out.")
    value = None if output is None else json_value(output, "--output")

    async def work(bus: Bus) -> Result:
        return await bus.resolve(
            call_id,
            state=state,
            by=name_of(by),
            output=value,
            ran=ran or "maybe",
            reason=reason,
            force=force,
            overrule=overrule,
        )

    print_result(with_bus(url, creds, work), json=json)


@app.command()
def signal(
    call_id: CallId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As in the flow's `flow.wait(NAME)`.")],
    value: Annotated[
        str, typer.Argument(metavar="VALUE", help="Any JSON, so a text is '\"text\"'; @FILE; or -.")
    ] = "null",
    key: Annotated[str | None, typer.Option(help="Signals with the same key count once.")] = None,
    wait: Wait = False,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Give a flow a value that it waits for. A signal that comes before its wait is kept."""
    given = json_value(value, "VALUE")
    _move_on(lambda bus: bus.signal(call_id, name, given, key), wait, json, url, creds)


@app.command()
def resume(
    call_id: CallId,
    skip: Annotated[
        bool,
        typer.Option(
            "--skip", help="Accept that it no longer asks for some recorded writes, and run what it asks for."
        ),
    ] = False,
    pause: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="For a flow that has paused again: which time, counted from 1."),
    ] = None,
    by: By = None,
    wait: Wait = False,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Let a paused flow try again. `toolbus calls CALL_ID` shows why it is paused.

    If it has paused more than once, `--skip` and a resume after a restore need the `--pause` that is shown there.
    """

    async def act(bus: Bus) -> Result:
        paused_at = _pause_meant(await bus.history(call_id), pause, skip)
        return await bus.resume(call_id, by=name_of(by), skip=skip, paused_at=paused_at)

    _move_on(act, wait, json, url, creds)


def _pause_meant(history: History, number: int | None, skip: bool) -> float:
    """An operator who names no pause may have read only the first. That matters where a write could be made twice."""
    call, pauses = history.call, pauses_of(history)
    if call.state != "paused" or not pauses:
        raise WrongState(f"Only a paused flow can be resumed; this call is {call.state}.")
    latest = len(pauses)
    number = number or (1 if skip or pauses[-1].error.code == "flow-restored" else latest)
    if number > latest:
        raise WrongState(f"This flow is in pause {latest}, and has had no pause {number}.")
    if number < latest:
        raise AlreadyDecided(
            f"The flow has paused again. Read why with `toolbus calls {call.call_id}`, and then pass --pause {latest}."
        )
    return pauses[-1].at


def _move_on(
    act: Callable[[Bus], Awaitable[Result]], wait: bool, json: bool, url: str | None, creds: Path | None
) -> None:
    async def work(bus: Bus) -> Result:
        result = await act(bus)
        return await bus.wait(result.call_id, until="parked" if wait else "accepted")

    result = with_bus(url, creds, work)
    print_result(result, json=json)
    if wait:
        raise typer.Exit(exit_for(result))


def name_of(given: str | None) -> str:
    try:
        return given or getpass.getuser()
    except (KeyError, OSError):
        # A container's user may have no name.
        return f"uid {os.getuid()}"
