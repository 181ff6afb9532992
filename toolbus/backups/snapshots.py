"""Moving one stream out of and into JetStream, by its snapshot protocol."""

import asyncio
from typing import IO

import anyio

from toolbus import jetstream
from toolbus.deploy.replicas import replication
from toolbus_actors.runtime.jetstream import Json, answer_of
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.protocol import Notice
from toolbus_contracts.errors import BusUnavailable, ToolbusError
from toolbus_contracts.subjects import CORE

_CHUNK_BYTES = 128 * 1024
_CHUNK_PATIENCE = 60
# The server reads the whole stream before it answers.
_WHOLE_STREAM_PATIENCE = 3600
_COMPLETE = "204"


async def download(link: Link, stream: str, file: IO[bytes]) -> Json:
    """Returns the stream's config and state. Writes to the stream go on meanwhile."""
    connection, inbox = link.connection, f"{CORE.inbox}.{link.id}.snapshot.{stream}"
    # The server sends only so far ahead of the chunks that have been acknowledged.
    chunks: asyncio.Queue[tuple[str, bytes | None]] = asyncio.Queue()
    wanted = {"deliver_subject": inbox, "no_consumers": True, "chunk_size": _CHUNK_BYTES, "jsck": True}
    async with link.listen(inbox, lambda _subject, reply, data: chunks.put_nowait((reply, data))):
        described = await jetstream.request(link, f"STREAM.SNAPSHOT.{stream}", wanted, _WHOLE_STREAM_PATIENCE)
        while True:
            with anyio.move_on_after(_CHUNK_PATIENCE) as waiting:
                reply, chunk = await chunks.get()
            # Chunks that were sent between two connections are lost.
            if waiting.cancelled_caught or not connection.is_connected:
                raise BusUnavailable(f"The snapshot of {stream} broke off. Try again.")
            if not chunk:
                break
            file.write(chunk)
            if reply:
                connection.post(reply, b"")
    if isinstance(chunk, Notice) and chunk.code != _COMPLETE:
        raise ToolbusError(f"NATS gave up on the snapshot of {stream}: {chunk.description}. Try again.")
    if chunk is None:
        raise BusUnavailable(f"NATS could not deliver the snapshot of {stream}. Try again.")
    return described


async def upload(link: Link, config: Json, state: Json, file: IO[bytes]) -> Json:
    """Create the stream with this config from a snapshot. Returns its description."""
    stream = config["name"]
    operation = f"STREAM.RESTORE.{stream}"
    subject = (await jetstream.request(link, operation, {"config": config, "state": state}))["deliver_subject"]
    while True:
        # An empty chunk ends it.
        chunk = file.read(_CHUNK_BYTES)
        with link.exchange() as exchange:
            exchange.send(subject, chunk)
            answer = await exchange.receive(_CHUNK_PATIENCE if chunk else _WHOLE_STREAM_PATIENCE)
        if answer is None:
            raise BusUnavailable(f"NATS stopped taking the snapshot of {stream}.")
        if answer.startswith(b"-ERR"):
            raise ToolbusError(f"NATS refused the snapshot of {stream}: {answer[5:].decode(errors='replace')}.")
        # From 2.15 on, the answer to any chunk may be an error.
        if answer.startswith(b"{") and chunk:
            answer_of(operation, answer)
        if not chunk:
            return answer_of(operation, answer)


async def replicated(link: Link, stream: str) -> Json:
    """The stream's description, once each of its nodes has all of it."""
    with anyio.move_on_after(_WHOLE_STREAM_PATIENCE):
        while True:
            info = await jetstream.stream_info(link, stream, _CHUNK_PATIENCE)
            if info is None:
                raise ToolbusError(f"NATS dropped {stream} after restoring it. Its log says why.")
            if info.get("cluster", {"leader": True}).get("leader") and not (await replication(link, info)).behind:
                return info
            await anyio.sleep(0.2)
    raise BusUnavailable(f"The replicas of {stream} have not caught up. Are all nodes up?")
