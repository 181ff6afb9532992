"""One call's page, and the page on which an approver changes its input."""

from contextlib import suppress
from typing import Annotated

import anyio
import anyio.to_thread
import msgspec
from starlette.responses import Response

from toolbus.console.conversation import TEXT, read_conversation
from toolbus.console.difference import Difference, indented
from toolbus.console.flow_view import INNER_STEPS, STEPS_ON_A_PAGE, read_flow
from toolbus.console.pages import PICTURES
from toolbus.console.questions import Question
from toolbus.console.story import Story
from toolbus.console.surroundings import read_surroundings
from toolbus.console.visit import Visit, checked
from toolbus.flow_tree import is_flow
from toolbus_contracts.artifacts import Artifact, ArtifactNotFound
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.inputs import InputProblem, canonical, parse_input
from toolbus_contracts.settings import KIB

_MAX_ARTIFACTS = 32


class _Arguments(msgspec.Struct):
    step: Annotated[int, msgspec.Meta(ge=0)] | None = None


async def call(visit: Visit, problem: str = "") -> Response:
    """With a `problem`, its forms hold what was sent."""
    bus, history = visit.bus, await visit.bus.history(visit.call_id)
    story, step = Story(history), checked(_Arguments, {"step": visit.argument("step")}).step
    flow = await read_flow(bus, history, step) if is_flow(history) else None
    conversation = flow.conversation if flow else None
    if story.call.tool == TEXT and story.accepted:
        conversation = await read_conversation(bus, story)
    return await visit.page(
        "call.html",
        409 if problem else 200,
        problem=problem,
        form=visit.form,
        story=story,
        around=await read_surroundings(bus, [story]),
        flow=flow,
        step=step,
        back=visit.form.get("back") or visit.argument("back") or "",
        questions=[Question(each) for each in flow.waits if each.prompt] if flow else [],
        steps_on_a_page=STEPS_ON_A_PAGE,
        inner_steps=INNER_STEPS,
        conversation=conversation,
        pictures=PICTURES,
        artifacts=await _describe(visit, story.artifacts[:_MAX_ARTIFACTS]),
    )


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


async def change(visit: Visit, problem: str = "") -> Response:
    """First a field with the input, and then the difference. Only that second view has the button that approves."""
    story = Story(await visit.bus.history(visit.call_id))
    if story.call.state != "awaiting-approval" or story.accepted is None:
        return await call(visit, f"This call no longer waits for approval. Its state is {story.call.state}.")
    present, difference = bytes(story.accepted.input), None
    form = {"back": visit.argument("back") or "", "rank": visit.argument("rank") or "", **visit.form}
    form["input"] = visit.typed("input") or indented(present)
    if "review" in form:
        try:
            difference = await anyio.to_thread.run_sync(_compare, present, form["input"].encode())
        except InputProblem as error:
            problem = str(error)
    values = {"story": story, "around": await read_surroundings(visit.bus, [story]), "difference": difference}
    return await visit.page("change.html", 409 if problem else 200, problem=problem, form=form, **values)


def _compare(*inputs: bytes) -> Difference:
    """In the form that the bus gives an input, so that another order of keys or spelling of a text is no change."""
    return Difference(*(canonical(parse_input(each, 2400 * KIB, 100)) for each in inputs))
