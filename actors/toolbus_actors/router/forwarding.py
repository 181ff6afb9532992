"""Sending a checked call on: to policy, or as a refusal to the executor."""

from contextlib import suppress

from anyio.abc import TaskGroup

from toolbus_actors.router.checks import Known
from toolbus_actors.router.models import KnownCapability
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.calls import Retry
from toolbus_contracts.core import Routed
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.wire import BadMessage

_MAX_OPEN_LOOKUPS = 1024


class Forwarding:
    """A call that continues a conversation first has its earlier turn looked up. It holds up no other call."""

    def __init__(self, link: Link, tasks: TaskGroup) -> None:
        self._link, self._tasks = link, tasks
        # By reply address, so that a resend starts no second lookup.
        self._open: set[str] = set()

    def forward(self, routed: Routed, tool: Known | None) -> None:
        if routed.route is None or routed.route.after is None:
            self._send(routed)
        elif not isinstance(tool, KnownCapability):
            # The catalog changed while the call was being checked.
            self._link.send(routed.reply, Retry())
        elif routed.reply not in self._open and len(self._open) < _MAX_OPEN_LOOKUPS:
            self._open.add(routed.reply)
            self._tasks.start_soon(self._continue, routed, tool)

    async def _continue(self, routed: Routed, capability: KnownCapability) -> None:
        # If no executor leads, the caller will send again.
        with suppress(BusUnavailable, BadMessage):
            self._send(await capability.with_earlier_turns(routed, self._link))
        self._open.remove(routed.reply)

    def _send(self, routed: Routed) -> None:
        if subjects.CORE.owns(routed.reply):
            # No call: the executor wants to know whether an approver's input would do.
            self._link.send(routed.reply, routed)
        else:
            self._link.pass_on(subjects.ACCEPT if routed.refusal else subjects.AUTHORIZE, routed)
