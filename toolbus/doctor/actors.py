"""Checks of the core actors, the workers and the clocks."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping

from toolbus.doctor.findings import Finding, listed, ok, problem, warning
from toolbus.presence import Presence
from toolbus_contracts.policy import NO_POLICY
from toolbus_contracts.queries import Status, ToolInfo

_NOTABLE_SKEW = 1.0
_HARMFUL_SKEW = 5.0


def check_actors(found: Mapping[str, Presence]) -> Iterator[Finding]:
    for actor, presence in found.items():
        if not presence.copies and presence.subscribed:
            yield problem("actors", f"The {actor} actor is connected but does not answer.", "Restart it.")
        elif not presence.copies:
            yield problem("actors", f"No {actor} actor is running.", f"Start one: toolbus serve {actor}")
        elif actor == "executor" and not any(copy.alive.leading for copy in presence.copies):
            advice = "One may be rebuilding its index, or JetStream may be away. See the executors' logs."
            yield problem("actors", "No executor leads.", advice)
    if up := [f"{actor} x{len(presence.copies)}" for actor, presence in found.items() if presence.copies]:
        yield ok("actors", ", ".join(up))


def check_policies(authorizers: Presence, *, required: bool) -> Iterator[Finding]:
    """`required` says whether the bus has been served with a policy."""
    labels = Counter(copy.alive.policy for copy in authorizers.copies)
    found = "; ".join(f"{count} with {label}" for label, count in labels.items())
    if required and NO_POLICY in labels:
        advice = "Start each with the same --policy, which may be `--policy default`."
        yield problem(
            "policy", f"This bus needs a policy, and an authorizer with none allows nothing: {found}.", advice
        )
    elif len(labels) > 1 and labels.keys() != {NO_POLICY, "default"}:
        advice = "Give each the same --policy. One whose file is broken logs that, and keeps its last good version."
        yield problem("policy", f"The authorizers differ, so a call's verdict depends on chance: {found}.", advice)
    elif labels:
        yield ok("policy", f"Authorizers: {found}.")


def check_clocks(skews: Mapping[str, float]) -> Finding:
    """`skews` holds how far each clock is ahead of this machine's."""
    clocks = {"this machine": 0.0, **skews}
    slowest, fastest = min(clocks, key=clocks.__getitem__), max(clocks, key=clocks.__getitem__)
    spread = clocks[fastest] - clocks[slowest]
    if spread < _NOTABLE_SKEW:
        return ok("clocks", f"Those of the servers, the core actors and this machine agree within {_NOTABLE_SKEW:g} s.")
    found = f"The clock of {fastest} is {spread:,.1f} s ahead of that of {slowest}, so deadlines come early or late."
    return (warning if spread < _HARMFUL_SKEW else problem)("clocks", found, "Run NTP on every machine.")


def check_tools(tools: list[ToolInfo]) -> Iterator[Finding]:
    idle: dict[str, list[ToolInfo]] = {}
    for tool in tools:
        if not tool.copies:
            idle.setdefault(tool.worker, []).append(tool)
    for worker, unserved in idle.items():
        names, queued = [each.spec.name for each in unserved], sum(each.queued for each in unserved)
        yield problem(
            "tools",
            f"No worker serves {listed(names)}." + (f" Calls in the queue: {queued:,}." if queued else ""),
            f"Start the worker {worker}. For a tool that is gone: toolbus retire TOOL" if worker else "Start a worker.",
        )
    if served := [tool.spec.name for tool in tools if tool.copies]:
        yield ok("tools", f"Workers serve {listed(served)}.")
    elif not idle:
        yield warning("tools", "There are no tools to call.", "Start a worker: toolbus worker FILE.py")


def check_status(status: Status) -> Iterator[Finding]:
    if not status.accepting:
        yield problem(
            "disk",
            "New calls are refused: the journal or the executor's disk is nearly full.",
            "Raise TOOLBUS_STORE_BYTES, lower TOOLBUS_RETENTION, or make room in the executor's TOOLBUS_DIR.",
        )
    if status.unknown_calls:
        found = f"Calls with an unknown outcome: {status.unknown_calls:,}."
        yield warning("calls", found, "List them with `toolbus calls --state unknown`, and `toolbus resolve` each.")
    if paused := sum(queue.paused for queue in status.queues):
        advice = "List them with `toolbus calls --state paused`. Deploy a fix, or `toolbus resume` or `cancel` each."
        yield warning("flows", f"Paused flows, whose work may be half done: {paused:,}.", advice)
    for handler in status.handlers:
        name = shlex.quote(f"{handler.worker}:{handler.handler}")
        if not handler.copies:
            advice = f"Start the worker {handler.worker}. If the handler is gone: toolbus retire --handler {name}"
            yield warning("handlers", f"No worker runs the handler {name}, so its events wait.", advice)
        if handler.set_aside:
            found = f"Events that {handler.worker}'s handler {handler.handler} failed on: {handler.set_aside:,}."
            advice = (
                f"For the latest error, see: toolbus calls {handler.set_aside_calls[0]}. "
                f"To try them again: toolbus redeliver {name}"
            )
            yield warning("handlers", found, advice)
