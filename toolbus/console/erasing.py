"""Erasing a principal: naming them, confirming, and saying what went."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from toolbus.console.notice import Link, Notice
from toolbus.console.visit import Visit, checked
from toolbus_contracts.erasure import Erase

_COUNTED = 1000
_MAX_LINKS = 10


async def confirm(visit: Visit) -> Response:
    """Ask whom to erase, and then show what would go."""
    app, principal = visit.argument("app"), visit.argument("principal")
    calls = await visit.bus.calls(app=app, principal=principal, limit=_COUNTED) if app and principal else None
    return await visit.page("erase.html", app=app or "", principal=principal or "", calls=calls, counted=_COUNTED)


async def erase(visit: Visit) -> Response:
    """The names come in the address, since a form's field would change a line break in them."""
    app, principal = visit.argument("app"), visit.argument("principal")
    if not (app and principal and "confirmed" in visit.form):
        raise HTTPException(400, "Nothing was erased. Name an app and a principal, and confirm.")
    request = checked(Erase, {"app": app, "principal": principal, "by": visit.visitor.name})
    erasure = await visit.bus.erase(principal=request.principal, by=request.by, app=request.app)
    # It leaves out the name, which no page may show from now on.
    text = f"Erased calls: {erasure.calls:,}. Erased artifacts: {erasure.artifacts:,}."
    if erasure.unfinished:
        text += f" Cancelled, and erased when they end: {len(erasure.unfinished):,}."
    if erasure.unknown:
        text += f" Unknown, and erased when they are resolved: {len(erasure.unknown):,}."
    links = [Link(f"Resolve {each}", f"/calls/{each}") for each in erasure.unknown[:_MAX_LINKS]]
    done = bool(erasure.calls or erasure.artifacts or erasure.unfinished or erasure.unknown)
    return visit.go_to("/erase", Notice(text if done else "The bus held nothing of this principal.", done, links=links))
