"""The router's place on NATS: it takes every request from apps and operators, and passes it on with their identity."""

from collections import deque
from contextlib import AsyncExitStack
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskStatus
from msgspec.structs import replace

from toolbus_actors.router.checks import CachedTool, Known, output_problem, route, too_costly
from toolbus_actors.router.forwarding import Forwarding
from toolbus_actors.router.models import KnownCapability
from toolbus_actors.runtime.actor import answering_pings, from_core, from_peers, rejected
from toolbus_actors.runtime.checks import Checks, Requester, Unfinished
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_contracts import calls, subjects
from toolbus_contracts.calls import CallRequest, Resolve
from toolbus_contracts.core import CatalogChanged, CatalogEntry, CheckInput, Command, Lookup, Routed
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.flows import ChildCall
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import Request
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import MAX_LIST_BYTES, NULL, BadMessage, Decoder

_decode_call: Decoder[CallRequest] = Decoder(CallRequest)
_decode_child: Decoder[ChildCall] = Decoder(ChildCall)
_decode_request: Decoder[Request] = Decoder(Request)
_decode_check: Decoder[CheckInput] = Decoder(CheckInput)
_decode_entry: Decoder[CatalogEntry] = Decoder(CatalogEntry)
_decode_change: Decoder[CatalogChanged] = Decoder(CatalogChanged)

_MAX_KNOWN_TOOLS = 10_000
_MAX_AWAITING_LOOKUP = 1024


class Router:
    """Checks each call against its scope and its tool's schema, and sends it on to policy or as a refusal."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._settings = settings
        # Only a cache: the executor turns back a call that was judged by an outdated entry.
        self._tools: dict[str, Known] = {}
        # Calls that wait for a lookup, and those behind them: a caller's calls keep their order.
        self._awaiting_lookup: deque[tuple[str, str, CallRequest]] = deque()
        self._lookup_wanted = Signal()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        link = self._link
        async with AsyncExitStack() as stack:
            tasks = await stack.enter_async_context(task_group())
            self._forwarding = Forwarding(link, tasks)
            self._checks = Checks(tasks, self._settings.check_timeout)
            await stack.enter_async_context(link.listen(subjects.CATALOG_CHANGED, from_core(self._on_change)))
            doors = [(subjects.call("*"), self._on_call)]
            doors += [(subjects.own_child_call("*"), self._on_child), (subjects.child_call("*", "*"), self._on_child)]
            doors += [(subjects.request(Peer(role, "*")), self._on_request) for role in subjects.CALLER_ROLES]
            for subject, handler in doors:
                await stack.enter_async_context(link.listen(subject, from_peers(link, handler), queue="router"))
            await stack.enter_async_context(link.listen(subjects.CHECK_INPUT, from_core(self._on_edit), queue="router"))
            await stack.enter_async_context(answering_pings(link, "router"))
            await link.settle()
            task_status.started()
            while True:
                await self._lookup_wanted.wait()
                await self._look_up_tools()

    def _on_call(self, peer: Peer, _subject: str, reply: str, data: bytes, /) -> None:
        request = _decode_call(data)
        if request.origin is not None:
            raise BadMessage("Only a flow's worker can make a call for that flow.")
        self._take(peer.name, reply, request)

    def _on_child(self, peer: Peer, subject: str, reply: str, data: bytes) -> None:
        """The executor checks that this worker holds the flow, and that the call has the flow's identity."""
        child = _decode_child(data)
        request = child.request
        if request.origin is None or request.if_new != "accept":
            raise BadMessage("A flow's call must name its step, and be a plain call.")
        origin = replace(
            request.origin, worker=peer.name, granted=subject == subjects.child_call(peer.name, request.tool)
        )
        self._take(child.app, reply, replace(request, origin=origin))

    def _on_edit(self, reply: str, data: bytes) -> None:
        check = _decode_check(data)
        self._take(check.app, reply, check.request)

    def _take(self, app: str, reply: str, request: CallRequest) -> None:
        if not reply:
            return
        if not self._awaiting_lookup and not self._needs_lookup(request):
            self._pass_on(app, reply, request)
        elif len(self._awaiting_lookup) < _MAX_AWAITING_LOOKUP:
            self._awaiting_lookup.append((app, reply, request))
            self._lookup_wanted.set()

    def _needs_lookup(self, request: CallRequest) -> bool:
        tool = request.tool
        return tool not in self._tools and tool in request.scope and subjects.NAME.fullmatch(tool) is not None

    def _pass_on(self, app: str, reply: str, request: CallRequest, stopped: str | None = None) -> None:
        tool = self._tools.get(request.tool) if request.tool in request.scope else None
        self._checks.make(
            Requester(app, request.principal, request.session),
            lambda: (
                reply,
                request.request_id,
                request.tool,
                hash(bytes(request.input)),
                tool and tool.revision,
                stopped,
            ),
            partial(route, app, reply, request, tool, self._settings, stopped),
            partial(self._on_checked, app, reply, request, stopped),
        )

    def _on_checked(
        self, app: str, reply: str, request: CallRequest, stopped: str | None, routed: Routed | Unfinished
    ) -> None:
        if isinstance(routed, Unfinished):
            if stopped is None:
                self._pass_on(app, reply, request, routed.why)
                return
            # It could not even be read.
            bare = replace(request, input=NULL, claims={}, choice=None, unsendable=too_costly(stopped), too_large=True)
            routed = route(app, reply, bare, self._tools.get(request.tool), self._settings)
        if routed.request.send != request.send:
            # An earlier copy of the request was checked, and the executor must know that there are several.
            routed = replace(routed, request=replace(routed.request, send=request.send))
        self._forwarding.forward(routed, self._tools.get(request.tool))

    async def _look_up_tools(self) -> None:
        while self._awaiting_lookup:
            request = self._awaiting_lookup[0][2]
            if not self._needs_lookup(request):
                self._pass_on(*self._awaiting_lookup.popleft())
                continue
            try:
                entry = await self._link.ask(CORE, subjects.LOOKUP, Lookup(tool=request.tool), _decode_entry, 1)
            except (BusUnavailable, BadMessage):
                # No executor leads. The callers will send again.
                self._awaiting_lookup.clear()
                return
            if len(self._tools) >= _MAX_KNOWN_TOOLS:
                del self._tools[next(iter(self._tools))]
            name = request.tool
            self._tools[name] = (
                KnownCapability(name, entry, self._settings) if name in CAPABILITIES else CachedTool(entry)
            )

    def _on_request(self, peer: Peer, _subject: str, reply: str, data: bytes) -> None:
        # Decoded here so that only one whole, valid value is ever placed inside a Command.
        request = _decode_request(data)
        if len(data) > MAX_LIST_BYTES:
            raise BadMessage(f"A request holds at most {MAX_LIST_BYTES:,} bytes.")
        if not reply:
            return
        command = Command(role=peer.role, name=peer.name, reply=reply, request=msgspec.Raw(data))
        if isinstance(request, Resolve | calls.Signal):
            what, value = ("output", request.output) if isinstance(request, Resolve) else ("value", request.value)
            if len(value) > (most := self._settings.max_input_bytes) and what == "value":
                raise BadMessage(f"The signal's value has {len(value):,} bytes; the limit is {most:,}.")
            check = partial(output_problem, bytes(value), self._settings)
            self._checks.make(
                Requester(peer.name, ""),
                lambda: (reply, hash(data)),
                check,
                partial(self._on_value_read, command, what),
            )
        else:
            self._link.pass_on(subjects.COMMAND, command)

    def _on_value_read(self, command: Command, what: str, problem: str | Unfinished | None) -> None:
        if problem is None:
            self._link.pass_on(subjects.COMMAND, command)
        else:
            cause = f"Its check {problem.why}." if isinstance(problem, Unfinished) else problem
            self._link.send(command.reply, rejected(BadMessage(f"The {what} cannot be used. {cause}")))

    def _on_change(self, _reply: str, data: bytes) -> None:
        self._tools.pop(_decode_change(data).tool, None)
