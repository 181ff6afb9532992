"""Records made by hand, for a ledger that has no bus behind it or for the journal of a bus that is stopped."""

import os
import time
from contextlib import asynccontextmanager

from msgspec import Raw

from toolbus_actors.executor.store.catching_up import append, next_epoch, scratch_ledger
from toolbus_actors.executor.store.journal import Bookmark, Journal
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import keys
from toolbus_contracts.errors import failure
from toolbus_contracts.lifecycle.bus_records import Commit
from toolbus_contracts.lifecycle.records import Accepted, Finished, Progressed, Started
from toolbus_contracts.wire import encode

_DEFAULTS = {
    "app": "default",
    "principal": "ann",
    "session": "chat",
    "tool": "write",
    "fingerprint": "",
    "input": Raw(b"{}"),
    "version": "1",
    "effect": "write",
    "repeatable": False,
    "timeout": 3600,
    "start_within": 3600,
    "max_output_bytes": 1000,
}


class History:
    def __init__(self, position=2**50):
        self.start, self.records = position, []

    def accept(self, **fields):
        call_id, unique = keys.new_call_id(self.start + len(self.records)), os.urandom(8).hex()
        own = {"call_id": call_id, "at": time.time(), "key": unique, "request_id": unique}
        self.records.append(Accepted(**_DEFAULTS | own | fields))
        return call_id

    def park(self, **fields):
        return self.accept(**{"approver": "operator", "expires_at": time.time() + 3600} | fields)

    def begin(self, call_id):
        self.records.append(Started(call_id=call_id, at=time.time(), worker="shop", instance="one", version="1"))
        return call_id

    def progress(self, call_id, data):
        self.records.append(Progressed(call_id=call_id, at=time.time(), data=Raw(encode(data))))

    def finish(self, call_id, state="succeeded", at=None):
        error = {"succeeded": None, "failed": failure("tool-failed"), "unknown": failure("outcome-unknown")}[state]
        self.records.append(Finished(call_id=call_id, at=at or time.time(), state=state, error=error))
        return call_id

    def call(self, state="succeeded", **fields):
        return self.finish(self.begin(self.accept(**fields)), state, fields.get("at"))

    def commit_to(self, ledger, age=1):
        """All records since the last commit."""
        commit = Commit(position=self.start, records=[Raw(encode(each)) for each in self.records], age=age)
        ledger.take_commit(encode(commit), Bookmark(ledger.bookmark.sequence + 1, b"digest"))
        self.start, self.records = self.start + len(self.records), []


@asynccontextmanager
async def writing_to(testbed):
    """A history that is added to the journal when the block ends. No executor may be running."""
    async with open_link(testbed.server.credentials("core"), "writer") as link:
        journal = Journal(link, testbed.settings)
        await journal.open()
        async with scratch_ledger(journal) as ledger:
            yield (history := History(next_epoch(ledger)))
            await append(journal, ledger, history.records, history.start)
