"""`toolbus policy check`: whether a policy loads, and why it decides a call as it does."""

from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
import typer

from toolbus.cli.exits import Exit
from toolbus.cli.invoke import run_async
from toolbus.cli.json_argument import FORMS, json_object, json_text
from toolbus.cli.limit_check import explain_limits, print_limits, read_used
from toolbus.cli.options import Creds, Json, Url
from toolbus.cli.results import with_bus
from toolbus.cli.tables import cell, print_table
from toolbus.cli.terminal import as_json, block, one_line
from toolbus_actors.authorizer.function_policy import FunctionPolicy
from toolbus_actors.authorizer.policy import Explanation, FilePolicy, Policy, load_policy
from toolbus_actors.authorizer.rules import ToolKnowledge
from toolbus_actors.client.bus import Bus
from toolbus_actors.runtime.settings import load_settings
from toolbus_contracts.calls import Provenance
from toolbus_contracts.errors import BusUnavailable, ConfigError
from toolbus_contracts.inputs import InputProblem, canonical
from toolbus_contracts.lifecycle.records import Accepted
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.policy import Question
from toolbus_contracts.schema.checking import Schema
from toolbus_contracts.tools import Effect, ToolSpec

app = typer.Typer()

_PATIENCE = 5
_EXITS = {"allow": Exit.OK, "ask": Exit.UNFINISHED, "deny": Exit.FAILED, "error": Exit.FAILED}


def _about(text: str, *flags: str, metavar: str | None = "TEXT") -> Any:
    return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel="The call")


@app.callback()
def policy() -> None:
    """Work with policies."""


@app.command()
def check(
    source: Annotated[str, typer.Argument(metavar="POLICY", help="A TOML file of rules, or FILE.py:function.")],
    tool: Annotated[str | None, typer.Argument(metavar="TOOL", help="Explain a call to this tool.")] = None,
    input: Annotated[str, typer.Argument(metavar="INPUT", help=f"{FORMS}.")] = "{}",
    effect: Annotated[
        Effect | None, _about("read, write or destructive. Without it, the bus gives the tool's effect and defaults.")
    ] = None,
    app: Annotated[str, _about("The app that calls.")] = "default",
    principal: Annotated[str, _about("The end user.")] = "cli",
    session: Annotated[str, _about("The session.")] = "cli",
    claims: Annotated[str, _about("Facts about the principal.", metavar="JSON")] = "{}",
    provider: Annotated[str | None, _about("The provider of the model that asked.")] = None,
    model: Annotated[str | None, _about("The model that asked.")] = None,
    needs_approval: Annotated[bool, _about("The caller wants approval.", "--needs-approval", metavar=None)] = False,
    call: Annotated[str | None, _about("Explain this stored call instead.", metavar="CALL_ID")] = None,
    names: Annotated[
        bool, typer.Option("--names", help="Also exit with 1 if a name in the policy fits none of the tools.")
    ] = False,
    json: Json = False,
    url: Url = None,
    creds: Creds = None,
) -> None:
    """Check that a policy loads. Given a call, show each rule and limit that is tried, and the decision.

    Without a call, and if a bus is up, find the conditions that cannot work on its tools' types. No tool runs, and
    nothing is counted.

    The exit code is 0 for allow, 4 for ask, 1 for deny or an error in a rule, and 2 for a policy that does not load.
    """
    if (tool is not None) + (call is not None) + names > 1:
        raise ConfigError("Give only one of a tool, --call and --names.")
    loaded = load_policy(source, load_settings())
    if tool is None and call is None:
        raise typer.Exit(_check_file(source, loaded, url, creds, names=names, json=json))
    asks_the_bus = effect is None
    tools = None
    if call is not None:
        question = with_bus(url, creds, partial(_stored_question, call_id=call))
        tools = with_bus(url, creds, _specs)
    elif tool is not None:
        text = json_text(input)
        arguments = json_object(text, "The input")
        encoded = _encoded(arguments)
        if effect is None:
            tools = _specs_with(tool, url, creds)
            effect, encoded = tools[tool].effect, _encoded(_as_the_tool_gets(tools[tool], arguments))
        else:
            # With no schema to go by, a number is a double if it is written as one.
            encoded = msgspec.Raw(text)
        question = Question(
            app=app,
            principal=principal,
            session=session,
            tool=tool,
            effect=effect,
            input=encoded,
            claims=json_object(claims, "--claims"),
            provenance=Provenance(provider=provider, model=model) if provider or model else None,
            needs_approval=needs_approval,
        )
    explanation = _explained(loaded, question, tools)
    if isinstance(loaded, FilePolicy):
        # A stored call may be in its counts already.
        reads = asks_the_bus and call is None and explanation.verdict.shares
        used = with_bus(url, creds, partial(read_used, app=app, verdict=explanation.verdict)) if reads else {}
        explanation = explain_limits(loaded.rules.limits, question, explanation, used)
    _print(explanation, json=json)
    raise typer.Exit(_EXITS[explanation.verdict.decision])


def _explained(loaded: Policy, question: Question, tools: dict[str, ToolSpec] | None) -> Explanation:
    if isinstance(loaded, FunctionPolicy):
        return Explanation([], run_async(partial(loaded.decide, question)))
    if not isinstance(loaded, FilePolicy):
        return loaded.explain(question)
    catalog = ToolKnowledge()
    if tools is not None and question.tool in tools:
        unknown = frozenset(name for _, name in loaded.unmatched(tools))
        catalog = ToolKnowledge(Schema(tools[question.tool].input_schema), unknown)
    if loaded.rules.function:
        return Explanation([], run_async(partial(loaded.decide, question, catalog)))
    return loaded.explain(question, catalog)


def _check_file(source: str, loaded: Policy, url: str | None, creds: Path | None, *, names: bool, json: bool) -> Exit:
    """With `names` the bus must answer. Otherwise its tools are used if it does."""
    # Slow to import.
    from toolbus.policy_review.flaws import flaws

    if not isinstance(loaded, FilePolicy):
        if names:
            raise ConfigError("--names is for a file of rules.")
        print(as_json({"valid": True}) if json else f"{one_line(source)} is a valid policy.")
        return Exit.OK
    tools: dict[str, ToolSpec] | None = {}
    if names:
        tools = with_bus(url, creds, _specs)
    elif loaded.rules.reads_input:
        tools = _specs_if_up(url, creds)
    unmatched = loaded.unmatched(tools or {}) if names else []
    found = list(flaws(loaded.rules, tools or {}))
    if json:
        answer = {"valid": not found, "types_checked": tools is not None, "flaws": [each._asdict() for each in found]}
        listed = [{"rule": rule, "name": name} for rule, name in unmatched]
        print(as_json(answer | {"unmatched": listed} if names else answer))
        return Exit.FAILED if found or unmatched else Exit.OK
    for rule, name in unmatched:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, tools or {}, 1))
        print(one_line(f"{rule}: {name!r} fits no registered tool.{hint}"))
    for flaw in found:
        print(one_line(f"{flaw.rule} cannot work on {flaw.tool}: {flaw.why}"))
    if found or unmatched:
        return Exit.FAILED
    print("Each name in the policy fits a registered tool." if names else f"{one_line(source)} is a valid policy.")
    if tools is None:
        print("No bus answered, so its conditions were not checked against the tools' types.")
    if not names:
        print_limits(loaded.rules.limits)
    return Exit.OK


async def _specs(bus: Bus) -> dict[str, ToolSpec]:
    capabilities = {name: capability.spec for name, capability in CAPABILITIES.items()}
    return capabilities | {each.spec.name: each.spec for each in await bus.tools()}


def _specs_if_up(url: str | None, creds: Path | None) -> dict[str, ToolSpec] | None:
    async def soon(bus: Bus) -> dict[str, ToolSpec] | None:
        with anyio.move_on_after(_PATIENCE):
            return await _specs(bus)
        return None

    try:
        return with_bus(url, creds, soon)
    except (ConfigError, BusUnavailable):
        return None


def _specs_with(tool: str, url: str | None, creds: Path | None) -> dict[str, ToolSpec]:
    offline = "To check without the bus, give --effect."
    try:
        tools = with_bus(url, creds, _specs)
    except (ConfigError, BusUnavailable) as error:
        raise type(error)(f"{error} {offline}") from None
    if tool not in tools:
        raise ConfigError(f"No worker has registered a tool named {tool!r}. {offline}")
    return tools


def _encoded(arguments: dict[str, Any]) -> msgspec.Raw:
    try:
        return msgspec.Raw(canonical(arguments))
    except InputProblem as error:
        raise ConfigError(f"The input: {error}") from None


def _as_the_tool_gets(spec: ToolSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    schema = Schema(spec.input_schema)
    if problem := schema.problem(arguments):
        raise ConfigError(f"The bus would refuse this input before it asks the policy. {problem}")
    return schema.with_defaults(arguments)


async def _stored_question(bus: Bus, call_id: str) -> Question:
    first = (await bus.history(call_id)).records[0]
    if not isinstance(first, Accepted):
        raise ConfigError("That call was refused, so its input was not kept. Give its tool and input instead.")
    return Question(**{name: getattr(first, name) for name in Question.__struct_fields__ if hasattr(first, name)})


def _print(explanation: Explanation, *, json: bool) -> None:
    steps, verdict = explanation
    approver = verdict.approver if verdict.decision == "ask" else None
    if json:
        answer = {"decision": verdict.decision, "approver": approver, "rule": verdict.rule, "detail": verdict.detail}
        print(as_json(answer | {"steps": [step._asdict() for step in steps]}))
        return
    if steps:
        rows = [[step.rule, cell("yes", "green") if step.matched else "no", step.why] for step in steps]
        print_table(["RULE", "MATCHES", "WHY"], rows)
    print(one_line(f"{verdict.decision}{f' the {approver}' if approver else ''}: {verdict.rule}"))
    if verdict.detail and not steps:
        print(block(verdict.detail))
