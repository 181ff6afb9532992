"""The instances of workers that the leader has heard from, and the tools that they make live."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from toolbus_actors.executor.store.facts import Facts, Version
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.core import CatalogChanged, CatalogEntry
from toolbus_contracts.errors import RequestRejected
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.specs import ModelOffer
from toolbus_contracts.wire import encode
from toolbus_contracts.work import Job

_MAX_INSTANCES_PER_WORKER = 10_000
# With larger tools a catalog entry would not fit one message.
_LIVE_VERSIONS = 3
# Every live worker reports within a second, and then introduces itself to a new leader.
_INTRODUCTIONS = 2.5


@dataclass(eq=False, slots=True)
class Instance:
    worker: str
    id: str
    # When it last gave any sign of life.
    heard_at: float
    # When its last report came, and its own clock in that report.
    reported_at: float = 0
    clock: float = 0
    host: str = ""
    # 0 until it has said hello.
    concurrency: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    # The durable handlers that it has taken events for.
    handlers: set[str] = field(default_factory=set)
    # By capability, then by id.
    models: dict[str, dict[str, ModelOffer]] = field(default_factory=dict)
    registered_at: float = 0
    draining: bool = False
    # It failed to answer a probe, or is not connected. It gets no work until it reports.
    silent: bool = False
    # When NATS said that it is not connected; 0 if it has reported since. A slow instance is silent, but not absent.
    absent_since: float = 0
    # What takes its slots: runs, with the number of the orders that carried each, and calls that await its answer.
    runs: dict[str, int] = field(default_factory=dict)
    offered: list[LedgerCall] = field(default_factory=list)
    probed_at: float = 0
    given_at: int = 0
    # Its next orders.
    jobs: list[Job] = field(default_factory=list)
    stop: set[str] = field(default_factory=set)
    acknowledged: set[str] = field(default_factory=set)

    @property
    def room(self) -> int:
        return 0 if self.draining or self.silent else self.concurrency - len(self.runs) - len(self.offered)


class Roster:
    def __init__(self, link: Link, facts: Facts) -> None:
        self._link = link
        self._facts = facts
        self._workers: dict[str, dict[str, Instance]] = {}
        self._entries: dict[str, CatalogEntry] = {}
        self._complete_at = float("inf")

    def open(self, *, first_term: bool) -> None:
        """The leader has begun to listen. Before the first term there can have been no workers."""
        self._complete_at = time.monotonic() + (0 if first_term else _INTRODUCTIONS)

    @property
    def complete(self) -> bool:
        """Whether a model that is not known by now is not live. Unlike tools, models are not in the journal."""
        return time.monotonic() >= self._complete_at

    def __iter__(self) -> Iterator[Instance]:
        return iter([instance for instances in self._workers.values() for instance in instances.values()])

    def get(self, worker: str, instance_id: str) -> Instance | None:
        return self._workers.get(worker, {}).get(instance_id)

    def hear(self, worker: str, instance_id: str) -> Instance:
        instances = self._workers.setdefault(worker, {})
        instance = instances.get(instance_id)
        if instance is None:
            if len(instances) >= _MAX_INSTANCES_PER_WORKER:
                raise RequestRejected(f"A worker has at most {_MAX_INSTANCES_PER_WORKER:,} copies.")
            instance = instances[instance_id] = Instance(worker, instance_id, 0)
        instance.heard_at = time.monotonic()
        return instance

    def remove(self, instance: Instance) -> None:
        del self._workers[instance.worker][instance.id]
        if not self._workers[instance.worker]:
            del self._workers[instance.worker]
        self.review(instance)

    def serving(self, tool: str) -> list[Instance]:
        known = self._facts.tools.get(tool)
        instances = self._workers.get(known.worker, {}).values() if known else ()
        return [instance for instance in instances if tool in instance.versions]

    def copies(self, worker: str) -> list[Instance]:
        return list(self._workers.get(worker, {}).values())

    def offering(self, capability: str) -> list[tuple[Instance, ModelOffer]]:
        return [
            (each, offer) for each in self if not each.draining for offer in each.models.get(capability, {}).values()
        ]

    def settled(self, worker: str, seconds: float) -> bool:
        """Whether the worker has copies, and none has been registering tools for this long."""
        instances = self._workers.get(worker, {}).values()
        quiet = time.monotonic() - seconds
        return bool(instances) and all(0 < each.registered_at < quiet for each in instances)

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

    def review(self, instance: Instance) -> None:
        """The instance has come, gone or changed."""
        for tool in (*instance.versions, *instance.models):
            self.review_tool(tool)

    def review_tool(self, tool: str) -> None:
        before = self._entries.pop(tool, None)
        if before is None or before.revision != self.entry(tool).revision:
            self._link.send(subjects.CATALOG_CHANGED, CatalogChanged(tool=tool))
