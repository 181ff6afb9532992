"""The copies of workers that the leader has heard from, and the tools that they make live."""

import hashlib
import time
from collections.abc import Iterator

from toolbus_actors.executor.store.facts import Facts, Version
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.workers.worker_copy import WorkerCopy
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.core import CatalogChanged, CatalogEntry
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.specs import ModelOffer
from toolbus_contracts.wire import encode

_MAX_COPIES_PER_WORKER = 10_000
# With larger tools a catalog entry would not fit one message.
_LIVE_VERSIONS = 3
# Every live worker reports within a second, and then introduces itself to a new leader.
_INTRODUCTIONS = 2.5


class Roster:
    def __init__(self, link: Link, facts: Facts) -> None:
        self._link = link
        self._facts = facts
        self._workers: dict[str, dict[str, WorkerCopy]] = {}
        self._entries: dict[str, CatalogEntry] = {}
        self._complete_at = float("inf")
        # The copies that have reported, have fallen silent or have orders coming.
        self.due: set[WorkerCopy] = set()

    def take_due(self) -> list[WorkerCopy]:
        due = list(self.due)
        self.due.clear()
        return due

    def open(self, *, first_term: bool) -> None:
        """The leader has begun to listen. Before the first term there can have been no workers."""
        self._complete_at = time.monotonic() + (0 if first_term else _INTRODUCTIONS)

    @property
    def complete(self) -> bool:
        """Whether each live copy has had time to tell what the journal does not hold, such as its models."""
        return time.monotonic() >= self._complete_at

    def __iter__(self) -> Iterator[WorkerCopy]:
        return iter([copy for copies in self._workers.values() for copy in copies.values()])

    def get(self, worker: str, copy_id: str) -> WorkerCopy | None:
        return self._workers.get(worker, {}).get(copy_id)

    def hear(self, worker: str, copy_id: str) -> WorkerCopy:
        copies = self._workers.setdefault(worker, {})
        copy = copies.get(copy_id)
        if copy is None:
            if len(copies) >= _MAX_COPIES_PER_WORKER:
                raise RequestRejected(f"A worker has at most {_MAX_COPIES_PER_WORKER:,} copies.")
            copy = copies[copy_id] = WorkerCopy(worker, copy_id, self.due)
        copy.heard_at = time.monotonic()
        return copy

    def remove(self, copy: WorkerCopy) -> None:
        del self._workers[copy.worker][copy.id]
        if not self._workers[copy.worker]:
            del self._workers[copy.worker]
        self.review(copy)

    def free_slot(self, flow: LedgerCall) -> None:
        """A flow that has begun to wait gives up its worker slot."""
        if flow.started and (copy := self.get(flow.started.worker, flow.started.instance)):
            copy.free_slot(flow.run)

    def serving(self, tool: str) -> list[WorkerCopy]:
        known = self._facts.tools.get(tool)
        copies = self._workers.get(known.worker, {}).values() if known else ()
        return [copy for copy in copies if tool in copy.versions]

    def copies(self, worker: str) -> list[WorkerCopy]:
        return list(self._workers.get(worker, {}).values())

    def offering(self, capability: str) -> list[tuple[WorkerCopy, ModelOffer]]:
        return [
            (each, offer) for each in self if not each.draining for offer in each.models.get(capability, {}).values()
        ]

    def settled(self, worker: str, seconds: float) -> bool:
        """Whether the worker has copies, and none has been registering tools for this long."""
        copies = self._workers.get(worker, {}).values()
        quiet = time.monotonic() - seconds
        return bool(copies) and all(0 < each.registered_at < quiet for each in copies)

    def live_versions(self, tool: str) -> list[Version]:
        """Newest first. If no worker is up, the one registered last."""
        if (known := self._facts.tools.get(tool)) is None:
            return []
        live = {each.versions[tool] for each in self.serving(tool) if not each.draining and not each.absent_since}
        return [version for version in reversed(known.versions.values()) if version.id in live] or [known.newest]

    def in_flux(self, tool: str) -> bool:
        """Whether a version that is not live now may be so in a moment, when its worker has found the leader again."""
        known = self._facts.tools.get(tool)
        if known is None or len(known.versions) == 1:
            return False
        lately = time.monotonic() - _INTRODUCTIONS
        return not self.complete or any(each.absent_since > max(lately, 0) for each in self.serving(tool))

    def entry(self, tool: str) -> CatalogEntry:
        if entry := self._entries.get(tool):
            return entry
        if tool in CAPABILITIES:
            offers = {encode(offer): offer for _, offer in self.offering(tool)}
            revision = hashlib.sha256(b"".join(sorted(offers))).hexdigest()[:16]
            entry = self._entries[tool] = CatalogEntry(revision=revision, versions=[], models=list(offers.values()))
            return entry
        versions = self.live_versions(tool)[:_LIVE_VERSIONS]
        entry = CatalogEntry(revision=" ".join(each.id for each in versions), versions=[each.spec for each in versions])
        if versions:
            self._entries[tool] = entry
        return entry

    def review(self, copy: WorkerCopy) -> None:
        """The copy has come, gone or changed."""
        for tool in (*copy.versions, *copy.models):
            self.review_tool(tool)

    def review_tool(self, tool: str) -> None:
        before = self._entries.pop(tool, None)
        if before is None or before.revision != self.entry(tool).revision:
            self._link.send(subjects.CATALOG_CHANGED, CatalogChanged(tool=tool))
