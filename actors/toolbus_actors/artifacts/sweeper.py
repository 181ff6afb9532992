"""Removes broken uploads and expired artifacts. Every copy sweeps, and conditional writes keep them from clashing."""

import logging
import random
import time
from contextlib import suppress

import anyio

from toolbus_actors.artifacts.access import MAX_ASKED, named_by_calls
from toolbus_actors.artifacts.bucket import Bucket
from toolbus_actors.artifacts.inventory import REMOVALS_KEPT, Inventory
from toolbus_actors.artifacts.record import Record
from toolbus_actors.artifacts.space import reserve_space
from toolbus_actors.artifacts.uploads import RENEW_SHARE, Uploads
from toolbus_actors.runtime.jetstream import TryAgain
from toolbus_actors.runtime.link import Link
from toolbus_contracts.errors import BusUnavailable, RequestRejected
from toolbus_contracts.settings import Settings

log = logging.getLogger("toolbus.artifacts")

_LONGEST_PAUSE = 30.0
_LONGEST_REPRIEVE = 3600.0


class Sweeper:
    def __init__(self, link: Link, settings: Settings, bucket: Bucket, inventory: Inventory, uploads: Uploads) -> None:
        self._link = link
        self._settings = settings
        self._bucket = bucket
        self._inventory = inventory
        self._uploads = uploads
        # Expired artifacts that a call named, and when to ask again.
        self._reprieves: dict[str, float] = {}
        # Removals up to here have no chunks left.
        self._emptied = 0

    async def run(self) -> None:
        settings = self._settings
        pause = min(_LONGEST_PAUSE, max(0.05, min(settings.upload_timeout, settings.artifact_retention) / 4))
        while True:
            self._uploads.forget_silent()
            try:
                await self._inventory.catch_up()
                if not self._inventory.limit:
                    await reserve_space(self._link, settings)
                await self._clear_away()
                await self._expire()
            except (BusUnavailable, RequestRejected) as error:
                log.debug("The sweep will be tried again: %r", error)
            await anyio.sleep(pause * random.uniform(0.5, 1))

    async def _clear_away(self) -> None:
        now = time.time()
        silent_since = now - self._settings.upload_timeout * (1 + RENEW_SHARE)
        for record in reversed([record for record in self._inventory.newest_first() if record.stage != "stored"]):
            if record.unfinished:
                if record.at < silent_since:
                    await self._remove(record)
            elif record.at < now - REMOVALS_KEPT:
                # Once more, for a chunk that was on its way when its upload was removed.
                await self._bucket.purge_chunks(record)
                await self._bucket.purge_record(record)
                self._inventory.forget(record)
            elif record.sequence > self._emptied:
                # The copy that removed it may have died half-way.
                await self._bucket.purge_chunks(record)
                await self._bucket.purge_record(record, only_earlier=True)
                self._emptied = record.sequence

    async def _expire(self) -> None:
        now, retention = time.time(), self._settings.artifact_retention
        self._reprieves = {id: until for id, until in self._reprieves.items() if until > now}
        expired = [
            record
            for record in self._inventory.newest_first()
            if record.stage == "stored" and record.at < now - retention and record.id not in self._reprieves
        ]
        for start in range(0, len(expired), MAX_ASKED):
            batch = expired[start : start + MAX_ASKED]
            named = await named_by_calls(self._link, batch, or_stored=True)
            self._reprieves |= dict.fromkeys(named, now + min(retention / 4, _LONGEST_REPRIEVE))
            for record in batch:
                # Asked again, as a call may have come to name it while the others were being removed.
                if record.id not in named and not await named_by_calls(self._link, [record]):
                    await self._remove(record)

    async def _remove(self, record: Record) -> None:
        with suppress(TryAgain):
            await self._bucket.remove(record)
