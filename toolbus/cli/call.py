"""`toolbus call`: make one call, as an app would."""

from contextlib import suppress
from typing import Annotated, Any

import anyio
import typer

from toolbus.cli.json_argument import FORMS, json_object, json_text
from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import exit_for, print_result, with_bus
from toolbus.cli.terminal import as_json, note
from toolbus_actors.client.bus import Bus
from toolbus_actors.client.caller import ProgressUpdate
from toolbus_actors.client.result import Result
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.errors import ConfigError, ToolbusError
from toolbus_contracts.subjects import NAME, NAME_RULE

app = typer.Typer()

_SLOW_SECONDS = 1.5


def _choosing(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="For a model capability")


@app.command()
def call(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name.")],
    input: Annotated[str, typer.Argument(metavar="INPUT", help=f"{FORMS}.")] = "{}",
    key: Annotated[
        str | None, typer.Option(help="The same key and input give one run. Without a key, each call is a new one.")
    ] = None,
    session: Annotated[str, typer.Option(help="Part of the call's identity.")] = "cli",
    principal: Annotated[str, typer.Option(help="The end user. Part of the call's identity.")] = "cli",
    claims: Annotated[str, typer.Option(metavar="JSON", help="Facts about the principal, for policy.")] = "{}",
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Shorten the tool's own timeout.")] = None,
    start_within: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The longest wait in queue and lane.")
    ] = None,
    max_output_bytes: Annotated[int | None, typer.Option(min=1, metavar="N", help="The output budget.")] = None,
    needs_approval: Annotated[
        bool, typer.Option("--needs-approval", help="Ask for approval even if policy would allow the call.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait through approvals, signals and timers.")] = False,
    submit: Annotated[bool, typer.Option("--submit", help="Return as soon as the call is accepted.")] = False,
    model: Annotated[str | None, _choosing("Pin this model, as NAME or PROVIDER/NAME.")] = None,
    provider: Annotated[str | None, _choosing("Only this provider's models.")] = None,
    tier: Annotated[str | None, _choosing("Only models of this tier.")] = None,
    tag: Annotated[list[str] | None, _choosing("Only models with this tag. It can be repeated.")] = None,
    provider_options: Annotated[str, _choosing("A JSON object with the options for each provider key.")] = "{}",
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Call a tool. Its output goes to standard output, and the call's id and state to standard error.

    It returns at an outcome, or when the call may have to wait long. Ctrl-C drops a call that has not changed anything.
    """
    if not NAME.fullmatch(tool):
        raise ConfigError(f"{tool[:80]!r} cannot name a tool: a name has {NAME_RULE}. See toolbus tools.")
    if wait and submit:
        raise ConfigError("Give --wait or --submit, not both.")
    text, known = json_text(input), json_object(claims, "--claims")
    options = json_object(provider_options, "--provider-options")

    async def work(bus: Bus) -> Result:
        scope = bus.session(session, principal=principal, tools=[tool], claims=known)
        on_progress = None if json else _show_progress
        async with task_group() as tasks:
            tasks.start_soon(_explain_delay, bus, tool)
            result = await (scope.submit if submit else scope.call)(
                tool,
                text,
                key=key,
                timeout=timeout,
                start_within=start_within,
                max_output_bytes=max_output_bytes,
                needs_approval=needs_approval,
                on_progress=on_progress,
                model=model,
                provider=provider,
                tier=tier,
                tags=tag,
                provider_options=options,
            )
            tasks.cancel_scope.cancel()
        if wait and result.state in ("awaiting-approval", "waiting"):
            if result.state == "waiting":
                print_result(result, json=False)
            else:
                note(f"{result.call_id} waits for approval. To let it run: toolbus approve {result.call_id}")
            result = await bus.wait(result.call_id, on_progress=on_progress)
        return result

    result = with_bus(url, creds, work)
    print_result(result, json=json)
    raise typer.Exit(exit_for(result))


def _show_progress(update: ProgressUpdate) -> None:
    note(f"progress: {as_json(update.data)}")


async def _explain_delay(bus: Bus, tool: str) -> None:
    await anyio.sleep(_SLOW_SECONDS)
    with suppress(ToolbusError):
        for info in await bus.tools([tool]):
            if not info.copies:
                note(f"No copy of the worker {info.worker} is up, so the call waits in the queue. Ctrl-C cancels it.")
