"""A plain nats-py client, to see the servers as any other program would."""

import ssl
from contextlib import asynccontextmanager

import anyio
import nats

from toolbus_actors.runtime.link import open_link


@asynccontextmanager
async def connect(credentials, inbox="_INBOX"):
    """The connection's `errors` list collects what the server complains of."""
    errors = []

    async def note(error):
        errors.append(str(error))

    nc = await nats.connect(
        credentials.urls,
        user=credentials.user,
        password=credentials.password,
        tls=ssl.create_default_context(cadata=credentials.tls_ca) if credentials.tls_ca else None,
        inbox_prefix=inbox,
        allow_reconnect=False,
        max_reconnect_attempts=1,
        reconnect_time_wait=0,
        connect_timeout=20,
        error_cb=note,
    )
    nc.errors = errors
    try:
        yield nc
    finally:
        await nc.close()


async def checked(check, credentials, **options):
    """What one of toolbus's checks of the servers says. These need a link of toolbus's own."""
    async with open_link(credentials, "test", patience=30) as link:
        return await check(link, **options)


async def settle(nc):
    """Returns once the server has answered all that was sent. One flush can overtake nats-py's send buffer."""
    await nc.flush()
    await nc.flush()


async def allowed(nc, action, subject):
    nc.errors.clear()
    await getattr(nc, action)(subject)
    await settle(nc)
    assert all("permissions violation" in error for error in nc.errors), nc.errors
    return not nc.errors


async def retrying(attempt, *errors):
    with anyio.fail_after(90):
        while True:
            try:
                return await attempt()
            except errors:
                await anyio.sleep(0.05)
