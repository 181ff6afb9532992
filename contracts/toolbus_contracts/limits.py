"""Limits: their terms, what one call takes from them, and how much of them is in use."""

import hashlib
import json
from decimal import ROUND_CEILING, Context, Decimal
from typing import Literal

from toolbus_contracts.wire import AnswerPart

Over = Literal["deny", "ask", "wait"]
# One count: a limit's name, an app and a value of `per`. A limit with no `per` has one count, with "" for both.
CountKey = tuple[str, str, str]

ZERO, ONE = Decimal(0), Decimal(1)
SETTLE_VARIABLES = {"output": "dyn"}
_MAX_PER_CHARS = 200
_LARGEST_AMOUNT = 10**30
_SMALLEST_STEP = Decimal("1e-18")
# Wide enough that no sum of amounts is ever rounded, whatever the process has made its own context.
EXACT = Context(prec=80, rounding=ROUND_CEILING)


def to_amount(value: object) -> Decimal:
    """Raises ValueError, with the cause, for anything but a number from 0 on."""
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError(f"{'null' if value is None else f'{value!r:.100}'} is not a number")
    if value < 0:
        raise ValueError(f"{value!r:.100} is negative")
    if value > _LARGEST_AMOUNT:
        raise ValueError(f"{value!r:.100} is over 1e30")
    if isinstance(value, int) or value.is_integer():
        return Decimal(int(value))
    # A double holds 15 decimal digits. What follows them is noise, as in 0.1 + 0.2 = 0.30000000000000004.
    amount = Decimal(f"{value:.15g}")
    return amount if value > 1e-3 else EXACT.normalize(EXACT.quantize(amount, _SMALLEST_STEP))


def to_per(value: object) -> str:
    """The value of a `per` as a short text. 7, 7.0 and "7" name one count. Raises ValueError for null."""
    if value is None:
        raise ValueError("it is null")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    if len(text) <= _MAX_PER_CHARS:
        return text
    return f"{text[: _MAX_PER_CHARS // 2]}... {hashlib.sha256(text.encode()).hexdigest()}"


def format_amount(amount: Decimal) -> str:
    """With no exponent and no trailing zeros."""
    return f"{EXACT.normalize(amount):f}"


class Terms(AnswerPart, frozen=True, kw_only=True):
    """A `[[limit]]` of the policy file. `window` is in seconds, and `per` and `settle` are the text of expressions."""

    name: str
    tools: tuple[str, ...]
    per: str | None = None
    max: Decimal | None = None
    window: float = 0
    over: Over = "deny"
    concurrent: int | None = None
    settle: str | None = None
    every_attempt: bool = False
    message: str = ""

    @property
    def allowance(self) -> str:
        """`max` and `window` in words, such as "20000 in 24h". Empty if it has neither."""
        if self.max is None:
            return ""
        units = (("d", 86_400, 2), ("h", 3600, 1), ("m", 60, 1))
        whole = ((unit, size) for unit, size, least in units if self.window >= least * size and not self.window % size)
        unit, size = next(whole, ("s", 1))
        return f"{format_amount(self.max)} in {self.window / size:g}{unit}"


class Share(AnswerPart, frozen=True, kw_only=True):
    """What one call takes from one limit. `per` says whose count that is."""

    limit: str
    per: str | None = None
    amount: Decimal = ONE
    # The amount is taken when the call starts, and the call stays queued until it fits.
    waits: bool = False
    # The call stays queued until there is a place under `concurrent`.
    needs_place: bool = False

    def count_key(self, app: str) -> CountKey:
        return (self.limit, "", "") if self.per is None else (self.limit, app, self.per)


class LimitUse(AnswerPart, frozen=True, kw_only=True):
    """One count of a limit. `used` stands against `max`, and `running` against `concurrent`.

    `app` and `per` are None for a limit with no `per`. Once the calls behind a count are pruned or erased, only a hash
    of its `per` is left: `per` is then None, and `id` tells such counts apart.
    """

    id: str
    app: str | None = None
    per: str | None = None
    used: Decimal
    running: int
    # Calls that stay queued until this count has room.
    waiting: int


class LimitInfo(Terms, frozen=True, kw_only=True):
    """A limit, and its counts, the nearest to the maximum first. `running` and `waiting` are over all counts."""

    counts: list[LimitUse]
    running: int
    waiting: int
    # Calls that it has refused and parked since the leading executor took over. Only operators are told.
    denied: int = 0
    parked: int = 0
