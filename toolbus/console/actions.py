"""What the forms about a call do, and what they then say."""

import math
from collections.abc import Awaitable, Callable
from typing import Literal
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolbus.console import call_page
from toolbus.console.notice import Notice
from toolbus.console.questions import Question
from toolbus.console.visit import Visit, own_path
from toolbus_actors.client.bus import History
from toolbus_actors.client.result import Result
from toolbus_contracts.errors import AlreadyDecided, CallNotFound, Ran, RequestRejected, WrongState
from toolbus_contracts.inputs import check_size, parse_json
from toolbus_contracts.lifecycle import records
from toolbus_contracts.lifecycle.records import CallRecord
from toolbus_contracts.settings import KIB

_ENDINGS: dict[str, tuple[Literal["succeeded", "failed"], Ran]] = {
    "succeeded": ("succeeded", "yes"),
    "failed": ("failed", "maybe"),
    "never-ran": ("failed", "no"),
}

# For a record of the kind that an action makes: who made it, and what they did. Else None.
Deed = Callable[[CallRecord], tuple[str, str] | None]


async def _act(
    visit: Visit,
    send: Callable[[History], Awaitable[Result]],
    deed: Deed,
    show_form: Callable[[Visit, str], Awaitable[Response]] = call_page.call,
) -> Response:
    """The bus answers a repeat or a late cancel as it does a success, so the notice rests on the records."""
    before = await visit.bus.history(visit.call_id)
    try:
        result = await send(before)
    except CallNotFound:
        raise
    except (AlreadyDecided, WrongState) as error:
        return _go_back(visit, Notice(f"Nothing was recorded. {error}", False, before.call))
    except (RequestRejected, ValueError) as error:
        return await show_form(visit, f"Nothing was changed. {error}")
    try:
        after = await visit.bus.history(visit.call_id)
    except CallNotFound:
        return visit.go_to("/calls", Notice("The call has ended, and is erased with its principal.", True))
    state = f"Its state is {result.state}." + (f" {result.error.message}" if result.error else "")
    new = filter(None, map(deed, after.records[len(before.records) :]))
    if own := next((did for by, did in new if by == visit.visitor.name), None):
        return _go_back(visit, Notice(f"You {own}. {state}", True, after.call))
    earlier = next(filter(None, map(deed, reversed(after.records))), None)
    cause = "{} already {}.".format(*earlier) if earlier else "The call had already ended."
    return _go_back(visit, Notice(f"Nothing was recorded. {cause} {state}", False, after.call))


def _go_back(visit: Visit, notice: Notice) -> Response:
    """To the page that the form was on, and in a list to the same place."""
    try:
        rank = float(visit.form.get("rank", "nan"))
    except ValueError:
        raise HTTPException(400, "That is not a form of this console.") from None
    path = own_path(visit.form.get("back"), f"/calls/{visit.call_id}")
    return visit.go_to(path, notice._replace(rank=rank if math.isfinite(rank) else None))


def _decided(record: CallRecord) -> tuple[str, str] | None:
    if not isinstance(record, records.Decided):
        return None
    how = " with a changed input" if record.edit else ""
    return record.by, f"{'approved' if record.approved else 'denied'} this call{how}"


async def approve(visit: Visit) -> Response:
    """The form names the parking that its page showed, and the input if the approver has changed it."""
    by, reason, input = visit.visitor.name, visit.form.get("reason", ""), visit.typed("input") or None

    async def send(_: History) -> Result:
        parking = int(visit.form.get("parking", "1"))
        return await visit.bus.approve(visit.call_id, by=by, input=input, reason=reason, parking=parking)

    return await _act(visit, send, _decided, call_page.change if input else call_page.call)


async def deny(visit: Visit) -> Response:
    """The message goes to the caller and its model, and the reason only into the history."""
    by, reason, message = visit.visitor.name, visit.form.get("reason", ""), visit.form.get("message", "")
    return await _act(visit, lambda _: visit.bus.deny(visit.call_id, by=by, message=message, reason=reason), _decided)


async def cancel(visit: Visit) -> Response:
    """Ask for a call or a flow to be stopped."""

    def deed(record: CallRecord) -> tuple[str, str] | None:
        return (record.by, "asked to cancel this call") if isinstance(record, records.CancelRequested) else None

    return await _act(visit, lambda _: visit.bus.cancel(visit.call_id, by=visit.visitor.name), deed)


async def resolve(visit: Visit) -> Response:
    """Settle an `unknown` call."""
    form = visit.form
    if form.get("ending") not in _ENDINGS:
        raise HTTPException(400, "Choose how the call ended.")
    state, ran = _ENDINGS[form["ending"]]

    async def send(_: History) -> Result:
        # For a failure the field is hidden, and still sends what was typed into it.
        output = visit.typed("output").encode() if state == "succeeded" else b""
        check_size(output, 768 * KIB)
        return await visit.bus.resolve(
            visit.call_id,
            state=state,
            ran=ran,
            output=parse_json(output or b"null", 100),
            by=visit.visitor.name,
            reason=form.get("reason", ""),
            force="force" in form,
        )

    def deed(record: CallRecord) -> tuple[str, str] | None:
        if isinstance(record, records.Finished) and record.by:
            return record.by, f"resolved this call as {record.state}"
        return (record.by, "recorded that this call had no effect") if isinstance(record, records.Cleared) else None

    return await _act(visit, send, deed)


async def answer(visit: Visit) -> Response:
    """Answer a flow's question. The wait's id is the signal's key, so it counts for no other, and only once."""
    wait_id = unquote(visit.form.get("wait", ""))

    async def send(history: History) -> Result:
        waits = (await visit.bus.wait(visit.call_id, 0)).waiting_for
        wait = next((each for each in waits if (each.call_id, each.wait_id) == (visit.call_id, wait_id)), None)
        if wait is None:
            raise AlreadyDecided(_why_closed(history, wait_id))
        return await visit.bus.signal(visit.call_id, wait.name, Question(wait).read(visit.form), key=wait_id)

    def deed(record: CallRecord) -> tuple[str, str] | None:
        if isinstance(record, records.Signalled) and record.key == wait_id:
            return record.by.removeprefix("operator "), "answered this flow's question"
        return None

    return await _act(visit, send, deed)


def _why_closed(history: History, wait_id: str) -> str:
    keys = [each.signal for each in history.records if isinstance(each, records.StepEnded) and each.step == wait_id]
    for record in history.records:
        if isinstance(record, records.Signalled) and record.key in (*keys, wait_id):
            return f"{record.by.removeprefix('operator ')} already answered this question."
    return "The time to answer has run out." if keys else "The flow no longer waits for this answer."


async def resume(visit: Visit) -> Response:
    """Let a paused flow try again, if it is still in the pause that the page showed."""

    def deed(record: CallRecord) -> tuple[str, str] | None:
        if not isinstance(record, records.Resumed):
            return None
        return record.by, "resumed this flow" + (", skipping its recorded writes" if record.skipped else "")

    async def send(history: History) -> Result:
        last = next(
            (each for each in reversed(history.records) if isinstance(each, records.Paused | records.Resumed)), None
        )
        if isinstance(last, records.Resumed):
            raise AlreadyDecided(f"It was already resumed by {last.by}. Its state is {history.call.state}.")
        skip, paused_at = "skip" in visit.form, float(visit.form.get("paused_at", "0"))
        if not math.isfinite(paused_at):
            raise HTTPException(400, "That is not a form of this console.")
        return await visit.bus.resume(visit.call_id, by=visit.visitor.name, skip=skip, paused_at=paused_at)

    return await _act(visit, send, deed)


async def redeliver(visit: Visit) -> Response:
    """Give a handler its set-aside events again, or those of one call."""
    worker, handler, call_id = visit.form.get("worker", ""), visit.form.get("handler", ""), visit.form.get("call")
    count = await visit.bus.redeliver(worker, handler, call_id=call_id)
    text = f"{count:,} {'event is' if count == 1 else 'events are'} being delivered to {handler} of {worker} again."
    if not count:
        text = f"Nothing was recorded. No event is set aside for {handler} of {worker} any more."
    call = (await visit.bus.history(call_id)).call if call_id else None
    return visit.go_to(f"/calls/{call.call_id}" if call else "/workers", Notice(text, count > 0, call))
