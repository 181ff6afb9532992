"""The host of the shop's page: it mounts a bridge, mints tokens and serves the files."""

import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs
from msgspec.json import decode
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

import toolbus
from toolbus.adapters.vercel import VercelChat
from toolbus.bridge import Bridge, serve_http
from toolbus.demo.shop import Shop
from toolbus.demo.web.script import ScriptedModel
from toolbus.demo.web.storefront import shop_catalog, stock, storefront_worker
from toolbus_actors.runtime.credentials import Credentials

if TYPE_CHECKING:
    from toolbus.cli.service import Service

_INSTRUCTIONS = (
    "You assist the owner of a small coffee shop. Your tools update the page beside this chat, and you do not see "
    "their data. Amounts are in cents. Answer in a sentence or two of plain text."
)
# The demo has one user. A real host knows the principal from its login, and checks that the chat is theirs.
_PRINCIPAL = "shopkeeper"


def shop_app(bridge: Bridge, model: str | None) -> Starlette:
    """The page and its bridge. `model` is the name that the page shows."""

    async def about(_request: Request) -> Response:
        return JSONResponse({"model": model}, headers={"cache-control": "no-store"})

    async def token(request: Request) -> Response:
        chat = request.path_params["chat"][:100]
        return PlainTextResponse(bridge.tokens.mint(principal=_PRINCIPAL, chat=chat))

    return Starlette(
        routes=[
            Route("/about", about),
            Route("/chats/{chat}/token", token, methods=["POST"]),
            Mount("/bridge", bridge),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
        ],
        # Keeps out a site whose own name has been pointed at this machine.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
    )


async def start_shop(service: "Service", port: int, model: str | None) -> str:
    """Variables that are meant for another bus have no effect here."""
    chat = VercelChat(model or ScriptedModel(), instructions=_INSTRUCTIONS)
    bridge = Bridge(shop_catalog(), chat=chat, secret=secrets.token_bytes(32))
    home = Path(service.stack.enter_context(tempfile.TemporaryDirectory(prefix="toolbus-demo-")))
    shop, folder, settings = Shop(home / "shop.db"), home / "bus", toolbus.Settings()
    stock(shop)
    await service.enter(toolbus.local(storefront_worker(shop), dir=folder, **structs.asdict(settings)))
    as_app, as_worker = (
        decode((folder / "creds" / f"dev-{role}.json").read_bytes(), type=Credentials) for role in ("app", "worker")
    )
    await service.enter(bridge.serve(as_app.urls[0], as_app, worker_creds=as_worker, settings=settings))
    address = await service.enter(serve_http(bridge, port=port, app=shop_app(bridge, model), grace=2))
    return f"the shop assistant is at {address}"
