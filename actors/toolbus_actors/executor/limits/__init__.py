"""Limits: judging a call against its counts, and holding it back until it fits.

The authorizer says which limits apply to a call, and with what amounts. Only the executor counts. It judges and takes
in one step, and stores both in one commit, so no two calls can be given the same room.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal

import anyio
import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.limits.alarms import Alarms
from toolbus_actors.executor.limits.claims import CLAIM_LASTS, Claims
from toolbus_actors.executor.limits.lengthening import Lengthening
from toolbus_actors.executor.limits.settling import Settling
from toolbus_actors.executor.store.counts import Count
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.store.limit_books import Books
from toolbus_actors.executor.term import Term
from toolbus_contracts import subjects
from toolbus_contracts.errors import BusUnavailable, Failure, failure
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.lifecycle.bus_records import Remembered
from toolbus_contracts.limits import EXACT, CountKey, Share, Terms
from toolbus_contracts.policy import AskTerms, TermsInForce, Verdict
from toolbus_contracts.subjects import CORE
from toolbus_contracts.wire import BadMessage, Decoder

_decode_terms: Decoder[list[Terms]] = Decoder(list[Terms])
_decode_in_force: Decoder[TermsInForce] = Decoder(TermsInForce)

_ASK_EVERY = 1.0
_MAX_KNOWN_TERMS = 10_000


class Limits:
    """`reopen` is told of each count that may have room again, and says whether a call was waiting for it."""

    def __init__(self, term: Term, reopen: Callable[[CountKey], bool]) -> None:
        self._link, self._ledger, self._writer, self._tasks = term.link, term.ledger, term.writer, term.tasks
        self._reopen_gate = reopen
        self.books = Books(term.ledger)
        # Calls by limit and by what it did to them: "deny" or "ask".
        self.stopped: Counter[tuple[str, str]] = Counter()
        self._settling = Settling(term, self.books, self._reopen)
        self._alarms = Alarms(self._reopen)
        self._claims = Claims()
        self._lengthening = Lengthening(term, self.books, self.save)
        # The `terms` of verdicts that agree with those in the books.
        self._known: set[bytes] = set()
        self._latest = 0.0
        # The file may have been edited while no executor led, so calls wait until an authorizer has been asked.
        self._may_be_stale = bool(self.books.terms)

    async def run(self) -> None:
        self._tasks.start_soon(self._alarms.run)
        self._tasks.start_soon(self._lengthening.run)
        if self._may_be_stale:
            await self.refresh()
            self._may_be_stale = False
            self._start_afresh()
        while True:
            await anyio.sleep(_ASK_EVERY)
            # Waiting calls and stored counts must follow an edit of the file even if no call comes.
            if self.books.terms:
                await self.refresh()

    async def refresh(self) -> None:
        """Ask an authorizer which limits are in force. If none answers, the latest known ones stay."""
        with suppress(BusUnavailable, BadMessage):
            answer = await self._link.ask(CORE, subjects.TERMS, AskTerms(), _decode_in_force, 0.5)
            self._adopt({each.name: each for each in answer.limits})

    def judge(self, app: str, verdict: Verdict, waived: tuple[str, ...] = ()) -> Verdict:
        """The verdict as the limits leave it. If that lets the call go ahead, record so before the next `await`."""
        if verdict.unmeasured:
            return Verdict(decision="error", rule=verdict.unmeasured, detail=verdict.detail)
        if not verdict.shares or verdict.decision not in ("allow", "ask"):
            return verdict
        self._learn(verdict.terms)
        now, refusals, parked_by = self._now(), [], []
        for share in verdict.shares:
            terms = self.books.terms[share.limit]
            if terms.max is None or (terms.over == "ask" and terms.name in waived):
                continue
            if share.amount > terms.max:
                wait = math.inf
            elif share.waits:
                continue
            else:
                wait = self._wait_for(share.amount, self.books.counts.get(share.count_key(app)), terms, now)
            if wait and terms.over == "ask":
                parked_by.append(terms.name)
            elif wait:
                refusals.append((wait, terms))
        if refusals:
            wait, terms = max(refusals, key=lambda each: each[0])
            self.stopped[terms.name, "deny"] += 1
            return Verdict(decision="deny", rule=f"limit {terms.name}", refusal=_exceeded(terms, wait))
        if not parked_by:
            return verdict
        self.stopped.update((name, "ask") for name in parked_by)
        # A principal whom the policy asks is still asked first.
        if verdict.decision == "ask":
            return replace(verdict, parked_by=tuple(parked_by))
        return replace(
            verdict, decision="ask", approver="operator", rule=f"limit {parked_by[0]}", parked_by=tuple(parked_by)
        )

    def longest_wait(self, verdict: Verdict) -> float:
        """The longest window that the call may have to sit out before it starts."""
        if not verdict.shares:
            return 0
        return max((self.books.terms[each.limit].window for each in verdict.shares if each.waits), default=0)

    def next_timer(self) -> float | None:
        """When a window may next have room for a call that waits for it."""
        seconds = self._alarms.next_in()
        return None if seconds is None else self._ledger.now() + seconds

    def full_count(self, call: LedgerCall) -> CountKey | None:
        """A count that has no room for this queued call now. It is reopened when it may have.

        If the call has waited for a window and now fits, the room is kept for it for a moment.
        """
        # The books let go of a call that has ended before its queue does.
        if not call.shares or (holding := self.books.holdings.get(call)) is None:
            return None
        for share, count in holding.gates:
            terms = self.books.terms.get(share.limit)
            if terms is None:
                continue
            if self._may_be_stale or (terms.concurrent is not None and count.running >= terms.concurrent):
                return count.key
            takes_now = share.waits and terms.max is not None and (_takes_again(call, terms) or not holding.taken_at)
            if not takes_now:
                continue
            claimed = self._claims.of_others(call, count.key)
            if wait := self._wait_for(EXACT.add(share.amount, claimed), count, terms, self._now()):
                self._claims.note_wait(call)
                self._alarms.set(count.key, min(wait, CLAIM_LASTS) if claimed else wait)
                if terms.max is not None and EXACT.add(share.amount, count.reserved) > terms.max:
                    # Not at once, since its queue is being read.
                    self._tasks.start_soon(self._shut_out, call, terms, math.inf if share.amount > terms.max else wait)
                return count.key
        self._claims.note_fit(call)
        return None

    def passed_windows(self, call: LedgerCall) -> list[Share]:
        """For a call that has run before: the shares that new calls wait to take, and that it does not take again."""
        waited_for = ((share, self.books.terms.get(share.limit)) for share in call.shares if share.waits)
        return [share for share, terms in waited_for if terms is None or not _takes_again(call, terms)]

    async def _shut_out(self, call: LedgerCall, terms: Terms, wait: float) -> None:
        """Even an empty window has no room for the call, which would hold up all behind it.

        Either `max` was lowered, or `over` was changed and the room is reserved for calls that may stand behind it.
        """
        if self._writer.add_all(rules.shut_out(call, self._ledger.now(), _exceeded(terms, wait))):
            self.stopped[terms.name, "deny"] += 1

    def update(self, call: LedgerCall) -> None:
        if call.shares:
            if call.state != "queued":
                self._claims.forget(call)
            roomier, succeeded = self.books.update(call)
            if succeeded:
                self._settling.settle(call)
            for _, count in roomier:
                if count.queued:
                    self._reopen(count.key)

    def save(self) -> None:
        """Runs last before each commit, which so holds the sums together with the records that changed them."""
        if memos := self.books.take_memos():
            self._writer.add(Remembered(at=self._ledger.now(), memos=memos))

    def _wait_for(self, amount: Decimal, count: Count, terms: Terms, now: float) -> float:
        """Seconds until the amount fits. 0 if it does now."""
        assert terms.max is not None
        excess = EXACT.subtract(EXACT.add(count.used(self._ledger, terms.window, now), amount), terms.max)
        return max(count.wait_for(excess, terms.window, now), 0.001) if excess > 0 else 0

    def _reopen(self, key: CountKey) -> None:
        if self._reopen_gate(key):
            self._writer.wake()

    def _learn(self, encoded: msgspec.Raw) -> None:
        if (data := bytes(encoded)) not in self._known:
            self._adopt(self.books.terms | {each.name: each for each in _decode_terms(data)})
            if len(self._known) < _MAX_KNOWN_TERMS:
                self._known.add(data)

    def _adopt(self, terms: dict[str, Terms]) -> None:
        if terms != self.books.terms:
            self._known.clear()
            self.books.set_terms(terms)
            self._lengthening.note_terms()
            self._start_afresh()

    def _now(self) -> float:
        now, latest = self._ledger.now(), self._latest
        self._latest = now
        if now < latest - 1:
            # The clock was set back.
            self._start_afresh()
        return now

    def _start_afresh(self) -> None:
        self.save()
        self.books.counts.forget()
        for key in self.books.counts.in_use:
            self._alarms.set(key, 0)


def _takes_again(call: LedgerCall, terms: Terms) -> bool:
    """A flow that wakes makes no new attempt."""
    return terms.every_attempt and not call.begun_flow


def _exceeded(terms: Terms, wait: float) -> Failure:
    if math.isinf(wait):
        message = terms.message or "This call alone is over a limit, so it was not run."
        return replace(failure("limit-exceeded", message, retryable=False), limit=terms.name)
    return replace(
        failure("limit-exceeded", terms.message), limit=terms.name, retry_after=math.ceil(wait * 1000) / 1000
    )
