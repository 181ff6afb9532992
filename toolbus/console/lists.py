"""The pages that list calls: those that wait for a person, a search, and one session's story."""

from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, get_args
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolbus.console.conversation import Conversation
from toolbus.console.story import Story, read_stories
from toolbus.console.surroundings import read_surroundings
from toolbus.console.visit import Visit, checked
from toolbus_contracts.errors import CallNotFound, State
from toolbus_contracts.queries import CallSummary, ListCalls

_LIST_PAGE = 50
_INBOX_PAGE = 20
_SESSION_PAGE = 100
# These match a whole value.
_EXACT = {
    "app": "App",
    "principal": "Principal",
    "session": "Session",
    "tool": "Tool",
    "once": "Business id",
    "lane": "Lane",
    "parent": "Flow's call id",
}


async def _one_page(visit: Visit, size: int, **filters: Any) -> tuple[list[CallSummary], str | None]:
    """The calls, and the cursor of the next page."""
    request = checked(ListCalls, filters | {"before": visit.argument("before")})
    found = await visit.bus.calls(**filters, before=request.before, limit=size + 1)
    return found[:size], found[size - 1].cursor if len(found) > size else None


async def _inbox(visit: Visit, template: str, state: State, order: str) -> Response:
    listed, more = await _one_page(visit, _INBOX_PAGE, state=state, order=order)
    if not listed and visit.argument("before"):
        # The last page has been worked through. What is left is on the first.
        notice = visit.visitor.notice
        return visit.go_to(visit.request.url.path, notice and notice._replace(rank=None))
    stories = await read_stories(visit.bus, [each.call_id for each in listed])
    stories = [each for each in stories if each.call.state == state]
    around = await read_surroundings(visit.bus, stories)
    return await visit.page(template, stories=stories, around=around, more=more, paged=bool(visit.argument("before")))


async def approvals(visit: Visit) -> Response:
    """Parked calls, the nearest to expiry first."""
    return await _inbox(visit, "approvals.html", "awaiting-approval", "expiry")


async def unknown(visit: Visit) -> Response:
    """Calls whose end nobody saw."""
    return await _inbox(visit, "unknown.html", "unknown", "newest")


async def flows(visit: Visit) -> Response:
    """Paused flows with their errors, or waiting ones with what they wait for."""
    state = "waiting" if visit.argument("state") == "waiting" else "paused"
    listed, more = await _one_page(visit, _INBOX_PAGE, state=state)
    found = []
    for call in listed:
        with suppress(CallNotFound):
            found.append((call, await visit.bus.wait(call.call_id, 0)))
    return await visit.page("flows.html", flows=found, state=state, more=more)


async def calls(visit: Visit) -> Response:
    """Find calls by words, state, days and exact values."""
    if call_id := (visit.argument("id") or "").strip():
        return visit.go_to(f"/calls/{quote(call_id.lower(), safe='')}")
    filters = {name: visit.argument(name) for name in ("search", "state", *_EXACT)}
    days = {name: visit.argument(name) for name in ("from", "from_zone", "to", "to_zone")}
    since, until = _midnight(days["from"], days["from_zone"], 0), _midnight(days["to"], days["to_zone"], 1)
    listed, older = await _one_page(visit, _LIST_PAGE, **filters, since=since, until=until)
    values = {"filters": filters | days, "exact": _EXACT, "states": get_args(State)}
    return await visit.page("calls.html", calls=listed, older=older, paged=bool(visit.argument("before")), **values)


def _midnight(day: str | None, zone: str | None, days_later: int) -> float | None:
    """`zone` is the reader's distance from UTC at that midnight, in minutes. The page's script fills it in."""
    if day is None:
        return None
    try:
        start = datetime.combine(date.fromisoformat(day), time(), timezone(timedelta(minutes=int(zone or 0))))
    except (ValueError, OverflowError):
        raise HTTPException(400, "This address has a bad date. Write one as 2030-01-31.") from None
    return start.timestamp() + 86_400 * days_later


async def session(visit: Visit) -> Response:
    """One chat's calls, oldest first. Two apps or principals may use one session id, so it takes all three names."""
    names = {name: visit.argument(name) for name in ("app", "principal", "session")}
    if not all(names.values()):
        raise HTTPException(400, "A session's address names its app, its principal and its id.")
    listed, older = await _one_page(visit, _SESSION_PAGE, **names)
    stories = await read_stories(visit.bus, [each.call_id for each in reversed(listed)])
    paged = bool(visit.argument("before"))
    conversation = Conversation(stories, partial=paged or older is not None)
    values = {"names": names, "events": _in_order(stories), "conversation": conversation}
    return await visit.page("session.html", older=older, paged=paged, **values)


def _in_order(stories: list[Story]) -> list[tuple[float, str, Story]]:
    """A flow comes twice, since its steps lie between its start and its end."""
    events = []
    for story in stories:
        events.append((story.call.created_at, "start" if story.is_flow else "call", story))
        if story.is_flow and story.call.finished_at:
            events.append((story.call.finished_at, "end", story))
    return sorted(events, key=lambda event: event[0])
