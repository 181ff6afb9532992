"""Reading the `[[limit]]` tables and `fair_by` of a policy file. Each mistake is refused with its line."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from toolbus_actors.authorizer.conditions import CallExpression, Condition
from toolbus_actors.authorizer.limits import Limit, LimitRules, Measure
from toolbus_contracts.errors import MAX_MESSAGE_CHARS, ConfigError
from toolbus_contracts.expressions.expression import Expression
from toolbus_contracts.limits import SETTLE_VARIABLES, Over, Terms, to_amount
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.wire import encode

T = TypeVar("T")

_KEYS = (
    *("name", "tools", "when", "per", "amount", "settle", "max", "window"),
    *("over", "every_attempt", "concurrent", "message"),
)
_NEED_MAX = ("window", "amount", "settle", "every_attempt")
# A call carries its tool's limits to the executor, in a message that may hold a large input too.
_MOST_LIMITS = 200
_MAX_TERMS_BYTES = 64 * 1024
_LONGEST_WINDOW = 3660 * 86_400

_NAME = re.compile(r"\w[\w .:-]{0,63}")
_TOOL_PATTERN = re.compile(r"[A-Za-z0-9_*?!\[\]-]+")
_HEADER = re.compile(r"""\s*\[\[?\s*["']?([\w-]+)["']?\s*\]\]?\s*(?:#.*)?""")
_WINDOW_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([A-Za-z]+)\s*")
_SECONDS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
}


def parse_limits(document: dict[str, Any], text: str, file_name: str) -> LimitRules:
    """`document` is `text`, parsed. Raises ConfigError."""
    lines = _Lines(text, file_name)
    tables = document.get("limit", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(f"{lines.place(0, None)}: start each limit with a line [[limit]], in double brackets.")
    if len(tables) > _MOST_LIMITS:
        raise ConfigError(f"{lines.place(_MOST_LIMITS, None)}: a file holds at most {_MOST_LIMITS} limits.")
    limits: dict[str, Limit] = {}
    for number, table in enumerate(tables):
        reader = _Table(table, lines, number)
        limit = _limit(reader)
        with reader.blaming("name"):
            if limits.setdefault(limit.terms.name, limit) is not limit:
                raise ValueError("is that of an earlier limit too; counts go by name, so each needs its own")
    if len(encode([limit.terms for limit in limits.values()])) > _MAX_TERMS_BYTES:
        raise ConfigError(f"{file_name}: the limits' names, tools and messages are over {_MAX_TERMS_BYTES:,} bytes.")
    return LimitRules(list(limits.values()), _Table(document, lines, None).read("fair_by", _per))


class _Lines:
    """Where a key stands. tomllib does not say."""

    def __init__(self, text: str, file_name: str) -> None:
        self.file_name = file_name
        self._lines = text.split("\n")

    def place(self, limit: int | None, key: str | None) -> str:
        """The line of this key in the limit of this number, or at the top. Failing that, where the limit starts."""
        headers = [(at, found[1]) for at, line in enumerate(self._lines) if (found := _HEADER.fullmatch(line))]
        starts = [at for at, name in headers if name == "limit"]
        if limit is not None and limit >= len(starts):
            # They are inline tables, in one list.
            limit, key = None, "limit"
        start = 0 if limit is None else starts[limit]
        end = next((at for at, _ in headers if limit is None or at > start), len(self._lines))
        assignment = re.compile(rf"""\s*["']?{re.escape(key or "")}["']?\s*[=.]""")
        line = next((at for at in range(start, end) if assignment.match(self._lines[at])), start)
        return f"{self.file_name} line {line + 1}"


class _Table:
    def __init__(self, values: dict[str, Any], lines: _Lines, number: int | None) -> None:
        self.values, self.lines, self._number = values, lines, number

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Turn a ValueError into a refusal that names the key and its line."""
        try:
            yield
        except ValueError as error:
            name = self.values.get("name")
            whose = f", limit {name!r:.70}" if isinstance(name, str) and self._number is not None else ""
            raise ConfigError(f"{self.lines.place(self._number, key)}{whose}: {key:.70} {error}.") from None

    def read(self, key: str, parse: Callable[[Any], T]) -> T | None:
        with self.blaming(key):
            return parse(self.values[key]) if key in self.values else None

    def require(self, key: str, parse: Callable[[Any], T], example: str) -> T:
        with self.blaming(key):
            if key not in self.values:
                raise ValueError(f"is missing; add a line such as {key} = {example}")
            return parse(self.values[key])

    def refuse(self, key: str, why: str) -> None:
        with self.blaming(key):
            raise ValueError(why)


def _limit(table: _Table) -> Limit:
    values = table.values
    for key in values:
        if key in ("fair_by", "function"):
            table.refuse(key, "belongs at the top of the file, above the first table")
        if key not in _KEYS:
            close = get_close_matches(key.lower(), _KEYS, 1)
            hint = f"did you mean {close[0]}" if close else f"it has {', '.join(_KEYS)}"
            table.refuse(key, f"is not a key of a limit; {hint}")
    name = table.require("name", _name, '"daily-refunds"')
    tools = table.require("tools", _tools, '["refund_order"]')
    windowed = "max" in values or "concurrent" not in values or any(key in values for key in _NEED_MAX)
    per, amount = table.read("per", _per), table.read("amount", _amount)
    terms = Terms(
        name=name,
        tools=tools,
        per=per.source if per else None,
        max=table.require("max", _max, "100") if windowed else None,
        window=table.require("window", _window, '"24h"') if windowed else 0,
        over=table.read("over", _over) or ("deny" if windowed else "wait"),
        concurrent=table.read("concurrent", _concurrent),
        settle=table.read("settle", _settle),
        every_attempt=table.read("every_attempt", _flag) or False,
        message=table.read("message", _message) or "",
    )
    pattern = re.compile("|".join(map(fnmatch.translate, tools)))
    if not windowed and terms.over != "wait":
        table.refuse("over", "is for max; calls past concurrent always wait")
    if terms.every_attempt and (terms.over != "wait" or terms.settle):
        table.refuse("every_attempt", 'goes only with over = "wait", and not with settle')
    if amount and "estimate" in amount.names and not any(map(pattern.match, CAPABILITIES)):
        table.refuse("amount", f"uses estimate, which only calls to {', '.join(CAPABILITIES)} have")
    return Limit(terms, f"{table.lines.file_name} limit {name}", pattern, table.read("when", _when), per, amount)


def _name(value: Any) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value.strip()):
        raise ValueError("must be 1 to 64 letters, digits, spaces or . : _ -, in quotes")
    return value.strip()


def _tools(value: Any) -> tuple[str, ...]:
    tools = [value] if isinstance(value, str) else value
    if not isinstance(tools, list) or not tools:
        raise ValueError('must be a list of names, such as ["refund_order"] or ["*"]')
    for tool in tools:
        if not isinstance(tool, str) or not _TOOL_PATTERN.fullmatch(tool):
            raise ValueError(f"has {tool!r:.100}, which can match no tool; write each name in its own quotes, unpadded")
    return tuple(tools)


def _max(value: Any) -> Decimal:
    try:
        # In quotes, "20.000" may well mean twenty thousand.
        plain = isinstance(value, str) and re.fullmatch(r"\s*\d{1,15}(\.(?!\d{3}\b)\d+)?\s*", value)
        return to_amount(float(value) if plain else value)
    except ValueError as error:
        raise ValueError(f"must be a number such as 20000 or 49.5, with no quotes, unit or commas: {error}") from None


def _window(value: Any) -> float:
    text = value.strip() if isinstance(value, str) else ""
    parts = _WINDOW_PART.findall(text[:100])
    if any(unit == "M" for _, unit in parts):
        raise ValueError(f'{value!r:.100} may mean minutes or months; write "m" for minutes, and a month as "30d"')
    if not parts or _WINDOW_PART.sub("", text[:101]) or any(unit.lower() not in _SECONDS for _, unit in parts):
        raise ValueError(f'must be a number and s, m, h or d, such as "90s", "24h" or "30d", not {value!r:.100}')
    seconds = sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)
    if not 0.001 <= seconds <= _LONGEST_WINDOW:
        raise ValueError("must be between a millisecond and ten years")
    return seconds


def _over(value: Any) -> Over:
    for word in get_args(Over):
        if isinstance(value, str) and value.strip().lower() == word:
            return word  # type: ignore[no-any-return]
    raise ValueError(f'must be "deny", "ask" or "wait", not {value!r:.100}')


def _concurrent(value: Any) -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 1 <= number <= 10**9 or number % 1:
        raise ValueError(f"must be a whole number from 1 on, not {value!r:.100}")
    return int(number)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false, without quotes")
    return value


def _message(value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_MESSAGE_CHARS:
        raise ValueError(f"must be a text of at most {MAX_MESSAGE_CHARS:,} characters")
    return value.strip()


def _source(value: Any, example: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'must be a CEL expression in quotes, such as "{example}"')
    if wrong := re.search(r"(?<![\w.])estimate\.(?!(?:tokens|cost)\b)(\w+)", value):
        raise ValueError(f"names {wrong[0]}; an estimate has tokens and cost")
    return value.strip()


def _must_give(kind: str, use: str, compile: Callable[[str], object]) -> None:
    """The type checker shows an expression's type only by objecting to a use of it."""
    try:
        compile(use)
    except ValueError:
        raise ValueError(f"does not give {kind}") from None


def _when(value: Any) -> Condition:
    condition = Condition(_source(value, "input.currency == 'EUR'"))
    _must_give("true or false", f"!({condition.source}\n)", CallExpression)
    return condition


def _per(value: Any) -> Measure:
    return Measure(_source(value, "principal"))


def _amount(value: Any) -> Measure:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = repr(value) if to_amount(value) else "0"
    amount = Measure(_source(value, "input.amount_cents"))
    _must_give("a number", f"({amount.source}\n) < 0", CallExpression)
    return amount


def _settle(value: Any) -> str:
    source = Expression(_source(value, "output.cost"), SETTLE_VARIABLES).source
    _must_give("a number", f"({source}\n) < 0", lambda use: Expression(use, SETTLE_VARIABLES))
    return source
