"""Erasing a principal's artifacts, when the executor asks for it."""

import time

from anyio.abc import TaskGroup

from toolbus_actors.artifacts.bucket import Bucket
from toolbus_actors.artifacts.inventory import Inventory
from toolbus_actors.artifacts.record import Owner
from toolbus_actors.runtime.link import Link
from toolbus_contracts.calls import Done, Retry
from toolbus_contracts.erasure import ArtifactsErased, EraseArtifacts, ScrubArtifacts
from toolbus_contracts.errors import BusUnavailable, RequestRejected
from toolbus_contracts.wire import Decoder, Message

_decode: Decoder[EraseArtifacts | ScrubArtifacts] = Decoder(EraseArtifacts | ScrubArtifacts)

# Before the executor sends its request again.
_ANSWER_WITHIN = 0.5
_CALLS_AT_ONCE = 1000


class ArtifactEraser:
    def __init__(self, link: Link, bucket: Bucket, inventory: Inventory, tasks: TaskGroup) -> None:
        self._link, self._bucket, self._inventory, self._tasks = link, bucket, inventory, tasks
        self._serving: set[str] = set()

    def on_request(self, reply: str, data: bytes) -> None:
        if reply and reply not in self._serving:
            self._tasks.start_soon(self._serve, reply, _decode(data))
            self._serving.add(reply)

    async def _serve(self, reply: str, request: EraseArtifacts | ScrubArtifacts) -> None:
        answer: Message = Done()
        try:
            if isinstance(request, EraseArtifacts):
                answer = await self._erase(request)
            else:
                await self._bucket.flush_raft_logs()
        except (BusUnavailable, RequestRejected):
            answer = Retry()
        finally:
            self._serving.remove(reply)
        self._link.send(reply, answer)

    async def _erase(self, request: EraseArtifacts) -> ArtifactsErased:
        owner, ids = Owner(request.app, request.principal), None if request.ids is None else set(request.ids)
        count, more, calls, others = 0, False, set(request.calls), set[str]()
        unfinished = set(request.unfinished)
        try:
            await self._inventory.catch_up()
            give_up = time.monotonic() + _ANSWER_WITHIN
            for record in [each for each in self._inventory.newest_first() if each.owner == owner]:
                if ids is None and record.call_id:
                    # Only the executor knows whether that call still needs it.
                    others.add(record.call_id)
                elif record.unfinished and record.call_id in unfinished:
                    continue
                elif ids is None or record.id in ids or record.call_id in calls:
                    if more := time.monotonic() > give_up:
                        break
                    # The record of a removal stays for a while, so it must not have the name either.
                    await self._bucket.remove(record, owner=Owner(owner.app, ""))
                    count += record.stage == "stored"
        except (BusUnavailable, RequestRejected):
            if not count:
                raise
            more = True
        page = sorted(each for each in others if each > request.after)[:_CALLS_AT_ONCE]
        return ArtifactsErased(count=count, more=more, calls=page)
