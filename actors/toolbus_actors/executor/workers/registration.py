"""Taking a worker's tools into the catalog."""

from functools import partial

from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.runtime.checks import Requester, Unfinished
from toolbus_contracts import subjects
from toolbus_contracts.calls import Done, Rejected, Retry
from toolbus_contracts.errors import ConfigError, RequestRejected
from toolbus_contracts.lifecycle.bus_records import Registered
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.schema.checking import check_spec
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import ToolSpec, version_of
from toolbus_contracts.wire import encode
from toolbus_contracts.work import Register

_MAX_TOOLS = 10_000


def _problem(spec: ToolSpec, settings: Settings) -> str | None:
    try:
        check_spec(spec, settings)
    except ConfigError as error:
        return str(error)
    return None


class Registration:
    """A tool belongs to one worker. Another may take it over only when no live copy of the first serves it."""

    def __init__(self, term: Term, roster: Roster) -> None:
        self._link, self._facts, self._writer, self._budget = term.link, term.ledger.facts, term.writer, term.budget
        self._tasks, self._settings, self._roster = term.tasks, term.settings, roster
        self._checks = term.checks

    def register(self, worker: str, tool: str, request: Register, reply: str) -> None:
        """`tool` comes from the subject, which the worker's credentials had to allow."""
        if request.spec.name != tool:
            raise RequestRejected("The tool's name differs from the one in the subject.")
        if tool in CAPABILITIES:
            raise RequestRejected(f"{tool!r} is a model capability. Serve it with add_model, or rename the tool.")
        known, version = self._facts.tools.get(tool), version_of(request.spec)
        if known is not None and version in known.versions:
            self._on_checked(worker, request, reply, None)
        else:
            check = partial(_problem, request.spec, self._settings)
            # No app has this name, so all workers together take one turn.
            origin = Requester("@workers", worker)
            self._checks.make(
                origin, lambda: (reply, version), check, partial(self._on_checked, worker, request, reply)
            )

    def _on_checked(self, worker: str, request: Register, reply: str, problem: str | Unfinished | None) -> None:
        known = self._facts.tools.get(request.spec.name)
        is_new = known is None or version_of(request.spec) not in known.versions
        if isinstance(problem, Unfinished):
            problem = f"Tool {request.spec.name!r}: the check of its schemas {problem.why}. Make them simpler."
        elif known is None and len(self._facts.tools) >= _MAX_TOOLS:
            problem = f"A bus holds at most {_MAX_TOOLS:,} tools."
        elif problem is None and is_new and not self._budget.to_work(len(encode(request.spec))):
            problem = "The store is full. Raise TOOLBUS_STORE_BYTES on the executor."
        if problem is not None:
            self._link.send(reply, Rejected(code=RequestRejected.code, message=problem))
        elif known is None or known.worker == worker:
            self._accept(worker, request, reply)
        else:
            self._tasks.start_soon(self._take_over, known.worker, worker, request, reply)

    async def _take_over(self, owner: str, worker: str, request: Register, reply: str) -> None:
        tool = request.spec.name
        with self._link.exchange() as exchange:
            exchange.send(subjects.presence(owner), b"")
            await exchange.receive(0.3)
        # A live owner that has been heard, and does not serve the tool, has given it up.
        given_up = not self._roster.serving(tool) and self._roster.settled(owner, self._settings.lease / 5)
        # Meanwhile an operator may have retired the tool, or a third worker taken it.
        if (known := self._facts.tools.get(tool)) is None or known.worker != owner:
            self._writer.send(reply, Retry())
        elif exchange.unheard or given_up:
            self._accept(worker, request, reply)
        elif not self._roster.serving(tool):
            self._writer.send(reply, Retry())
        else:
            message = (
                f"The live worker {owner!r} already serves a tool named {tool!r}. Rename one, or stop {owner!r} first."
            )
            self._writer.send(reply, Rejected(code=RequestRejected.code, message=message))

    def _accept(self, worker: str, request: Register, reply: str) -> None:
        tool, version = request.spec.name, version_of(request.spec)
        known = self._facts.tools.get(tool)
        if (
            known is None
            or known.worker != worker
            or version not in known.versions
            or (known.newest.id != version and not request.again)
        ):
            self._writer.add(Registered(at=self._writer.now(), worker=worker, spec=request.spec))
            # A killed copy should not keep its version of the tool live for a whole lease.
            for copy in self._roster.serving(tool):
                copy.probe()
        self._roster.hear(worker, request.instance).serve_tool(tool, version, self._writer.now(), again=request.again)
        self._roster.review_tool(tool)
        self._writer.send(reply, Done())
