"""Measuring a call: which limits apply to it, whose counts it uses, and with what amounts. The executor counts."""

import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import replace

from toolbus_actors.authorizer.conditions import CallExpression, Condition, Variables
from toolbus_actors.authorizer.misspellings import resembles
from toolbus_contracts.expressions.expression import ExpressionFailed
from toolbus_contracts.limits import ONE, Share, Terms, to_amount, to_per
from toolbus_contracts.policy import Question, Verdict
from toolbus_contracts.wire import encode

_PLAIN_NAME = re.compile(r"(app|principal|session|tool)|(input|claims)\.([A-Za-z_]\w*)")
_MAX_KNOWN_TOOLS = 10_000
_MAX_SCALAR_BYTES = 256


class Measure(CallExpression):
    """An expression for `per`, `amount` or `fair_by`. Most only name a value, which is then read without CEL."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        plain = _PLAIN_NAME.fullmatch(source)
        self._variable = plain[1] or plain[2] if plain else None
        self._field = plain[3] if plain else None

    def value(self, variables: Variables) -> Any:
        if self._variable is None:
            return super().value(variables)
        if self._field is None:
            return variables.get(self._variable)
        fields = variables.input(self._input_fields) if self._variable == "input" else variables.get("claims")
        found = fields.get(self._field)
        if isinstance(found, msgspec.Raw) and len(found) <= _MAX_SCALAR_BYTES:
            found = msgspec.json.decode(found)
        return found if isinstance(found, str | int | float) else super().value(variables)


@dataclass(frozen=True)
class Limit:
    """A `[[limit]]`, with its expressions compiled."""

    terms: Terms
    label: str
    pattern: re.Pattern[str]
    when: Condition | None
    per: Measure | None
    amount: Measure | None

    def share(self, question: Question, variables: Variables) -> Share | None:
        """None if its `when` is false. Raises ExpressionFailed, with the key and the cause."""
        key, terms = "when", self.terms
        try:
            if self.when and not self.when.holds(variables):
                return None
            key = "per"
            per = to_per(self.per.value(variables)) if self.per else None
            key = "amount"
            amount: Decimal = to_amount(self.amount.value(variables)) if self.amount else ONE
        except (ExpressionFailed, ValueError) as error:
            expression, estimate = getattr(self, key), question.estimate
            hint = f". {estimate.why_unknown}" if "estimate" in expression.names and estimate else ""
            raise ExpressionFailed(f"{key} `{expression.source}` failed: {error}{hint}".rstrip(". ")) from None
        waits = terms.max is not None and terms.over == "wait"
        return Share(limit=terms.name, per=per, amount=amount, waits=waits, needs_place=terms.concurrent is not None)


class LimitRules:
    """A policy file's limits, and its `fair_by`."""

    def __init__(self, limits: list[Limit], fair_by: Measure | None) -> None:
        self.limits, self.fair_by = limits, fair_by
        self.labels = {limit.label for limit in limits}
        self._by_tool: dict[str, tuple[list[Limit], msgspec.Raw]] = {}

    @property
    def expressions(self) -> list[tuple[str, tuple[str, ...], CallExpression]]:
        """Each expression over a call, after its limit's label and the tools that it is evaluated for."""
        return [
            (limit.label, limit.terms.tools, each)
            for limit in self.limits
            for each in (limit.when, limit.per, limit.amount)
            if each
        ]

    def lookalikes(self, tool: str) -> dict[str, list[str]]:
        """By a limit's label, the names in it that would fit this tool if they were spelt a little otherwise."""
        others = (limit for limit in self.limits if not limit.pattern.match(tool))
        found = {limit.label: [name for name in limit.terms.tools if resembles(name, tool)] for limit in others}
        return {label: names for label, names in found.items() if names}

    def measure(self, verdict: Verdict, question: Question, variables: Variables) -> Verdict:
        """The verdict, with all that the executor needs to judge the call by its limits. It depends on no count."""
        if not self.limits and not self.fair_by:
            return verdict
        limits, terms = self._of(question.tool)
        shares = []
        for limit in limits:
            try:
                if share := limit.share(question, variables):
                    shares.append(share)
            except ExpressionFailed as error:
                return replace(verdict, unmeasured=limit.label, detail=str(error).encode(errors="replace").decode())
        group = self._group(variables)
        if not shares:
            return replace(verdict, group=group)
        return replace(verdict, shares=tuple(shares), terms=terms, group=group)

    def _group(self, variables: Variables) -> str | None:
        # A call that lacks the value takes its principal's turn. No order of calls is worth a refusal.
        if self.fair_by:
            with suppress(ExpressionFailed, ValueError):
                return to_per(self.fair_by.value(variables))
        return None

    def _of(self, tool: str) -> tuple[list[Limit], msgspec.Raw]:
        found = self._by_tool.get(tool)
        if found is None:
            limits = [limit for limit in self.limits if limit.pattern.match(tool)]
            found = limits, msgspec.Raw(encode([limit.terms for limit in limits]))
            if len(self._by_tool) < _MAX_KNOWN_TOOLS:
                self._by_tool[tool] = found
        return found
