"""A policy file: reading its rules, and deciding by them."""

import fnmatch
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from toolbus_actors.authorizer.conditions import Condition, Variables
from toolbus_contracts.calls import Approver
from toolbus_contracts.errors import MAX_DETAIL_CHARS, ConfigError
from toolbus_contracts.expressions.expression import ExpressionFailed
from toolbus_contracts.policy import Question, Verdict

Decision = Literal["allow", "ask", "deny"]

_KEYS = ("tools", "when", "decision", "approver")
_TOOL_PATTERN = re.compile(r"[A-Za-z0-9_*?!\[\]-]+")


class Step(NamedTuple):
    """One rule that was tried, and why it did or did not match."""

    rule: str
    matched: bool
    why: str


class Explanation(NamedTuple):
    steps: list[Step]
    verdict: Verdict


def verdict_of(question: Question, decision: Decision, rule: str, approver: Approver = "operator") -> Verdict:
    """`needs_approval` turns an allow into an ask that the principal may answer, and changes nothing else."""
    if decision == "allow" and question.needs_approval:
        return Verdict(decision="ask", rule=f"{rule}, and the caller wants approval", approver="principal")
    return Verdict(decision=decision, rule=rule, approver=approver)


def error_verdict(rule: str, detail: str) -> Verdict:
    # An exception's text may hold half a surrogate pair, which no message can carry.
    return Verdict(decision="error", rule=rule, detail=detail.encode(errors="replace").decode()[:MAX_DETAIL_CHARS])


@dataclass(frozen=True)
class Rule:
    label: str
    tools: tuple[str, ...]
    pattern: re.Pattern[str]
    caseless: re.Pattern[str]
    when: Condition | None
    decision: Decision
    approver: Approver

    def guards_in_another_case(self, tool: str) -> bool:
        """Passing over such a rule would hand the call to a later, laxer one."""
        return self.decision != "allow" and self.caseless.match(tool) is not None

    def verdict(self, question: Question) -> Verdict:
        if self.decision == "allow" and question.effect == "destructive" and question.tool not in self.tools:
            rule = f"{self.label}, which does not name this destructive tool"
            return Verdict(decision="ask", rule=rule, approver="principal")
        return verdict_of(question, self.decision, self.label, self.approver)


def decide_by(rules: list[Rule], question: Question, steps: list[Step] | None = None) -> Verdict:
    """The first rule that matches decides. If `steps` is given, each rule tried is added to it."""
    variables = Variables(question)
    for rule in rules:
        verdict = None
        if not rule.pattern.match(question.tool):
            why = "the tool is not among its tools"
            if rule.guards_in_another_case(question.tool) and not any(question.tool in each.tools for each in rules):
                why = f"it names {question.tool!r} in another letter case; write the name as the tool has it"
                verdict = error_verdict(rule.label, why)
        elif rule.when is None:
            why, verdict = "the tool is among its tools", rule.verdict(question)
        else:
            try:
                verdict = rule.verdict(question) if rule.when.holds(variables) else None
                why = f"`{rule.when.source}` is {'true' if verdict else 'false'}"
            except ExpressionFailed as error:
                why = f"`{rule.when.source}` failed: {error}"
                verdict = error_verdict(rule.label, why)
        if steps is not None:
            steps.append(Step(rule.label, verdict is not None and verdict.decision != "error", why))
        if verdict:
            return verdict
    return Verdict(decision="deny", rule="no rule matched")


def parse_rules(data: bytes, file_name: str) -> list[Rule]:
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{file_name} is not UTF-8. Save it with that encoding.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file_name} is not valid TOML: {error}.") from None
    if unknown := document.keys() - {"rule"}:
        raise ConfigError(f"{file_name}: unknown key {min(unknown)!r}. Start each rule with a line [[rule]].")
    tables = document.get("rule", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(f"{file_name}: start each rule with a line [[rule]], in double brackets.")
    if not tables:
        raise ConfigError(f'{file_name} has no [[rule]]. To deny all, write one with tools = ["*"], decision = "deny".')
    return list(_rules(tables, file_name))


def _rules(tables: list[dict[str, Any]], file_name: str) -> Iterator[Rule]:
    for number, table in enumerate(tables, 1):
        label = f"{file_name} rule {number}"
        try:
            yield _rule(table, label)
        except ValueError as error:
            raise ConfigError(f"{label}: {error}.") from None


def _rule(table: dict[str, Any], label: str) -> Rule:
    if unknown := table.keys() - _KEYS:
        raise ValueError(f"unknown key {min(unknown)!r}; a rule has {', '.join(_KEYS)}")
    tools = table.get("tools")
    if not isinstance(tools, list) or not tools:
        raise ValueError('tools must be a list of names, such as ["refund_order"] or ["*"]')
    for tool in tools:
        if not isinstance(tool, str) or not _TOOL_PATTERN.fullmatch(tool):
            raise ValueError(f"{tool!r} can match no tool; write each name or pattern in its own quotes, unpadded")
    decision = _word(table, "decision", get_args(Decision))
    if "approver" in table and decision != "ask":
        raise ValueError('approver goes only with decision = "ask"')
    pattern = "|".join(map(fnmatch.translate, tools))
    return Rule(
        label=label,
        tools=tuple(tools),
        pattern=re.compile(pattern),
        caseless=re.compile(pattern, re.IGNORECASE),
        when=_condition(table["when"]) if "when" in table else None,
        decision=decision,
        approver=_word(table, "approver", get_args(Approver)) if "approver" in table else "operator",
    )


def _word(table: dict[str, Any], key: str, words: tuple[str, ...]) -> Any:
    value = table.get(key)
    if isinstance(value, str) and (word := value.strip().lower()) in words:
        return word
    choices = " or ".join(f'"{word}"' for word in words)
    raise ValueError(f"{key} must be {choices}" + (f", not {value!r}" if key in table else ""))


def _condition(source: Any) -> Condition:
    if not isinstance(source, str) or not source.strip():
        raise ValueError('when must be a CEL expression in quotes, such as "input.amount > 100"')
    try:
        return Condition(source.strip())
    except ValueError as error:
        raise ValueError(f"when {error}") from None
