"""Starting and stopping the console."""

import importlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import anyio
import anyio.to_thread
from anyio.abc import TaskStatus
from msgspec.structs import replace

from toolbus.console.access import Access, connect_as
from toolbus.deploy.nodes import LOOPBACK, is_loopback
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.listening import listen, url_of
from toolbus_actors.runtime.tasks import running
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.settings import Settings

# A person is waiting, so a silent bus is reported sooner than a program would want.
_PATIENCE = 5.0


@asynccontextmanager
async def serve_console(
    credentials: Credentials,
    settings: Settings,
    *,
    host: str = LOOPBACK,
    port: int = 0,
    public_url: str | None = None,
    on_demand: bool = True,
) -> AsyncIterator[str]:
    """Yields the console's address. If only this machine can reach it, that is a link which signs its holder in.

    With `on_demand`, the web framework is not loaded until the first visit.
    """
    if not credentials.operator:
        raise ConfigError(f"The console needs an operator's credentials, and those of {credentials.user!r} are not.")
    origin = _origin(public_url) if public_url else None
    link_token = secrets.token_urlsafe(24) if is_loopback(host) and not origin else None
    settings = replace(settings, unavailable_after=min(settings.unavailable_after, _PATIENCE))
    access = Access(credentials, settings, link_token)

    async def serve(*, task_status: TaskStatus[None]) -> None:
        if on_demand:
            task_status.started()
            await anyio.wait_readable(listener)
        # In a thread, since `toolbus dev` runs the bus on this loop.
        web = await anyio.to_thread.run_sync(importlib.import_module, "toolbus.console.web")
        async with web.serving(listener, access, origin):
            if not on_demand:
                task_status.started()
            await anyio.sleep_forever()

    with listen(host, port, "the console") as listener:
        address = origin or url_of(listener)
        # Visitors connect as themselves. This only finds a wrong address or password at the start.
        async with connect_as(credentials, settings):
            pass
        async with running(serve):
            yield f"{address}/sign-in?token={link_token}" if link_token else address


def _origin(url: str) -> str:
    """As a browser writes it in the Origin header."""
    problem = ConfigError(f"--public-url is {url!r}. Write a scheme and a host only, as https://console.example.com.")
    try:
        parts = urlsplit(url.strip().lower())
        usual_port = parts.port == {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        raise problem from None
    if not parts.hostname or parts.path.strip("/") or parts.query or parts.username:
        raise problem
    return f"{parts.scheme}://{parts.netloc.rpartition(':')[0] if usual_port else parts.netloc}"
