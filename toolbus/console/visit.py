"""One request, and the ways to answer it."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import anyio.to_thread
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from toolbus.console.access import Access, Visitor
from toolbus.console.notice import Notice
from toolbus.console.rendering import render
from toolbus_actors.client.bus import Bus

T = TypeVar("T")

_OWN_PATH = re.compile(r"/([a-z][!-~]*)?")
_MAX_FIELDS = 100


@dataclass
class Visit:
    """A request from an operator who is signed in. `bus` is connected with that operator's credentials."""

    request: Request
    visitor: Visitor
    access: Access
    bus: Bus
    form: dict[str, str] = field(default_factory=dict)

    def argument(self, name: str) -> str | None:
        """A part of the path, or of the query."""
        value = self.request.path_params.get(name) or self.request.query_params.get(name)
        if value and len(value) > 512:
            raise HTTPException(400, f"The {name} has at most 512 characters.")
        return value or None

    @property
    def call_id(self) -> str:
        """Of the call that the path names."""
        return self.argument("call_id") or ""

    def typed(self, name: str) -> str:
        """A field that holds JSON. Pasted from a file, that may bring its byte order mark."""
        return self.form.get(name, "").removeprefix("\ufeff").strip()

    async def page(self, template: str, code: int = 200, /, **values: Any) -> Response:
        """Show a page, with the notice that waits for it."""
        if "status" not in values:
            values["status"] = await self.bus.status()
        notice = None
        if "x-refresh" not in self.request.headers:
            notice, self.visitor.notice = self.visitor.notice, None
        values |= {"visitor": self.visitor, "root": self.visitor.root, "here": path_of(self.request)}
        return await html(template, code, notice=notice, **values)

    def go_to(self, path: str, notice: Notice | None = None) -> Response:
        """Redirect. A notice takes the focus there, so that the keyboard and a screen reader go on from it."""
        self.visitor.notice = notice or self.visitor.notice
        return RedirectResponse(self.visitor.root + path + ("#notice" if notice else ""), 303)


def path_of(request: Request) -> str:
    """With its query, and without the sign-in's root."""
    return request.url.path + (f"?{request.url.query}" if request.url.query else "")


def own_path(path: str | None, otherwise: str) -> str:
    """A path that a browser sent, unless it could lead to another site."""
    return path if path and _OWN_PATH.fullmatch(path) else otherwise


def checked(kind: type[T], values: dict[str, Any]) -> T:
    """The arguments of an address as a request to the bus. Those that are empty are left out."""
    try:
        return msgspec.convert({name: value for name, value in values.items() if value}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"This address has a bad argument: {error}.") from None


async def html(template: str, code: int, **values: Any) -> Response:
    """Render in a thread: a large input takes a while, and `toolbus dev` runs the bus on this loop."""
    return HTMLResponse(await anyio.to_thread.run_sync(render, template, values), code)


async def read_form(request: Request, max_bytes: int) -> dict[str, str]:
    """The fields that are not empty."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(413, f"This form holds at most {max_bytes:,} bytes.")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELDS))
    except ValueError:
        raise HTTPException(400, "That is not a form of this console.") from None
