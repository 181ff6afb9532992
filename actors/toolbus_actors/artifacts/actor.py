"""The artifact store's place on NATS."""

import logging
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from toolbus_actors.artifacts.bucket import Bucket
from toolbus_actors.artifacts.erasure import ArtifactEraser
from toolbus_actors.artifacts.inventory import Inventory
from toolbus_actors.artifacts.requests import ArtifactRequest, ArtifactRequests
from toolbus_actors.artifacts.space import reserve_space
from toolbus_actors.artifacts.sweeper import Sweeper
from toolbus_actors.artifacts.uploads import Uploads
from toolbus_actors.runtime.actor import answering_pings, from_core, from_peers, rejected
from toolbus_actors.runtime.link import Link, open_link
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts.artifacts import OpenUpload, PutChunk, ReadChunk, subject
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.errors import BusUnavailable, RequestRejected
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import ERASE_ARTIFACTS, Peer, Role
from toolbus_contracts.wire import BadMessage, Decoder, Message

log = logging.getLogger("toolbus.artifacts")

_decode: Decoder[ArtifactRequest] = Decoder(ArtifactRequest)

_ROLES: tuple[Role, ...] = ("app", "operator", "worker")
_MAX_HELD_BYTES = 48 * 1024 * 1024
_MAX_REQUESTS_PER_PEER = 512


class ArtifactStore:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._settings = settings
        self._held_bytes = 0
        # The reply addresses of the requests that are being served.
        self._serving: defaultdict[Peer, set[str]] = defaultdict(set)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        link, settings = self._link, self._settings
        await reserve_space(link, settings)
        async with AsyncExitStack() as stack:
            # Chunks get a connection of their own, so that the calls of actors in this process never wait behind them.
            bulk = await stack.enter_async_context(open_link(link.credentials, "artifact-chunks"))
            tasks = await stack.enter_async_context(task_group())
            bucket = Bucket(bulk)
            inventory = Inventory(bucket, settings)
            uploads = Uploads(bucket, inventory, settings)
            handlers = ArtifactRequests(link, settings, bucket, inventory, uploads)
            door = from_peers(link, partial(self._on_request, tasks, handlers))
            for peer in (Peer(role, "*") for role in _ROLES):
                await stack.enter_async_context(bulk.listen(subject(peer, link.id), door))
            await bulk.settle()
            for peer in (Peer(role, "*") for role in _ROLES):
                await stack.enter_async_context(link.listen(subject(peer), door, queue="artifacts"))
            erase = from_core(ArtifactEraser(link, bucket, inventory, tasks).on_request)
            await stack.enter_async_context(link.listen(ERASE_ARTIFACTS, erase, queue="artifacts"))
            await stack.enter_async_context(answering_pings(link, "artifacts"))
            await link.settle()
            task_status.started()
            await Sweeper(link, settings, bucket, inventory, uploads).run()

    def _on_request(
        self, tasks: TaskGroup, handlers: ArtifactRequests, peer: Peer, _: str, reply: str, data: bytes
    ) -> None:
        if not reply:
            return
        head, _newline, body = data.partition(b"\n")
        request = _decode(head)
        if not isinstance(request, PutChunk) and body.strip():
            raise BadMessage("A request is one line of JSON.")
        # A resend of what is being served is dropped. So is what there is no room for: it will be sent again, and later
        # than after a Retry. New uploads get only half of the room, so that those under way can finish.
        room = _MAX_REQUESTS_PER_PEER // 2 if isinstance(request, OpenUpload) else _MAX_REQUESTS_PER_PEER
        serving = self._serving.get(peer, ())
        if reply in serving or len(serving) >= room or (body and self._held_bytes > _MAX_HELD_BYTES):
            return
        self._serving[peer].add(reply)
        self._held_bytes += len(body)
        tasks.start_soon(self._serve, handlers, peer, reply, request, body)

    async def _serve(
        self, handlers: ArtifactRequests, peer: Peer, reply: str, request: ArtifactRequest, body: bytes
    ) -> None:
        answer: Message | None
        try:
            answer = await handlers.handle(peer, reply, request, body)
        except RequestRejected as error:
            answer = rejected(error)
        except BusUnavailable:
            answer = Retry()
        except Exception:
            log.exception("Failed to handle a %s.", type(request).__name__)
            answer = Rejected(code=RequestRejected.code, message="The artifact store failed; its log says why.")
        finally:
            self._held_bytes -= len(body)
            self._serving[peer].remove(reply)
            if not self._serving[peer]:
                del self._serving[peer]
        if answer is None:
            return
        if isinstance(request, ReadChunk):
            # Any bytes could be a chunk, so only their absence can say no.
            self._link.connection.post(reply, b"")
        else:
            self._link.send(reply, answer)
