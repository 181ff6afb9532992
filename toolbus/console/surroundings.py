"""What an approver should know beyond a call's own records."""

from contextlib import suppress
from typing import NamedTuple

from toolbus.console.story import Story
from toolbus_actors.client.bus import Bus
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.limits import LimitInfo
from toolbus_contracts.queries import ToolInfo


class Surroundings(NamedTuple):
    """The names of some calls' flows by id, and by name their limits and their tools that no live worker serves."""

    flows: dict[str, str]
    limits: dict[str, LimitInfo]
    unserved: dict[str, ToolInfo]


async def read_surroundings(bus: Bus, stories: list[Story]) -> Surroundings:
    """Asks only for what these calls need."""
    flows = {}
    for parent in {each.call.parent for each in stories if each.call.parent}:
        with suppress(CallNotFound):
            flows[parent] = (await bus.wait(parent, 0)).tool
    limits = await bus.limits(top=1) if any(each.limits for each in stories) else []
    unfinished = {each.call.tool for each in stories if not each.call.finished_at}
    tools = await bus.tools(unfinished) if unfinished else []
    unserved = {each.spec.name: each for each in tools if not each.copies}
    return Surroundings(flows, {each.name: each for each in limits}, unserved)
