"""The bridge: an ASGI app for browsers, and to the bus both an app and the worker of the tools that run in pages."""

import re
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from toolbus_actors.client.bus import connect
from toolbus_actors.runtime.credentials import Credentials, load_credentials
from toolbus_actors.runtime.link import Link, open_link
from toolbus_actors.runtime.tasks import running
from toolbus_actors.worker.context import Context
from toolbus_actors.worker.worker import Worker
from toolbus_bridge import http, openapi
from toolbus_bridge.api import OPERATIONS, Operation, Visit
from toolbus_bridge.catalog import Catalog
from toolbus_bridge.chat import Chat, Services
from toolbus_bridge.endpoint import ChatEndpoint
from toolbus_bridge.errors import BridgeError, Incident, Incidents, OnError, log
from toolbus_bridge.host import when_uvicorn_stops
from toolbus_bridge.limits import Limits, OpenStreams, Rate
from toolbus_bridge.messages import ChatRequest, Health
from toolbus_bridge.streams import KEEP_ALIVE_HEADER, RUN_HEADER, TURN_HEADER, EventStream
from toolbus_bridge.tabs import Tabs
from toolbus_bridge.tokens import Grant, Tokens
from toolbus_contracts.errors import BusUnavailable, ConfigError, ToolError
from toolbus_contracts.settings import Settings
from toolbus_contracts.work import MAX_CONCURRENCY

CredentialsSource = Credentials | str | Path | None

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*A-Z]+")


@dataclass(frozen=True)
class _Serving:
    services: Services
    link: Link
    tabs: Tabs


class Bridge:
    """Run it with `toolbus bridge`, or mount it in an app whose lifespan holds `serve()`. Run any number of copies.

    `secret` is by default TOOLBUS_BRIDGE_SECRET. `origins` are the other origins whose pages may use it.
    `on_error` gets each failure's raw cause, which is otherwise logged.
    """

    def __init__(
        self,
        catalog: Catalog,
        *,
        chat: ChatEndpoint | None = None,
        secret: str | bytes | None = None,
        origins: Iterable[str] = (),
        on_error: OnError | None = None,
        limits: Limits | None = None,
        name: str | None = None,
    ) -> None:
        self.catalog = catalog
        self.tokens = Tokens(secret)
        self.limits = limits = limits or Limits()
        self._name = name
        self._endpoint = chat
        self._incidents = Incidents(on_error)
        self._requests, self._turns = Rate(limits.requests_per_minute), Rate(limits.turns_per_minute)
        self._streams = OpenStreams(limits)
        self._serving: _Serving | None = None
        routes = [Route(each.path, _App(partial(self._respond, each)), methods=[each.method]) for each in OPERATIONS]
        routes += [Route("/health", self._health), Route("/openapi.json", _openapi), Route("/web/{file}", _web)]
        self._app = Starlette(
            routes=routes, middleware=_cors(origins), lifespan=self.lifespan, exception_handlers={404: _not_found}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _app: object) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=bridge.lifespan)`: a mounted app's own lifespan is never run."""
        async with self.serve():
            yield

    @asynccontextmanager
    async def serve(
        self,
        url: str | None = None,
        creds: CredentialsSource = None,
        *,
        worker_creds: CredentialsSource = None,
        settings: Settings | None = None,
    ) -> AsyncIterator[None]:
        """Join the bus for the length of the block. A bridge's credentials serve as `worker_creds` too."""
        if self._serving:
            raise ConfigError("This bridge is already serving. Make another Bridge for another copy.")
        as_app = load_credentials("app", url, creds)
        as_worker = as_app if as_app.worker and not worker_creds else load_credentials("worker", url, worker_creds)
        if as_worker.worker is None:
            raise ConfigError(f"{as_worker.user!r} is not a bridge's user. Make one with `toolbus init --bridge`.")
        name = self._name or ("bridge" if as_worker.worker == "*" else as_worker.worker)
        async with AsyncExitStack() as stack:
            bus = await stack.enter_async_context(connect(url, as_app, settings=settings))
            link = await stack.enter_async_context(open_link(as_worker, f"bridge {name}", []))
            tabs = await stack.enter_async_context(Tabs(link, name, self.limits, self._incidents).listening())
            services = Services(bus, self.catalog, self.tokens, self.limits, self._incidents, name)
            if (worker := self._worker(services, as_app.app, tabs)).tools:
                serving = worker.serve(url, as_worker, settings=settings, drain=self.limits.tab_lease)
                await stack.enter_async_context(serving)
            await stack.enter_async_context(running(when_uvicorn_stops, self.end_streams))
            self._serving = _Serving(services, link, tabs)
            try:
                yield
            finally:
                self.end_streams()
                tabs.stop_offering()
                self._serving = None

    def end_streams(self) -> None:
        """End the event streams, so that a server that is stopping need not wait for them. Pages resume elsewhere."""
        if self._serving:
            self._serving.services.closing.set()

    def chat(self, id: str, *, principal: str, claims: Mapping[str, Any] | None = None) -> Chat:
        """A chat, for a backend that runs its own model loop."""
        return Chat(self._running().services, Grant(principal, id, dict(claims or {}), True, time.time()))

    def _worker(self, services: Services, app: str | None, tabs: Tabs) -> Worker:
        def chat_of(context: Context) -> Chat:
            # A turn makes its calls with this bridge's credentials, which no other app may borrow.
            if context.app != app:
                raise ToolError("Only the bridge's own app may call this tool.", code="forbidden")
            return Chat(services, Grant(context.principal, context.session, context.claims, True, time.time()))

        places = self.limits.browser_calls + (self.limits.running_turns if self._endpoint else 0)
        worker = Worker(services.name, concurrency=min(places, MAX_CONCURRENCY))
        worker.tools.update(self.catalog.own.tools)
        if self._endpoint:
            self._endpoint.add_tools(worker, chat_of)
        for entry in self.catalog.entries.values():
            if entry.runs == "browser":
                worker.add_tool(
                    partial(tabs.run, repeatable=entry.effect == "read" or entry.idempotent),
                    name=entry.bus_tool,
                    description=entry.description or "",
                    effect=entry.effect,
                    input_schema=entry.input_schema or {},
                    output_schema=entry.output_schema,
                    idempotent=entry.idempotent,
                    timeout=entry.timeout,
                )
        return worker

    def _running(self) -> _Serving:
        if self._serving is None:
            log.error("The bridge is not serving. Give the app that mounts it `lifespan=bridge.lifespan`.")
            raise BridgeError("bus-unavailable")
        return self._serving

    async def _respond(self, operation: Operation, scope: Scope, receive: Receive, send: Send) -> None:
        request, grant, streaming = Request(scope, receive), None, False
        try:
            grant = self.tokens.verify(http.bearer_token(request))
            self._requests.spend(grant.principal)
            if operation.body is ChatRequest:
                self._turns.spend(grant.principal)
            serving = self._running()
            chat = Chat(serving.services, grant)
            visit = Visit(request, chat, serving.tabs, self._endpoint)
            if operation.answer is EventStream:
                with self._streams.hold(grant.principal):
                    if stream := await self._handle(operation, visit):
                        streaming = True
                        await stream.serve(receive, send, self.limits.keep_alive)
                response = Response(status_code=204, headers={"cache-control": "no-store"})
            else:
                response = http.answer(await self._handle(operation, visit))
        except ClientDisconnect:
            return
        except Exception as error:
            response = http.refusal(await self._explain(error, grant))
        if not streaming:
            await response(scope, receive, send)

    async def _handle(self, operation: Operation, visit: Visit) -> Any:
        if operation.body is None:
            return await operation.handler(visit)
        limits = self.limits
        max_bytes = limits.chat_body_bytes if operation.body in http.TRANSCRIPTS else limits.body_bytes
        body = await http.read_body(visit.request, operation.body, max_bytes, limits.body_wait)
        return await operation.handler(visit, body)

    async def _explain(self, error: Exception, grant: Grant | None) -> BridgeError:
        if isinstance(error, BridgeError):
            safe, cause = error, error.__cause__
        else:
            safe, cause = (
                BridgeError("bus-unavailable" if isinstance(error, BusUnavailable) else "internal-error"),
                error,
            )
        if cause:
            who = (grant.principal, grant.chat) if grant else (None, None)
            await self._incidents.report(Incident(safe.code, cause, *who))
        return safe

    async def _health(self, _request: Request) -> Response:
        if self._serving and self._serving.link.connected:
            return http.answer(Health(status="ok"))
        return http.refusal(BridgeError("bus-unavailable"))


class _App:
    """Starlette takes a function for a handler of requests, and any other callable for an ASGI app."""

    def __init__(self, respond: Any) -> None:
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def _cors(origins: Iterable[str]) -> list[Middleware]:
    allowed = [origins] if isinstance(origins, str) else list(origins)
    for origin in allowed:
        if not _ORIGIN.fullmatch(origin):
            raise ConfigError(f"{origin!r} is not an origin. Name each in full, such as 'https://shop.example'.")
    headers = ["authorization", "last-event-id", "user-agent"]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=allowed,
        allow_methods=["GET", "POST"],
        allow_headers=headers,
        expose_headers=[TURN_HEADER, RUN_HEADER, KEEP_ALIVE_HEADER],
    )
    return [cors] if allowed else []


@cache
def _web_files() -> dict[str, bytes]:
    # A wheel has the module inside this package. A checkout, and so an editable install, has it in the npm package.
    package = Path(__file__).parent
    folder = package / "web" if (package / "web").is_dir() else package.parent / "web" / "src"
    return {file.name: file.read_bytes() for file in folder.glob("*.js")}


async def _web(request: Request) -> Response:
    if (source := _web_files().get(request.path_params["file"])) is None:
        return http.refusal(BridgeError("not-found"))
    headers = {"cache-control": "no-cache", "x-content-type-options": "nosniff"}
    return Response(source, media_type="text/javascript", headers=headers)


_document = cache(openapi.document)


async def _openapi(_request: Request) -> Response:
    return http.answer(_document())


async def _not_found(_request: Request, _error: Exception) -> Response:
    return http.refusal(BridgeError("not-found"))
