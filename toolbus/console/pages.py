"""The pages. None of them changes anything."""

import json
import mimetypes
import os
from contextlib import suppress
from typing import Any, get_args
from urllib.parse import quote

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from toolbus.console.plots import Plots
from toolbus.console.story import Story
from toolbus.console.visit import Visit
from toolbus_contracts.artifacts import Artifact, ArtifactNotFound
from toolbus_contracts.errors import BusUnavailable, CallNotFound, State
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import CallSummary, ListCalls, Period, ReadActivity

_LIST_PAGE = 50
_INBOX_PAGE = 20
_MAX_ARTIFACTS = 32
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_HARMLESS_EXTENSIONS = (".txt", ".json", ".pdf", ".wav", ".mp3", ".flac", ".opus", ".vtt", ".srt", ".mp4")
_FILTERS = ("app", "principal", "session", "tool", "state")
_BLANKS: dict[str, Any] = {"integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


def _checked(kind: type[msgspec.Struct], values: dict[str, str | None]) -> Any:
    try:
        return msgspec.convert({name: value for name, value in values.items() if value}, kind)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"This address has a bad argument: {error}.") from None


async def _one_page(visit: Visit, size: int, **filters: Any) -> tuple[list[CallSummary], str | None]:
    """The calls, and the cursor of the next page."""
    request = _checked(ListCalls, filters | {"before": visit.argument("before")})
    found = await visit.bus.calls(**filters, before=request.before, limit=size + 1)
    return found[:size], found[size - 1].cursor if len(found) > size else None


async def _plots(visit: Visit, tool: str | None) -> dict[str, Any]:
    period = _checked(ReadActivity, {"period": visit.argument("period") or "15m"}).period
    return {"plots": Plots(await visit.bus.activity(period, tool=tool)), "period": period, "periods": get_args(Period)}


async def overview(visit: Visit) -> Response:
    unserved = [info for info in await visit.bus.tools() if info.queued and not info.copies]
    latest = await visit.bus.calls(limit=8)
    return await visit.page("overview.html", calls=latest, unserved=unserved, **await _plots(visit, None))


async def _inbox(visit: Visit, template: str, state: State) -> Response:
    listed, older = await _one_page(visit, _INBOX_PAGE, state=state)
    stories = []
    for each in listed:
        with suppress(CallNotFound):
            stories.append(Story(await visit.bus.history(each.call_id)))
    return await visit.page(template, stories=[each for each in stories if each.call.state == state], older=older)


async def approvals(visit: Visit) -> Response:
    return await _inbox(visit, "approvals.html", "awaiting-approval")


async def unknown(visit: Visit) -> Response:
    return await _inbox(visit, "unknown.html", "unknown")


async def calls(visit: Visit) -> Response:
    if call_id := (visit.argument("id") or "").strip():
        return visit.go_to(f"/calls/{quote(call_id.lower(), safe='')}")
    filters = {name: visit.argument(name) for name in _FILTERS}
    listed, older = await _one_page(visit, _LIST_PAGE, **filters)
    values = {"filters": filters, "states": get_args(State), "paged": bool(visit.argument("before"))}
    return await visit.page("calls.html", calls=listed, older=older, **values)


async def call(visit: Visit, problem: str = "") -> Response:
    story = Story(await visit.bus.history(visit.argument("call_id") or ""))
    values = {
        "story": story,
        "pictures": _PICTURES,
        "artifacts": await _describe(visit, story.artifacts[:_MAX_ARTIFACTS]),
    }
    return await visit.page("call.html", 409 if problem else 200, problem=problem, form=visit.form, **values)


async def _describe(visit: Visit, ids: list[str]) -> dict[str, Artifact | str]:
    """Each artifact, or why it cannot be shown. The call must be readable while the store is down."""
    found: dict[str, Artifact | str] = dict.fromkeys(ids, "The artifact store does not answer.")
    with anyio.move_on_after(2), suppress(BusUnavailable):
        for each in ids:
            try:
                found[each] = await visit.bus.artifacts.info(each)
            except ArtifactNotFound:
                found[each] = "It is not in the artifact store."
    return found


async def artifact(visit: Visit) -> Response:
    """A tool chose its bytes and type, so a browser may show it only if it is a plain picture."""
    found = await visit.bus.artifacts.info(visit.argument("artifact") or "")
    picture = found.media_type in _PICTURES
    extension = mimetypes.guess_extension(found.media_type.partition(";")[0].strip()) or ""
    # A name that ends in .html or .exe would be one click from running.
    name = found.id + (extension if picture or extension in _HARMLESS_EXTENSIONS else "")
    headers = {
        "Content-Type": found.media_type if picture else "application/octet-stream",
        "Content-Length": str(found.size),
        "Content-Disposition": f'attachment; filename="{name}"',
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    return StreamingResponse(visit.bus.artifacts.stream(found), headers=headers)


async def tools(visit: Visit) -> Response:
    return await visit.page("tools.html", tools=await visit.bus.tools())


async def tool(visit: Visit, problem: str = "") -> Response:
    name = visit.argument("tool") or ""
    if not (found := await visit.bus.tools([name])):
        raise HTTPException(404, "No worker has registered a tool of this name.")
    form = visit.form or {
        "input": _blank_input(found[0].spec.input_schema),
        "principal": visit.visitor.name,
        "key": new_key(),
    }
    values = {"tool": found[0], "form": form, "problem": problem, **await _plots(visit, name)}
    return await visit.page("tool.html", 400 if problem else 200, **values)


def new_key() -> str:
    """Each form has its own, so that sending it twice makes one call."""
    return os.urandom(12).hex()


def _blank_input(schema: dict[str, Any]) -> str:
    def blank(field: Any) -> Any:
        if not isinstance(field, dict):
            return None
        return field["enum"][0] if field.get("enum") else _BLANKS.get(str(field.get("type")), "")

    fields = schema.get("properties", {})
    return json.dumps({name: blank(fields.get(name)) for name in schema.get("required", ())}, indent=2)


async def models(visit: Visit) -> Response:
    return await visit.page("models.html", models=await visit.bus.models())


async def workers(visit: Visit) -> Response:
    status = await visit.bus.status()
    known = {info.worker for info in await visit.bus.tools() if info.spec.name not in CAPABILITIES}
    absent = known - {each.worker for each in status.workers}
    return await visit.page("workers.html", status=status, absent=sorted(absent))
