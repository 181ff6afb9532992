"""The console's routes, its sign-in and its web server."""

import hashlib
import logging
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from toolbus.console import actions, pages
from toolbus.console.access import LIFETIME, Access, Visitor, same_secret
from toolbus.console.guard import Guard
from toolbus.console.visit import Visit, html, read_form
from toolbus_actors.client.bus import Bus
from toolbus_actors.runtime.http import serve_on
from toolbus_contracts.artifacts import ArtifactNotFound
from toolbus_contracts.errors import BusUnavailable, CallNotFound, ToolbusError

log = logging.getLogger("toolbus.console")

# The largest input, with every byte percent-encoded.
_MAX_FORM_BYTES = 2400 * 1024
_MAX_SIGN_IN_BYTES = 16 * 1024
_OWN_PATH = re.compile(r"/([a-z][!-~]*)?")

Handler = Callable[[Visit], Awaitable[Response]]

_PAGES: dict[str, Handler] = {
    "/": pages.overview,
    "/approvals": pages.approvals,
    "/unknown": pages.unknown,
    "/calls": pages.calls,
    "/calls/{call_id}": pages.call,
    "/tools": pages.tools,
    "/tools/{tool}": pages.tool,
    "/models": pages.models,
    "/artifacts/{artifact}": pages.artifact,
    "/workers": pages.workers,
}
_FORMS: dict[str, Handler] = {
    "/calls/{call_id}/approve": actions.approve,
    "/calls/{call_id}/deny": actions.deny,
    "/calls/{call_id}/cancel": actions.cancel,
    "/calls/{call_id}/resolve": actions.resolve,
    "/tools/{tool}": actions.try_tool,
    "/sign-out": actions.sign_out,
}


class Console:
    def __init__(self, bus: Bus, access: Access, origin: str | None) -> None:
        self._bus = bus
        self._access = access
        self._origin = origin

    def app(self) -> ASGIApp:
        routes = [
            *(Route(path, self._signed_in(handle)) for path, handle in _PAGES.items()),
            *(Route(path, self._signed_in(handle), methods=["POST"]) for path, handle in _FORMS.items()),
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ]
        failures = {HTTPException: _explain, ToolbusError: _explain}
        return Guard(Starlette(routes=routes, exception_handlers=failures), self._origin)

    def _cookie_name(self, request: Request) -> str:
        # Browsers share cookies between a host's ports, and each port may have a console.
        return "toolbus-" + hashlib.sha256(request.headers["host"].encode()).hexdigest()[:8]

    def _signed_in(self, handle: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            visitor = await self._access.find(request.cookies.get(self._cookie_name(request), ""))
            if visitor is None and request.method == "POST":
                raise HTTPException(403, "You are not signed in, so nothing was done.")
            if visitor is None:
                wanted = request.url.path + (f"?{request.url.query}" if request.url.query else "")
                return RedirectResponse("/sign-in" + ("" if wanted == "/" else f"?{urlencode({'next': wanted})}"), 303)
            request.state.visitor = visitor
            visit = Visit(request, visitor, self._access, self._bus)
            if request.method == "POST":
                visit.form = await read_form(request, _MAX_FORM_BYTES)
                if not same_secret(visit.form.get("token", ""), visitor.form_token):
                    raise HTTPException(403, "That form is out of date, so nothing was done. Load its page again.")
            return await handle(visit)

        return endpoint

    async def _sign_in(self, request: Request) -> Response:
        wanted = request.query_params.get("next", "")
        wanted = wanted if _OWN_PATH.fullmatch(wanted) else "/"
        visitor, name, problem = None, "", ""
        if request.method == "POST":
            form = await read_form(request, _MAX_SIGN_IN_BYTES)
            name = form.get("name", "").strip()
            visitor = await self._access.sign_in(name, form.get("password", "").strip())
            problem = "That is not the name and password of an operator."
        elif token := request.query_params.get("token"):
            visitor = self._access.sign_in_by_link(token)
            problem = "That link is not valid. The console prints a new one each time that it starts."
        if visitor is not None:
            return self._welcome(request, visitor, wanted)
        if problem:
            log.warning("A sign-in to the console failed.")
        values = {"problem": problem, "name": name, "next": wanted, "has_link": self._access.has_link}
        return await html("sign_in.html", 403 if problem else 200, **values)

    def _welcome(self, request: Request, visitor: Visitor, wanted: str) -> Response:
        log.info("The operator %s signed in to the console.", visitor.name)
        response = RedirectResponse(wanted, 303)
        secure = (self._origin or "").startswith("https:")
        response.set_cookie(
            self._cookie_name(request), visitor.cookie, LIFETIME, httponly=True, samesite="lax", secure=secure
        )
        return response


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code, problem = error.status_code, error.detail
    else:
        code = (
            404
            if isinstance(error, CallNotFound | ArtifactNotFound)
            else 503
            if isinstance(error, BusUnavailable)
            else 409
        )
        problem = str(error)
    if code == 503 and request.method == "POST":
        problem += " What you sent may still take effect. Reload this page to send it again, which is safe."
    visitor = getattr(request.state, "visitor", None)
    values = {"visitor": visitor, "call_id": request.path_params.get("call_id"), "status": None, "notice": ""}
    return await html("problem.html", code, problem=problem, http_code=code, **values)


def serving(listener: socket.socket, bus: Bus, access: Access, origin: str | None) -> AbstractAsyncContextManager[None]:
    return serve_on(Console(bus, access, origin).app(), listener, grace=2)
