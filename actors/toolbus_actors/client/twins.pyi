# Written by scripts/generate from the async classes.
# ruff: noqa
# fmt: off

from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
from pathlib import Path
from toolbus_actors.client.artifacts.source import Data
from toolbus_actors.client.artifacts.transfer import OnBytes
from toolbus_actors.client.bus import History
from toolbus_actors.client.caller import OnProgress
from toolbus_actors.client.requests import CallOptions
from toolbus_actors.client.requests import Input
from toolbus_actors.client.result import Result
from toolbus_actors.runtime.blocking import Blocking
from toolbus_contracts.artifacts import Artifact
from toolbus_contracts.artifacts import ArtifactEntry
from toolbus_contracts.calls import Until
from toolbus_contracts.erasure import Erasure
from toolbus_contracts.errors import Ran
from toolbus_contracts.errors import State
from toolbus_contracts.limits import LimitInfo
from toolbus_contracts.models.specs import ModelInfo
from toolbus_contracts.queries import Activity
from toolbus_contracts.queries import CallSummary
from toolbus_contracts.queries import Period
from toolbus_contracts.queries import Status
from toolbus_contracts.queries import Tally
from toolbus_contracts.queries import ToolInfo
from toolbus_contracts.settings import Settings
from toolbus_contracts.tools import ToolSpec
from typing import Any
from typing import Literal
from typing import Unpack
import builtins

class BusMethods(Blocking):
    """The methods of `Bus`, without `await`."""

    @property
    def artifacts(self) -> SyncArtifacts:
        """To read, list and remove all of the app's artifacts, or for an operator those of every app."""

    def session(self, id: str, *, principal: str, tools: Iterable[str], claims: Mapping[str, Any] | None=None) -> SyncSession:
        """`tools` is the scope: a call to any other tool is refused."""

    def wait(self, call_id: str, timeout: float | None=None, *, until: Until='outcome', on_progress: OnProgress | None=None) -> Result:
        """Return at an outcome or a paused flow, or at the timeout with the present state. It cancels nothing."""

    def input(self, call_id: str) -> dict[str, Any]:
        """The input that a call's tool gets: with defaults filled in, and as an approver may have changed it."""

    def approve(self, call_id: str, *, by: str, input: Input=None, reason: str='', parking: int | None=None) -> Result:
        """Let a parked call run, if policy still agrees.

        Args:
            by: Who approves, for the call's history.
            input: A whole input for the tool to get instead. It is validated, and judged by policy and limits, as a new
                one would be. It may not change the call's lane or business id.
            reason: For the history, which only operators read.
            parking: The `parking` of the result that the approver was shown. A call may be parked again after an
                approval. Without this, no limit or change of input that came after the first parking is approved.

        Raises:
            AlreadyDecided: Another answer, a cancel or the expiry came first. The text says which, and who.
            RequestRejected: `input` cannot be used. The call still waits.
        """

    def deny(self, call_id: str, *, by: str, message: str='', reason: str='') -> Result:
        """End a parked call. The caller and the model are told `message`; only operators see `reason`.

        Raises AlreadyDecided if another answer, a cancel or the expiry came first.
        """

    def cancel(self, call_id: str, *, by: str | None=None, force: bool=False) -> Result:
        """Stop a call. One that is running and not repeatable is only signalled, and ends with its real outcome.

        A flow may first undo its work. With `force`, which is for operators, it ends without that.
        """

    def resolve(self, call_id: str, *, state: Literal['succeeded', 'failed'], by: str, output: Any=None, ran: Ran='maybe', reason: str='', force: bool=False, overrule: bool=False) -> Result:
        """Settle an `unknown` call. For operators. Raises AlreadyDecided if it has been settled meanwhile.

        `state="failed", ran="no"` says that it had no effect, which frees its business id. That can also be said of a
        call that has already failed or been cancelled. If that call was `unknown` first, it takes `overrule`, since
        whoever settled it may know more. `force` resolves a call even while its worker is running it.
        """

    def signal(self, call_id: str, name: str, value: Any=None, key: str | None=None) -> Result:
        """Give a flow the value that `flow.wait(name)` returns. A signal that comes before its wait is kept.

        The same `key` counts once, so pass a webhook's delivery id. Raises WrongState if the flow has ended, and
        RequestRejected if it waits for another type of value.

        With a `wait_id` from `waiting_for` as its `key`, it answers only that wait, and raises AlreadyDecided if the
        wait has ended in another way.
        """

    def resume(self, call_id: str, *, by: str, skip: bool=False, paused_at: float | None=None) -> Result:
        """Let a paused flow try again. For operators.

        `skip=True` accepts that its code no longer asks for some recorded writes. What it asks for instead is then run.

        `paused_at` is the `at` of the `Paused` record that was read in its history. With it, this raises AlreadyDecided
        if the flow has paused again since.
        """

    def erase(self, *, principal: str, by: str, app: str | None=None, wait: bool=False) -> Erasure:
        """Erase a principal's calls and artifacts, and cancel those that are unfinished. This cannot be undone.

        They are out of sight at once, and leave every file within 24 hours. Their keys and business ids then give
        `result-gone`. `by` says who asked. An app erases its own principals, and an operator names the `app`.
        With `wait`, it returns when the cancelled calls have ended and the bytes are gone, which rewrites the journal.
        """

    def cursor(self) -> str:
        """A cursor for `events` that stands after every event so far."""

    def events(self, *, after: str | None=None, app: str | None=None, principal: str | None=None, session: str | None=None, tool: str | None=None, call_id: str | None=None, types: Iterable[str]=()) -> Iterator[SyncEvent]:
        """Every kept event after the cursor, or from the oldest on, and then new ones without end."""

    def tools(self, names: Iterable[str] | None=None) -> list[ToolInfo]:
        """Registered tools, by name. Only operators see the size of their queues."""

    def retire_tool(self, name: str) -> None:
        """Take a tool out of the catalog, if it is there. For operators.

        Raises WrongState while a live worker serves it, or one of its calls is unfinished or `unknown`.
        """

    def retire_handler(self, worker: str, name: str) -> None:
        """Forget a durable handler and its place, if there is one. Raises WrongState while it runs. For operators."""

    def redeliver(self, worker: str, name: str, *, call_id: str | None=None) -> int:
        """Give a durable handler its set-aside events again, or those of one call. Returns how many. For operators."""

    def models(self) -> list[ModelInfo]:
        """Live models with their health, in order of rank."""

    def calls(self, *, app: str | None=None, principal: str | None=None, session: str | None=None, tool: str | None=None, state: State | None=None, parent: str | None=None, once: str | None=None, lane: str | None=None, search: str | None=None, since: float | None=None, until: float | None=None, order: Literal['newest', 'expiry']='newest', before: str | None=None, limit: int=50) -> list[CallSummary]:
        """Calls and refusals, newest first. For the next page, pass the last one's `cursor` as `before`.

        `parent` is a flow's call id, and `once` a business id. Each word of `search` must be a part of the principal,
        session, tool, key, business id or lane, in any letter case. `since` and `until` are Unix times.
        `order="expiry"` lists the parked calls, the one that expires soonest first.
        """

    def history(self, call_id: str) -> History:
        """Every record of a call, with its input, output and raw errors. For operators."""

    def activity(self, period: Period='1h', *, tool: str | None=None) -> Activity:
        """Outcomes and latencies over the last 15m, 1h, 24h or 7d, in steps. For operators."""

    def totals(self) -> dict[str, Tally]:
        """Each tool's outcomes and latencies so far. For operators."""

    def limits(self, name: str | None=None, *, per: str | None=None, app: str | None=None, top: int=10) -> list[LimitInfo]:
        """The limits in force, or the named one, each with its `top` counts that are nearest to the maximum.

        With `per`, each has only the count for that value, in `app` or else the app of these credentials. An app sees
        only its own counts, and no limit without a `per`.
        """

    def status(self) -> Status:
        """Workers, handlers and the store. For operators."""

class SyncSession(Blocking):
    """A `Session` whose methods block. Made by `SyncBus.session`."""
    id: Any
    principal: Any
    tools: Any
    claims: Any

    @property
    def settings(self) -> Settings:
        """The settings of its connection."""

    @property
    def artifacts(self) -> SyncArtifacts:
        """This principal's artifacts. They are not tied to the session."""

    def narrowed(self, tools: Iterable[str]) -> SyncSession:
        """The same session, with only those of `tools` that are in its scope."""

    def definitions(self) -> list[ToolSpec]:
        """The tools in scope, in its order. One that no worker has ever registered is left out."""

    def definition_of(self, tool: str) -> ToolSpec | None:
        """Any registered tool, such as one that a flow of this session waits to have approved."""

    def call(self, tool: str, input: Input=None, **options: Unpack[CallOptions]) -> Result:
        """Run a tool, and return when it has an outcome or may have to wait long.

        That is so when it is parked for approval, or is a flow that is `paused`, or `waiting` for a person, a signal
        or a timer of over 10 s.

        `input` is a mapping, or the JSON text that a model wrote.

        If the task that awaits this is cancelled, a read or an unstarted call is dropped and its key is free again. A
        write that has started goes on, and the same key gets its result. To stop a call for good, use `cancel`.
        """

    def submit(self, tool: str, input: Input=None, **options: Unpack[CallOptions]) -> Result:
        """Like `call`, but return once the call is accepted or refused."""

    def look_up(self, tool: str, input: Input=None, **options: Unpack[CallOptions]) -> Result:
        """The call that has this key or business id. If there is none, the key is recorded as cancelled.

        It never starts a tool, so it is safe for a call from a transcript that cannot be trusted.
        """

    def park(self, tool: str, input: Input=None, **options: Unpack[CallOptions]) -> bool:
        """Make the call only if it then waits for this principal's approval, and say whether it does.

        It never starts a tool. It is for frameworks that want to know before a call whether to ask the user.
        """

    def leave(self, call_id: str) -> Result:
        """Go away from a call made with `submit`, as cancelling a task that awaits `call` does."""

    def wait(self, call_id: str, timeout: float | None=None, *, until: Until='outcome', on_progress: OnProgress | None=None) -> Result:
        """As `Bus.wait`, for this principal's calls."""

    def approve(self, call_id: str, *, input: Input=None) -> Result:
        """As `Bus.approve`, but as the end user. That works only where policy lets the principal approve."""

    def deny(self, call_id: str, *, message: str='') -> Result:
        """As `Bus.deny`, but as the end user."""

    def cancel(self, call_id: str) -> Result:
        """As `Bus.cancel`, for this principal's calls."""

    def signal(self, call_id: str, name: str, value: Any=None, key: str | None=None) -> Result:
        """As `Bus.signal`, for this principal's flows."""

    def input(self, call_id: str) -> Any:
        """As `Bus.input`, for this principal's calls."""

class SyncArtifacts(Blocking):
    """`Artifacts` whose methods block."""

    @property
    def blocking(self) -> SyncArtifacts:
        """The same methods without `await`, for plain tools and other threads."""

    def put(self, data: Data, media_type: str | None=None, *, on_progress: OnBytes | None=None) -> Artifact:
        """Store bytes, a Path, a binary file, or an iterable of bytes. Without `media_type`, the first bytes decide."""

    def import_url(self, url: str, media_type: str | None=None) -> Artifact:
        """Store what an http, https or `data:` URL holds. Private addresses are refused. For apps only."""

    def info(self, artifact: Artifact | str) -> Artifact:
        """What the store knows of an id. Raises ArtifactNotFound if it is missing or someone else's."""

    def stream(self, artifact: Artifact | str) -> Iterator[bytes]:
        """The bytes, in pieces. If the digest is wrong, ArtifactDamaged comes in place of the last piece."""

    def get(self, artifact: Artifact | str) -> bytes:
        """All the bytes, in memory. For a large artifact, use `stream` or `download`."""

    def download(self, artifact: Artifact | str, to: Path, *, on_progress: OnBytes | None=None) -> None:
        """Write the bytes to a file, which appears, or is replaced, only once they are whole and checked."""

    def list(self, *, app: str | None=None, principal: str | None=None, before: str | None=None, limit: int=100) -> builtins.list[ArtifactEntry]:
        """Newest first. For the next page, pass the last one's `cursor` as `before`."""

    def delete(self, artifact: Artifact | str, *, force: bool=False) -> None:
        """Raises ArtifactInUse while a kept call names it. `force` is for operators."""

class SyncEvent(Blocking):
    """An `Event` whose methods block."""
    id: Any
    cursor: Any
    type: Any
    at: Any
    call_id: Any
    app: Any
    principal: Any
    session: Any
    tool: Any
    key: Any
    parent: Any
    code: Any
    message: Any
    data: Any
    artifact: Any

    def result(self) -> Result:
        """The call's result as it stands now."""

    def input(self) -> dict[str, Any]:
        """The input that the call's tool gets. Raises CallNotFound for a refusal, whose input is not kept."""
