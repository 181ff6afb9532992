"""The sums behind limits. Each is stored as memos, which outlive pruning and erasure and take no memory.

A count is a list of slices, each the sum of what was taken within a thousandth of the window. A slice leaves the window
when its latest amount does. So a count has at most about a thousand live slices however busy it is, and an amount never
stops counting early, though it may count for up to a thousandth of the window too long.

The newest slices are in the count's head, and older ones in pages, so a change rewrites little.
"""

import hashlib
import math
from collections import OrderedDict
from decimal import Decimal
from functools import lru_cache

import msgspec

from toolbus_actors.executor.store.ledger import Ledger
from toolbus_contracts.lifecycle.bus_records import Memo
from toolbus_contracts.limits import EXACT, ZERO, CountKey
from toolbus_contracts.wire import encode

_SLICES_PER_WINDOW = 1000
_SLICES_PER_PAGE = 4
# Counts that no unfinished call uses are read again when needed. Each weighs 1, and 1 more for each of its slices.
_KEPT_WEIGHT = 40_000
# How long after its window a slice is certainly out of it by the bus's own age, which is a coarse clock.
AGE_MARGIN = 60
COUNT_ID_BYTES = 29


class Slice(msgspec.Struct, array_like=True, gc=False):
    """`first` and `last` are milliseconds on the wall clock. `age` is the bus's age at `last`."""

    first: int
    last: int
    age: int
    amount: Decimal

    def has_left(self, window: float, now: float, age: float) -> bool:
        # By its age too, or a slice from a clock that ran ahead would count until that time had come.
        return self.last <= (now - window) * 1000 or self.age + AGE_MARGIN < age - window


class Page(msgspec.Struct, array_like=True, gc=False):
    """Only a head has more than slices: how many pages lie before it, the latest call, and the total for ranking."""

    slices: list[Slice]
    number: int = 0
    app: str = ""
    call_id: str = ""
    total: float = 0


decode_page = msgspec.json.Decoder(Page).decode


@lru_cache(maxsize=4096)
def prefix_of(limit: str, app: str | None = None) -> bytes:
    """What the ids of a limit's counts start with, in one app or in all."""
    start = b"Lc" + hashlib.sha256(limit.encode()).digest()[:7]
    return start if app is None else start + hashlib.sha256(app.encode()).digest()[:7]


def id_of(key: CountKey) -> bytes:
    """`per` may be a person's name, so only its hash is kept beyond the call."""
    limit, app, per = key
    prefix = prefix_of(limit, app)
    return (prefix + hashlib.sha256(prefix + per.encode()).digest())[:COUNT_ID_BYTES]


class Count:
    """What has been taken from one limit for one value of `per`, and what unfinished calls hold of it."""

    __slots__ = (
        *("_changed", "_live", "_page", "_read_for", "_steady_until", "_total", "slices"),
        *("app", "call_id", "calls", "id", "key", "queued", "reserved", "running", "weight"),
    )

    def __init__(self, key: CountKey, id: bytes) -> None:
        self.key, self.id, self.app, self.call_id = key, id, key[1], ""
        # Of unfinished calls: how many, those that a worker holds, those that are queued and can be made to wait, and
        # the amounts that are promised to calls which have not started.
        self.calls = self.running = self.queued = 0
        self.weight = 1
        self.reserved = ZERO
        # Whole pages, from number `_page` on. The slices from `_live` on are in the window, and add up to `_total`.
        self.slices: list[Slice] = []
        self._page = self._live = 0
        self._total = ZERO
        self._changed: set[int] = set()
        # The window for which the slices were read, and a time before which none of them leaves it.
        self._read_for = self._steady_until = 0.0

    def used(self, ledger: Ledger, window: float, now: float) -> Decimal:
        if now >= self._steady_until:
            self._slide(ledger, window, now)
        return EXACT.add(self._total, self.reserved)

    def wait_for(self, room: Decimal, window: float, now: float) -> float:
        """Seconds until this much has left the window. Good right after `used`."""
        for each in self.slices[self._live :]:
            room = EXACT.subtract(room, each.amount)
            if room <= 0:
                return min(each.last / 1000 + window - now, window)
        # The rest is promised to calls that have yet to start.
        return window

    def take(self, ledger: Ledger, window: float, now: float, at: float, amount: Decimal) -> None:
        if now >= self._steady_until:
            self._slide(ledger, window, now)
        slices, moment = self.slices, math.ceil(at * 1000)
        newest = slices[-1] if self._live < len(slices) else None
        if newest and 0 <= moment - newest.first < window * 1000 / _SLICES_PER_WINDOW:
            newest.last, newest.age = max(newest.last, moment), int(ledger.age)
            newest.amount = EXACT.add(newest.amount, amount)
        else:
            if slices and not len(slices) % _SLICES_PER_PAGE:
                # The head is full, and becomes a page.
                self._changed.add(self._page_of(len(slices) - 1))
            slices.append(Slice(moment, moment, int(ledger.age), amount))
        self._total = EXACT.add(self._total, amount)

    def correct(self, ledger: Ledger, window: float, now: float, at: float, change: Decimal) -> None:
        """Change what was taken at this time, if that is still in the window."""
        if now >= self._steady_until:
            self._slide(ledger, window, now)
        moment = math.ceil(at * 1000)
        for number in reversed(range(self._live, len(self.slices))):
            each = self.slices[number]
            if each.first <= moment <= each.last:
                change = max(change, EXACT.minus(each.amount))
                each.amount, self._total = EXACT.add(each.amount, change), EXACT.add(self._total, change)
                self._changed.add(self._page_of(number))
                return

    def memos(self, age: float) -> list[Memo]:
        """The head, and the pages that have changed."""
        if not self.slices:
            return []
        head = self._page_of(len(self.slices) - 1)
        pages = [(self.id, Page(self._on_page(head), head, self.app, self.call_id, float(self._total)))]
        pages += [(self._page_id(each), Page(self._on_page(each))) for each in self._changed if each != head]
        self._changed.clear()
        if left := min(self._live // _SLICES_PER_PAGE, head - self._page):
            del self.slices[: left * _SLICES_PER_PAGE]
            self._page, self._live = self._page + left, self._live - left * _SLICES_PER_PAGE
        until = age + self._read_for + AGE_MARGIN
        return [Memo(key=key, value=msgspec.Raw(encode(page)), until=until) for key, page in pages]

    def forget(self) -> None:
        """Have the slices read again, since some that had left the window may be back in it."""
        self._read_for = self._steady_until = 0

    def _slide(self, ledger: Ledger, window: float, now: float) -> None:
        if not self._read_for:
            self._read(ledger, window, now)
        slices, age = self.slices, ledger.age
        while self._live < len(slices) and slices[self._live].has_left(window, now, age):
            self._total = EXACT.subtract(self._total, slices[self._live].amount)
            self._live += 1
        oldest = min(slices[self._live].last / 1000, now) if self._live < len(slices) else now
        self._steady_until = min(oldest + window, now + AGE_MARGIN) - 0.001

    def _read(self, ledger: Ledger, window: float, now: float) -> None:
        self.slices, self._page, self._live, self._total, self._read_for = [], 0, 0, ZERO, window
        if (memo := ledger.recall(self.id)) is None:
            return
        head = decode_page(memo.value)
        pages, self._page, self.app = [head.slices], head.number, head.app
        self.call_id = self.call_id or head.call_id
        while self._page and not pages[-1][0].has_left(window, now, ledger.age):
            if (memo := ledger.recall(self._page_id(self._page - 1))) is None:
                break
            pages.append(decode_page(memo.value).slices)
            self._page -= 1
        self.slices = [each for page in reversed(pages) for each in page]
        for each in self.slices:
            self._total = EXACT.add(self._total, each.amount)

    def _page_of(self, number: int) -> int:
        return self._page + number // _SLICES_PER_PAGE

    def _on_page(self, page: int) -> list[Slice]:
        start = (page - self._page) * _SLICES_PER_PAGE
        return self.slices[start : start + _SLICES_PER_PAGE]

    def _page_id(self, page: int) -> bytes:
        return self.id + page.to_bytes(5)


class Counts:
    """The counts that unfinished calls use, and a bounded number of others that were used lately."""

    def __init__(self) -> None:
        self.in_use: dict[CountKey, Count] = {}
        self.changed: set[Count] = set()
        self._idle: OrderedDict[CountKey, Count] = OrderedDict()
        self._idle_weight = 0

    def get(self, key: CountKey) -> Count:
        """The count may be dropped from memory at the next `take_memos`, so do not keep it past that."""
        count = self.in_use.get(key) or self._idle.get(key)
        if count is None:
            count = self._idle[key] = Count(key, id_of(key))
            self._idle_weight += count.weight
        return count

    def hold(self, key: CountKey) -> Count:
        """The count stays in memory at least until it is released."""
        count = self.in_use.get(key)
        if count is None:
            count = self.in_use[key] = self.get(key)
            del self._idle[key]
            self._idle_weight -= count.weight
        count.calls += 1
        return count

    def release(self, count: Count) -> None:
        count.calls -= 1
        if not count.calls:
            self._idle[count.key] = self.in_use.pop(count.key)
            count.weight = 1 + len(count.slices)
            self._idle_weight += count.weight

    def take_memos(self, age: float) -> list[Memo]:
        """What has changed since the last time. The caller stores it before any count is read again."""
        memos = [memo for count in self.changed for memo in count.memos(age)]
        self.changed.clear()
        while self._idle_weight > _KEPT_WEIGHT:
            self._idle_weight -= self._idle.popitem(last=False)[1].weight
        return memos

    def forget(self) -> None:
        """Call this only right after `take_memos`."""
        self._idle.clear()
        self._idle_weight = 0
        for count in self.in_use.values():
            count.forget()
