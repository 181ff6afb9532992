"""Turning a function into a flow."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from toolbus_actors.worker.tools.definition import Tool, tool_from_function
from toolbus_actors.worker.tools.options import ToolOptions
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.subjects import NAME, NAME_RULE

_NOT_FOR_FLOWS = ("idempotent", "retry", "reconcile")


def flow_from_function(fn: Callable[..., Any], tools: Iterable[str], options: ToolOptions) -> Tool:
    # A flow may wait for days, and would hold up its whole session.
    tool = tool_from_function(fn, ToolOptions(lane=None) | options, flow=True)
    about, names = f"Flow {tool.spec.name!r}", list(dict.fromkeys(tools))
    if not tool.is_async:
        raise ConfigError(f"{about} is a plain function. Write `async def`, so that it can wait without a thread.")
    if isinstance(tools, str):
        raise ConfigError(f"{about}: tools= must be a list of names, not one text.")
    if bad := [name for name in names if not isinstance(name, str) or not NAME.fullmatch(name)]:
        raise ConfigError(f"{about}: tools= lists each tool by name, and {bad[0]!r} is none. A name has {NAME_RULE}.")
    if given := [name for name in _NOT_FOR_FLOWS if options.get(name)]:
        raise ConfigError(f"{about}: a flow is replayed, not run again, so it has no {given[0]}=. Its tools may.")
    return dataclasses.replace(tool, spec=replace(tool.spec, calls=names))
