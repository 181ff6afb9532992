"""The console's routes, its sign-in and its web server."""

import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from toolbus.console import actions, call_page, erasing, lists, pages, tool_page
from toolbus.console.access import LIFETIME, Access, same_secret
from toolbus.console.guard import Guard
from toolbus.console.rendering import query
from toolbus.console.roots import Roots, new_root
from toolbus.console.visit import Visit, html, own_path, path_of, read_form
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.http import serve_on
from toolbus_contracts.artifacts import ArtifactNotFound
from toolbus_contracts.errors import BusUnavailable, CallNotFound, ConfigError, ToolbusError

log = logging.getLogger("toolbus.console")

# The largest input, with every byte percent-encoded.
_MAX_FORM_BYTES = 2400 * 1024
_MAX_SIGN_IN_BYTES = 16 * 1024
_COOKIE = "toolbus"
_REMOVED = (
    "The bus no longer accepts the credentials that you signed in with: that operator has been removed, or has a new "
    "password or key. Sign in with those of a current operator."
)

Handler = Callable[[Visit], Awaitable[Response]]

_PAGES: dict[str, Handler] = {
    "/": pages.overview,
    "/approvals": lists.approvals,
    "/unknown": lists.unknown,
    "/flows": lists.flows,
    "/calls": lists.calls,
    "/calls/{call_id}": call_page.call,
    "/calls/{call_id}/change": call_page.change,
    "/session": lists.session,
    "/limits": pages.limits,
    "/erase": erasing.confirm,
    "/tools": pages.tools,
    "/tools/{tool}": tool_page.tool,
    "/models": pages.models,
    "/artifacts/{artifact}": pages.artifact,
    "/workers": pages.workers,
}
_FORMS: dict[str, Handler] = {
    "/calls/{call_id}/approve": actions.approve,
    "/calls/{call_id}/change": call_page.change,
    "/calls/{call_id}/deny": actions.deny,
    "/calls/{call_id}/cancel": actions.cancel,
    "/calls/{call_id}/resolve": actions.resolve,
    "/calls/{call_id}/answer": actions.answer,
    "/calls/{call_id}/resume": actions.resume,
    "/redeliver": actions.redeliver,
    "/erase": erasing.erase,
    "/tools/{tool}": tool_page.try_tool,
}


class _SignedIn:
    """A route for operators. The visitor's connection lasts until the response is sent, as a download needs."""

    def __init__(self, access: Access, handle: Handler) -> None:
        self._access = access
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            response = await self._respond(Request(scope, receive), stack)
            await response(scope, receive, send)

    async def _respond(self, request: Request, stack: AsyncExitStack) -> Response:
        visitor = self._access.find(request.cookies.get(_COOKIE, ""), request.scope["root"])
        if visitor is None:
            return _turn_away(request, removed=False)
        request.state.visitor = visitor
        form = await _signed_form(request, visitor.form_token) if request.method == "POST" else {}
        try:
            bus = await stack.enter_async_context(self._access.bus_of(visitor))
        except ConfigError as error:
            log.warning("The operator %s is signed out. %s", visitor.name, error)
            self._access.sign_out(visitor)
            request.state.visitor = None
            return _turn_away(request, removed=True)
        return await self._handle(Visit(request, visitor, self._access, bus, form))


def _turn_away(request: Request, *, removed: bool) -> Response:
    if request.method == "POST":
        raise HTTPException(403, f"You are not signed in, so nothing was done. {_REMOVED if removed else ''}")
    return RedirectResponse("/sign-in" + query({"next": path_of(request), "removed": "yes" if removed else None}), 303)


async def _signed_form(request: Request, token: str) -> dict[str, str]:
    form = await read_form(request, _MAX_FORM_BYTES)
    if not same_secret(form.get("token", ""), token):
        raise HTTPException(403, "That form is out of date, so nothing was done. Load its page again.")
    return form


class Console:
    """The web application. `origin` is where browsers reach it, if that is not where it listens."""

    def __init__(self, access: Access, origin: str | None) -> None:
        self._access = access
        self._origin = origin

    def app(self) -> ASGIApp:
        """Every route, behind the guard."""
        routes = [
            *(Route(path, _SignedIn(self._access, handle), methods=["GET"]) for path, handle in _PAGES.items()),
            *(Route(path, _SignedIn(self._access, handle), methods=["POST"]) for path, handle in _FORMS.items()),
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            Route("/sign-out", self._sign_out, methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ]
        failures = {HTTPException: _explain, ToolbusError: _explain}
        return Guard(Roots(Starlette(routes=routes, exception_handlers=failures)), self._origin)

    async def _sign_in(self, request: Request) -> Response:
        wanted = own_path(request.query_params.get("next"), "/")
        form = await read_form(request, _MAX_SIGN_IN_BYTES) if request.method == "POST" else {}
        name, credentials = form.get("name", "").strip(), None
        problem = _REMOVED if "removed" in request.query_params else ""
        if "key" in form:
            try:
                credentials = await self._access.check_key(name, form["key"].removeprefix("\ufeff"))
                problem = "That is not the key of an operator of this name."
            except ConfigError as error:
                problem = str(error)
        elif request.method == "POST":
            credentials = await self._access.check_password(name, form.get("password", "").strip())
            problem = "That is not the name and password of an operator."
        elif token := request.query_params.get("token"):
            credentials = self._access.check_link(token)
            problem = "That link is not valid. The console prints a new one each time that it starts."
        if credentials is not None:
            return self._welcome(request, credentials, wanted)
        if problem:
            log.warning("A sign-in to the console failed.")
        values = {"problem": problem, "name": name, "next": wanted, "has_link": self._access.has_link}
        return await html("sign_in.html", 403 if problem else 200, by_key="key" in form, **values)

    def _welcome(self, request: Request, credentials: Credentials, wanted: str) -> Response:
        secure = (self._origin or "").startswith("https:")
        # A secure cookie goes only to servers that hold the host's certificate, so its paths can be plain.
        plain = self._origin == f"https://{request.headers['host'].lower()}"
        visitor = self._access.admit(credentials, "" if plain else new_root())
        log.info("The operator %s signed in to the console.", visitor.name)
        response = RedirectResponse(visitor.root + wanted, 303)
        response.set_cookie(
            _COOKIE, visitor.cookie, LIFETIME, path=visitor.root or "/", httponly=True, samesite="lax", secure=secure
        )
        return response

    async def _sign_out(self, request: Request) -> Response:
        """It needs no bus, so it works while that is down."""
        if visitor := self._access.find(request.cookies.get(_COOKIE, ""), request.scope["root"]):
            await _signed_form(request, visitor.form_token)
            self._access.sign_out(visitor)
        return RedirectResponse("/sign-in", 303)


async def _explain(request: Request, error: Exception) -> Response:
    code, problem = 409, str(error)
    if isinstance(error, HTTPException):
        code, problem = error.status_code, error.detail
    elif isinstance(error, CallNotFound | ArtifactNotFound):
        code = 404
    elif isinstance(error, BusUnavailable):
        code = 503
    if code == 503 and request.method == "POST":
        problem += " What you sent may still take effect. Reload this page to send it again, which is safe."
    visitor = getattr(request.state, "visitor", None)
    values = {"visitor": visitor, "root": request.scope["root"], "call_id": request.path_params.get("call_id")}
    recovers = code == 503 and request.method == "GET"
    return await html(
        "problem.html", code, problem=problem, http_code=code, recovers=recovers, status=None, notice=None, **values
    )


def serving(listener: socket.socket, access: Access, origin: str | None) -> AbstractAsyncContextManager[None]:
    """Serve the console on a socket that already listens."""
    return serve_on(Console(access, origin).app(), listener, grace=2)
