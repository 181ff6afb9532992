"""A tool's page, and its form that makes a call.

The form's id is in the page's address, and a call's key is made of that id and the input. So a form that is sent again,
also after Back or a reload, meets its first call. The next visit to the page has a new id.
"""

import hashlib
import json
import os
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolbus.console.conversation import TEXT
from toolbus.console.difference import indented
from toolbus.console.notice import Link, Notice
from toolbus.console.pages import plots_of
from toolbus.console.rendering import query
from toolbus.console.story import Story
from toolbus.console.visit import Visit
from toolbus_contracts.inputs import InputProblem, canonical, parse_json
from toolbus_contracts.tools import ToolSpec

_BLANKS: dict[str, Any] = {"integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


async def tool(visit: Visit, problem: str = "") -> Response:
    """With `like`, the form is filled in from that call."""
    name = visit.argument("tool") or ""
    if not (found := await visit.bus.tools([name])):
        raise HTTPException(404, "No worker has registered a tool of this name.")
    if not (form_id := visit.argument("form")):
        kept = {each: visit.argument(each) for each in ("period", "like")}
        return visit.go_to(f"/tools/{name}" + query(kept, form=os.urandom(9).hex()))
    form = visit.form or {"input": _blank_input(found[0].spec), "principal": visit.visitor.name}
    if (like := visit.argument("like")) and (accepted := Story(await visit.bus.history(like)).accepted):
        form = {"input": indented(bytes(accepted.input)), "principal": accepted.principal}
    values = {"tool": found[0], "form": form, "form_id": form_id, "problem": problem, **await plots_of(visit, name)}
    return await visit.page("tool.html", 400 if problem else 200, **values)


async def try_tool(visit: Visit) -> Response:
    """Make a real call, as the operator's own app."""
    name, input = visit.argument("tool") or "", visit.typed("input")
    if not (form_id := visit.argument("form")):
        raise HTTPException(400, "That is not a form of this console.")
    try:
        session = visit.bus.session("console", principal=visit.form.get("principal", ""), tools=[name])
        result = await session.submit(name, input, key=_key(form_id, name, input))
    except ValueError as error:
        return await tool(visit, str(error))
    if result.error and result.error.code in ("invalid-input", "input-too-large") and not result.attempts:
        return await tool(visit, result.error.message)
    if not result.finished:
        await visit.bus.wait(result.call_id, 1, until="parked")
    if not result.replayed:
        return visit.go_to(f"/calls/{result.call_id}")
    again = Link("Make another call like it", f"/tools/{name}?like={result.call_id}")
    call = (await visit.bus.history(result.call_id)).call
    text = "This call had been made before, so the tool did not run again."
    return visit.go_to(f"/calls/{result.call_id}", Notice(text, False, call, [again]))


def _key(form_id: str, name: str, input: str) -> str:
    data = input.encode()
    # The bus refuses what is not JSON, and says why.
    with suppress(InputProblem):
        data = canonical(parse_json(data or b"{}", 100))
    return hashlib.sha256(f"{form_id} {name} ".encode() + data).hexdigest()[:24]


def _blank_input(spec: ToolSpec) -> str:
    def blank(field: Any) -> Any:
        if not isinstance(field, dict):
            return None
        return field["enum"][0] if field.get("enum") else _BLANKS.get(str(field.get("type")), "")

    fields = spec.input_schema.get("properties", {})
    # Its schema requires nothing, since `messages` would do as well.
    wanted = ["prompt"] if spec.name == TEXT else spec.input_schema.get("required", ())
    return json.dumps({name: blank(fields.get(name)) for name in wanted}, indent=2)
