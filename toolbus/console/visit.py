"""One request, and the ways to answer it."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from toolbus.console.access import Access, Visitor
from toolbus.console.rendering import render
from toolbus_actors.client.bus import Bus


@dataclass
class Visit:
    """A request from an operator who is signed in. `bus` is the console's own, and only for reading."""

    request: Request
    visitor: Visitor
    access: Access
    bus: Bus
    form: dict[str, str] = field(default_factory=dict)

    def argument(self, name: str) -> str | None:
        value = self.request.path_params.get(name) or self.request.query_params.get(name)
        if value and len(value) > 512:
            raise HTTPException(400, f"The {name} has at most 512 characters.")
        return value or None

    async def page(self, template: str, code: int = 200, /, **values: Any) -> Response:
        notice = ""
        if "x-refresh" not in self.request.headers:
            notice, self.visitor.notice = self.visitor.notice, ""
        if "status" not in values:
            values["status"] = await self.bus.status()
        return await html(template, code, visitor=self.visitor, notice=notice, **values)

    def go_to(self, path: str, notice: str = "") -> Response:
        self.visitor.notice = notice
        return RedirectResponse(path, 303)


async def html(template: str, code: int, **values: Any) -> Response:
    # A large input takes a while, and `toolbus dev` runs the bus on this loop.
    return HTMLResponse(await anyio.to_thread.run_sync(render, template, values), code)


async def read_form(request: Request, max_bytes: int) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(413, f"This form holds at most {max_bytes:,} bytes.")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=20))
    except ValueError:
        raise HTTPException(400, "That is not a form of this console.") from None
