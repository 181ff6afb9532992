"""Replacing the amount that a call took with what its output says that it used."""

import logging
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial

import msgspec

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.store.limit_books import Books
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.checks import Requester, Unfinished
from toolbus_contracts.expressions.expression import Expression, ExpressionFailed
from toolbus_contracts.limits import SETTLE_VARIABLES, CountKey, Share, to_amount

log = logging.getLogger("toolbus.executor")

_USE_OF_OUTPUT = re.compile(r"\boutput\b(?:\.(\w+)\b(?!\s*(?:\(|//)))?")
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@lru_cache(maxsize=256)
def _compiled(source: str) -> tuple[Expression, frozenset[str]]:
    return Expression(source, SETTLE_VARIABLES), frozenset(_USE_OF_OUTPUT.findall(source))


def _amount(source: str, output: bytes) -> Decimal | None:
    """None if the expression gives no amount."""
    try:
        expression, fields = _compiled(source)
        # A model's text is long, and its cost can be had without it.
        by_field = output.startswith(b"{") and "" not in fields
        used = (
            {name: raw for name, raw in _split(output).items() if name in fields} if by_field else msgspec.Raw(output)
        )
        return to_amount(expression.evaluate({"output": used}))
    except (ExpressionFailed, ValueError):
        return None


class Settling:
    """A quick expression settles in the commit of the outcome. A slow one does later, if this executor still leads."""

    def __init__(self, term: Term, books: Books, reopen: Callable[[CountKey], None]) -> None:
        self._writer, self._books, self._reopen = term.writer, books, reopen
        self._checks = term.checks
        self._warned: set[tuple[str, str]] = set()

    def settle(self, call: LedgerCall) -> None:
        assert call.outcome is not None
        for share in call.shares:
            if (terms := self._books.terms.get(share.limit)) and terms.settle:
                self._checks.make(
                    Requester(call.accepted.app, call.accepted.principal),
                    partial(tuple, (call.id, share.limit)),
                    partial(_amount, terms.settle, bytes(call.outcome.output)),
                    partial(self._replace, call, share, terms.settle),
                )

    def _replace(self, call: LedgerCall, share: Share, source: str, amount: Decimal | Unfinished | None) -> None:
        if isinstance(amount, Decimal):
            self._books.settle(call, share, amount)
            self._reopen(share.count_key(call.accepted.app))
            self._writer.wake()
        elif (share.limit, source) not in self._warned:
            self._warned.add((share.limit, source))
            log.warning(
                "The limit %s keeps the amount of call %s, since `%s` gave no number from 0 on. This is logged once.",
                *(share.limit, call.id, source),
            )
