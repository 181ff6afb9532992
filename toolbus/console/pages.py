"""The pages about the bus as a whole, and an artifact's download. None of them changes anything."""

import mimetypes
from typing import Any, get_args

from starlette.responses import Response, StreamingResponse

from toolbus.console.plots import Plots
from toolbus.console.visit import Visit, checked
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.queries import MOST_COUNTS, Period, ReadActivity

PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_HARMLESS_EXTENSIONS = (".txt", ".json", ".pdf", ".wav", ".mp3", ".flac", ".opus", ".vtt", ".srt", ".mp4")
_FULLEST_COUNTS = 5


async def plots_of(visit: Visit, tool: str | None) -> dict[str, Any]:
    """What plots.html needs, for one tool or for all."""
    period = checked(ReadActivity, {"period": visit.argument("period") or "15m"}).period
    return {"plots": Plots(await visit.bus.activity(period, tool=tool)), "period": period, "periods": get_args(Period)}


async def overview(visit: Visit) -> Response:
    """What waits, the plots, and the latest calls."""
    unserved = [info for info in await visit.bus.tools() if info.queued and not info.copies]
    latest = await visit.bus.calls(limit=8)
    return await visit.page("overview.html", calls=latest, unserved=unserved, **await plots_of(visit, None))


async def limits(visit: Visit) -> Response:
    """Each limit with its fullest counts, or one limit with many."""
    name = visit.argument("name")
    top = MOST_COUNTS if name else _FULLEST_COUNTS
    return await visit.page("limits.html", limits=await visit.bus.limits(name, top=top), name=name, top=top)


async def artifact(visit: Visit) -> Response:
    """A tool chose its bytes and type, so a browser may show it only if it is a plain picture."""
    found = await visit.bus.artifacts.info(visit.argument("artifact") or "")
    picture = found.media_type in PICTURES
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
    """The catalog, with each tool's queue."""
    return await visit.page("tools.html", tools=await visit.bus.tools())


async def models(visit: Visit) -> Response:
    """Live models and their health."""
    return await visit.page("models.html", models=await visit.bus.models())


async def workers(visit: Visit) -> Response:
    """Workers, event handlers and the store."""
    status = await visit.bus.status()
    known = {info.worker for info in await visit.bus.tools() if info.spec.name not in CAPABILITIES}
    absent = known - {each.worker for each in status.workers}
    return await visit.page("workers.html", status=status, absent=sorted(absent))
