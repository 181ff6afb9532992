"""Calls to capabilities: taking models in, keeping their health, and choosing one by rank, health and load."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec

from toolbus_actors.executor.calls.schedule import Schedule
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.placement import Placement
from toolbus_actors.executor.workers.roster import Roster
from toolbus_actors.executor.workers.worker_copy import WorkerCopy
from toolbus_contracts.errors import ModelSpecUnsupported, RequestRejected
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.models.specs import LONGEST_RETRY_AFTER, OUTAGES, ModelInfo, ModelName, ModelOffer, read_spec
from toolbus_contracts.queries import ModelPage
from toolbus_contracts.settings import KIB
from toolbus_contracts.wire import encode
from toolbus_contracts.work import RegisterModel, RunResult

# All specs together, so that a list of them fits one message.
_CATALOG_BYTES = 600 * KIB
_LONGEST_COOLDOWN = 12


@dataclass(slots=True)
class _Health:
    failures: int = 0
    # Until then it is used only if nothing else is left; until `barred_until` not at all, as its provider asked.
    cool_until: float = 0
    barred_until: float = 0
    # The app and principal whose input may have caused the latest failure.
    suspect: tuple[str, str] | None = None


def options_for(call: LedgerCall, copy: WorkerCopy) -> dict[str, dict[str, Any]]:
    """Of the host's provider options, those for the model that has the call. Its worker sees no others."""
    spec, choice = copy.models[call.accepted.tool][call.offer or ""].spec, call.accepted.choice
    key = spec.options_key or spec.provider
    return {key: choice.provider_options[key]} if choice and key in choice.provider_options else {}


class Models:
    def __init__(self, term: Term, schedule: Schedule, roster: Roster) -> None:
        self._writer, self._settings, self._schedule, self._roster = term.writer, term.settings, schedule, roster
        self._health: dict[str, _Health] = {}
        # Running calls, with their offer and the number of their attempt.
        self._running: dict[LedgerCall, tuple[str, int]] = {}
        # Running calls whose failure says nothing about their model.
        self._excused: set[LedgerCall] = set()
        self._load: Counter[str] = Counter()
        # Queued calls that a Retry-After may keep from starting in time.
        self._maybe_barred: set[LedgerCall] = set()
        # A model that this leader has not heard from yet has a lease in which to come, as a running call's worker has.
        self._awaited_until = time.monotonic() + term.settings.lease
        self._heard_from: set[str] = set()
        self._placing = False

    def register(self, worker: str, capability: str, request: RegisterModel) -> None:
        try:
            spec = read_spec(request.spec)
        except ModelSpecUnsupported as error:
            raise RequestRejected(str(error), code=error.code) from None
        except msgspec.ValidationError as error:
            raise RequestRejected(f"The model's spec is not valid: {error}.") from None
        if capability not in spec.capabilities:
            raise RequestRejected("The capability in the subject is not one of the model's.")
        offer = ModelOffer(worker=worker, spec=spec)
        others = [each for name in CAPABILITIES for each in self._roster.entry(name).models if each.id != offer.id]
        if len(encode([offer, *others])) > _CATALOG_BYTES:
            raise RequestRejected(f"The specs of all live models may take {_CATALOG_BYTES:,} bytes.")
        self._roster.hear(worker, request.instance).serve_model(capability, offer)
        if time.monotonic() < self._awaited_until:
            self._heard_from.add(offer.id)
        self._roster.review_tool(capability)

    def place(self, call: LedgerCall) -> Placement | None:
        """None if the call has to wait: for a slot with a healthy model, or for a Retry-After to pass."""
        # The first worker to find a new leader need not have the best model.
        if not self._roster.complete:
            return None
        now, capability, wanted = time.monotonic(), call.accepted.tool, call.offers_left
        live = [pair for pair in self._roster.offering(capability) if pair[1].id in wanted and not pair[0].silent]
        allowed = [pair for pair in live if self._health_of(pair[1].id).barred_until <= now]
        healthy = [pair for pair in allowed if self._health_of(pair[1].id).cool_until <= now]
        if not (free := [pair for pair in healthy or allowed if pair[0].free_slots > 0]):
            return None
        copy, offer = min(free, key=self._preference)
        return Placement(copy, call.accepted.version, ModelName(provider=offer.spec.provider, model=offer.spec.model))

    def _preference(self, pair: tuple[WorkerCopy, ModelOffer]) -> tuple[float, ...]:
        copy, offer = pair
        return offer.spec.rank, self._load[offer.id], -copy.free_slots / copy.concurrency, copy.given_at

    def _health_of(self, offer: str) -> _Health:
        return self._health.get(offer) or _Health()

    def hear_failure(self, call: LedgerCall, result: RunResult) -> None:
        """Called before the failure is recorded. One principal's input must not cool a model down for all."""
        if result.retry_after:
            self._bar(call, result.retry_after)
        if result.may_be_input and call.offer and call in self._running:
            health, caller = (
                self._health.setdefault(call.offer, _Health()),
                (call.accepted.app, call.accepted.principal),
            )
            if health.suspect in (None, caller):
                self._excused.add(call)
            health.suspect = caller

    def _bar(self, call: LedgerCall, seconds: float) -> None:
        """Honour a Retry-After."""
        if call.offer:
            health = self._health.setdefault(call.offer, _Health())
            health.barred_until = max(health.barred_until, time.monotonic() + min(seconds, LONGEST_RETRY_AFTER))
            for key, queue in self._schedule.queues.items():
                if call.offer in key.offers:
                    self._maybe_barred.update(queue)

    def update(self, call: LedgerCall) -> None:
        if not call.accepted.models:
            return
        if call.state == "queued" and self._health:
            self._maybe_barred.add(call)
        if call.state == "running":
            if call not in self._running and call.offer:
                self._running[call] = (call.offer, len(call.tried))
                self._load[call.offer] += 1
        elif call in self._running:
            offer, attempt = self._running.pop(call)
            self._load -= Counter([offer])
            # A run that never started leaves no attempt behind.
            if len(call.tried) == attempt and call not in self._excused:
                self._judge(call, offer)
            self._excused.discard(call)

    def _judge(self, call: LedgerCall, offer: str) -> None:
        now = time.monotonic()
        if call.state == "succeeded":
            if self._health_of(offer).barred_until <= now:
                self._health.pop(offer, None)
        elif self._was_at_fault(call, offer):
            health = self._health.setdefault(offer, _Health())
            # Calls that were under way together count as one failure.
            if health.cool_until <= now:
                health.cool_until = now + self._settings.model_cooldown * min(2**health.failures, _LONGEST_COOLDOWN)
                health.failures = min(health.failures + 1, 8)

    def _was_at_fault(self, call: LedgerCall, offer: str) -> bool:
        code = call.tried[-1].code
        if code not in ("timeout", "model-timeout"):
            return code in OUTAGES
        # One caller's impatience says nothing about the model.
        offers = self._roster.entry(call.accepted.tool).models
        own = next((each.spec.timeout for each in offers if each.id == offer), None)
        return call.accepted.timeout >= (own or self._settings.default_timeout)

    def end_stranded(self) -> None:
        """A model's call does not wait for a model that has gone, as a tool's call would for its worker."""
        if not self._roster.complete:
            return
        if not self._placing:
            self._placing = True
            self._writer.wake()
        for key, queue in list(self._schedule.queues.items()):
            if key.tool in CAPABILITIES and not self._within_reach(key.tool, key.offers):
                for call in list(queue):
                    self._writer.add_all(rules.strand(call, self._writer.now()))
        calls, self._maybe_barred = self._maybe_barred, set()
        for call in calls:
            if call.state == "queued":
                self._end_if_barred(call)

    def _within_reach(self, capability: str, wanted: frozenset[str]) -> set[str]:
        """Those that are live, or may yet turn out to be."""
        live = {offer.id for offer in self._roster.entry(capability).models if offer.id in wanted}
        return live | (wanted - self._heard_from) if time.monotonic() < self._awaited_until else live

    def _end_if_barred(self, call: LedgerCall) -> None:
        """A call is told at once that no provider will take it in time, not when its wait has run out."""
        now, offers = self._writer.now(), self._within_reach(call.accepted.tool, call.offers_left)
        wait = min((self._health_of(offer).barred_until for offer in offers), default=0) - time.monotonic()
        self._writer.add_all(rules.bar(call, now, wait))

    def page(self) -> ModelPage:
        now = time.monotonic()
        served: dict[tuple[str, bytes], tuple[ModelOffer, set[WorkerCopy]]] = {}
        for capability in CAPABILITIES:
            for copy, offer in self._roster.offering(capability):
                served.setdefault((offer.id, encode(offer.spec)), (offer, set()))[1].add(copy)
        found = []
        for offer, copies in sorted(served.values(), key=lambda each: (each[0].spec.rank, each[0].id)):
            health = self._health_of(offer.id)
            cooling_for = max(0, health.cool_until - now, health.barred_until - now)
            found.append(
                ModelInfo(
                    envelope=offer.spec,
                    worker=offer.worker,
                    copies=len(copies),
                    running=self._load[offer.id],
                    healthy=not cooling_for and not all(each.silent for each in copies),
                    cooling_for=cooling_for,
                )
            )
        return ModelPage(models=found)
