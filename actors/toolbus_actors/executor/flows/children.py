"""What is special about a call that a flow makes: who may make it, and that its answer goes into the flow's log."""

from msgspec.structs import replace

from toolbus_actors.executor.flows.progression import Progression
from toolbus_actors.executor.flows.runs import latest_run, takes_step
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts.calls import CallResult, StepOrigin
from toolbus_contracts.core import Routed
from toolbus_contracts.errors import Failure, Forbidden, failure
from toolbus_contracts.flows import FlowTools, Guarded
from toolbus_contracts.lifecycle.records import Accepted, StepBegun, StepEnded
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.steps import child_key
from toolbus_contracts.tools import ToolSpec
from toolbus_contracts.wire import in_batches


class Children:
    """Admission calls `screen` first, and the other methods only for a call that has passed it."""

    def __init__(self, term: Term, roster: Roster, progression: Progression) -> None:
        self._link, self._ledger, self._writer, self._settings = term.link, term.ledger, term.writer, term.settings
        self._budget, self._roster, self._progression = term.budget, roster, progression

    def screen(self, routed: Routed, origin: StepOrigin) -> Routed | None:
        """The call, perhaps with a refusal now. None if nothing may come of it."""
        found, request = latest_run(self._ledger, origin.worker, origin.run), routed.request
        if not found or not takes_step(
            *found, origin.step, undoing=origin.undoing, max_steps=self._settings.max_flow_steps
        ):
            return None
        parent, flow = found
        own = parent.accepted
        # The worker wrote whom the call is for, and policy believed it. The router drops the claims of a bad input.
        if (routed.app, request.principal, request.session) != (own.app, own.principal, own.session) or (
            (routed.fingerprint and request.claims != own.claims) or request.key != child_key(parent.id, origin.step)
        ):
            return None
        self._roster.free_slot(parent)
        spec = None if routed.route else self._spec_of(request.tool)
        effect = routed.route.effect if routed.route else spec.effect if spec else None
        if origin.guarded and effect != "read":
            self._link.send(routed.reply, Guarded())
            return None
        if (
            len(flow.open) >= self._settings.max_flow_children
            and len(flow.children) >= self._settings.max_flow_children
        ):
            return None
        refusal = self._refusal(parent, routed, origin) if routed.route else None
        return replace(routed, route=None, verdict=None, fingerprint=None, refusal=refusal) if refusal else routed

    def _refusal(self, parent: LedgerCall, routed: Routed, origin: StepOrigin) -> Failure | None:
        assert routed.route is not None
        tool, most = routed.request.tool, self._settings.max_flow_depth
        if tool not in self._scope_of(parent) or not (origin.granted or self._serves(origin.worker, tool)):
            return failure("out-of-scope", "This flow may not call this tool.")
        if parent.accepted.effect == "read" and routed.route.effect != "read":
            return failure("out-of-scope", 'A flow with effect="read" may call only reads.')
        if routed.route.flow and len(self._lineage(parent)) >= most:
            return failure("flow-too-deep", f"Flows may call flows {most} levels deep. Does this one call itself?")
        return None

    def adopt(self, accepted: Accepted, routed: Routed) -> Accepted:
        """A child waits for as long as its parent may run, and shares the turn of a flow that holds its lane."""
        parent = self._parent(routed)
        assert parent.flow is not None
        holders = (each.id for each in self._lineage(parent) if each.accepted.lane == accepted.lane)
        accepted = replace(accepted, parent=parent.id, turn_of=next(holders, None) if accepted.lane else None)
        if routed.request.start_within:
            return accepted
        time_left = max(parent.flow.ends_at - accepted.at, 0) + max(
            parent.accepted.timeout, self._settings.approval_wait
        )
        return replace(accepted, start_within=round(time_left), patient=True)

    def begin(self, routed: Routed, child: LedgerCall) -> None:
        """Record the step. `child` may be another's call, which the flow has met through a business id."""
        parent, origin = self._parent(routed), routed.request.origin
        assert origin is not None
        step = StepBegun(
            call_id=parent.id,
            at=self._ledger.now(),
            step=origin.step,
            seen=origin.seen,
            child=child.id,
            writes=child.accepted.effect != "read",
            guarded=origin.guarded and child.accepted.effect == "read",
            progress=routed.request.progress,
        )
        self._writer.add(step)
        self._progression.watch(parent, step, child)

    def is_above(self, routed: Routed, call: LedgerCall) -> bool:
        """Whether the flow would wait for itself, if it waited for that call."""
        return call in self._lineage(self._parent(routed))

    def waits_out(self, routed: Routed, error: Failure) -> bool:
        """An outage must not undo an order, so the call is neither accepted nor refused. Its worker asks again."""
        flow = self._parent(routed).flow
        outage = error.code == "overloaded" or (error.code == "no-model" and flow is not None and flow.steps > 0)
        return (outage and not routed.request.start_within) or not self._budget.to_work(4096)

    def refuse(self, routed: Routed, result: CallResult) -> None:
        origin = routed.request.origin
        assert origin is not None
        self._writer.add(
            StepEnded(call_id=origin.flow, at=self._ledger.now(), step=origin.step, seen=origin.seen, result=result)
        )

    async def tools(self, worker: str, run: str) -> FlowTools:
        if (found := latest_run(self._ledger, worker, run)) is None:
            raise Forbidden("This worker is not running that flow.")
        pages = in_batches(spec for name in self._scope_of(found[0]) if (spec := self._spec_of(name)))
        tools = next(pages, [])
        if next(pages, None):
            raise Forbidden("The definitions of this flow's tools are too large. Give it fewer tools.")
        return FlowTools(tools=tools)

    def _parent(self, routed: Routed) -> LedgerCall:
        assert routed.request.origin is not None
        return self._ledger.calls[routed.request.origin.flow]

    def _lineage(self, flow: LedgerCall) -> list[LedgerCall]:
        """The flow, its parent and so on. None of them can end before it does."""
        found = [flow]
        while (parent := found[-1].accepted.parent) and parent in self._ledger.calls:
            found.append(self._ledger.calls[parent])
        return found

    def _scope_of(self, flow: LedgerCall) -> list[str]:
        tool = self._ledger.facts.tools[flow.accepted.tool]
        return tool.versions.get((flow.started or flow.accepted).version, tool.newest).spec.calls or []

    def _spec_of(self, tool: str) -> ToolSpec | None:
        if tool in CAPABILITIES:
            return CAPABILITIES[tool].spec
        return next((version.spec for version in self._roster.live_versions(tool)), None)

    def _serves(self, worker: str, tool: str) -> bool:
        if tool in CAPABILITIES:
            return any(tool in copy.models for copy in self._roster.copies(worker))
        # It may have been retired since the router looked.
        return (known := self._ledger.facts.tools.get(tool)) is not None and known.worker == worker
