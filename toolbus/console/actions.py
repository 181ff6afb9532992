"""What the forms do. Each acts with the credentials of the operator who sent it."""

from collections.abc import Awaitable, Callable
from typing import Literal

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolbus.console import pages
from toolbus.console.visit import Visit
from toolbus_actors.client.bus import Bus
from toolbus_actors.client.result import Result
from toolbus_contracts.errors import CallNotFound, Ran, RequestRejected
from toolbus_contracts.inputs import InputProblem, check_size, parse_json
from toolbus_contracts.settings import KIB

_ENDINGS: dict[str, tuple[Literal["succeeded", "failed"], Ran]] = {
    "succeeded": ("succeeded", "yes"),
    "failed": ("failed", "maybe"),
    "never-ran": ("failed", "no"),
}
_INBOXES = ("/approvals", "/unknown")


def _typed(form: dict[str, str], name: str) -> str:
    """JSON that was pasted from a file may bring its byte order mark."""
    return form.get(name, "").removeprefix("\ufeff").strip()


async def _act(visit: Visit, done: str, act: Callable[[Bus, str], Awaitable[Result]]) -> Response:
    try:
        async with visit.access.bus_of(visit.visitor) as bus:
            result = await act(bus, visit.argument("call_id") or "")
    except CallNotFound:
        raise
    except (RequestRejected, InputProblem) as error:
        return await pages.call(visit, f"Nothing was changed. {error}")
    back = visit.form.get("back", "")
    now = f"{result.state}: {result.error.message}" if result.error else f"{result.state}."
    notice = f"{done} {result.tool}. The call's state is {now}"
    return visit.go_to(back if back in _INBOXES else f"/calls/{result.call_id}", notice)


async def approve(visit: Visit) -> Response:
    by, reason = visit.visitor.name, visit.form.get("reason", "")
    return await _act(
        visit,
        "Approved",
        lambda bus, call_id: bus.approve(call_id, by=by, input=visit.form.get("input"), reason=reason),
    )


async def deny(visit: Visit) -> Response:
    by, reason = visit.visitor.name, visit.form.get("reason", "")
    return await _act(visit, "Denied", lambda bus, call_id: bus.deny(call_id, by=by, reason=reason))


async def cancel(visit: Visit) -> Response:
    return await _act(visit, "Asked to cancel", lambda bus, call_id: bus.cancel(call_id, by=visit.visitor.name))


async def resolve(visit: Visit) -> Response:
    form = visit.form
    if form.get("ending") not in _ENDINGS:
        raise HTTPException(400, "Choose how the call ended.")
    state, ran = _ENDINGS[form["ending"]]

    async def send(bus: Bus, call_id: str) -> Result:
        output = _typed(form, "output").encode()
        if output and state == "failed":
            raise InputProblem("Only a call that succeeded has an output.")
        check_size(output, 768 * KIB)
        return await bus.resolve(
            call_id,
            state=state,
            ran=ran,
            output=parse_json(output or b"null", 100),
            by=visit.visitor.name,
            reason=form.get("reason", ""),
            force="force" in form,
        )

    return await _act(visit, "Resolved", send)


async def try_tool(visit: Visit) -> Response:
    form, tool = visit.form, visit.argument("tool") or ""
    try:
        async with visit.access.bus_of(visit.visitor) as bus:
            session = bus.session("console", principal=form.get("principal", ""), tools=[tool])
            result = await session.submit(tool, _typed(form, "input"), key=form.get("key", ""))
            if not result.finished:
                await bus.wait(result.call_id, 1, until="parked")
    except ValueError as error:
        return await pages.tool(visit, str(error))
    if result.error and result.error.code == "key-conflict":
        form["key"] = pages.new_key()
        return await pages.tool(
            visit, "This form has already made a call with other input. Send it again for a new one."
        )
    if result.error and result.error.code in ("invalid-input", "input-too-large") and not result.attempts:
        return await pages.tool(visit, result.error.message)
    notice = "This form was sent before, so the tool did not run again." if result.replayed else ""
    return visit.go_to(f"/calls/{result.call_id}", notice)


async def sign_out(visit: Visit) -> Response:
    visit.access.sign_out(visit.visitor)
    return visit.go_to("/sign-in")
