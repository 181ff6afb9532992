"""A policy file: reading its rules, and deciding by them."""

import fnmatch
import hashlib
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import replace

from toolbus_actors.authorizer.conditions import CallExpression, Condition, Variables
from toolbus_actors.authorizer.limit_file import parse_limits
from toolbus_actors.authorizer.misspellings import differs_by_case, resembles
from toolbus_contracts.calls import Approver
from toolbus_contracts.errors import MAX_DETAIL_CHARS, ConfigError
from toolbus_contracts.expressions.expression import ExpressionFailed
from toolbus_contracts.policy import Question, Verdict, check_message
from toolbus_contracts.schema.checking import Schema

Decision = Literal["allow", "ask", "deny"]

_MAX_REMEMBERED_TOOLS = 20_000
_KEYS = ("tools", "when", "decision", "approver", "message")
_TOOL_PATTERN = re.compile(r"[A-Za-z0-9_*?!\[\]-]+")


class RuleTried(NamedTuple):
    """One rule that was tried, and why it did or did not match."""

    rule: str
    matched: bool
    why: str


class Explanation(NamedTuple):
    """The rules that were tried, and the verdict."""

    steps: list[RuleTried]
    verdict: Verdict


class ToolKnowledge(NamedTuple):
    """What the bus knows that bears on one call. A policy that is tried with no bus has none of it."""

    # The input schema of the call's tool.
    schema: Schema | None = None
    # Those of `Rules.lookalikes` that fit no registered tool.
    unknown: frozenset[str] | None = None


def verdict_of(
    question: Question, decision: Decision, rule: str, approver: Approver = "operator", message: str = ""
) -> Verdict:
    """`needs_approval` turns an allow into an ask that the principal may answer, and changes nothing else."""
    if decision == "allow" and question.needs_approval:
        return Verdict(decision="ask", rule=f"{rule}, and the caller wants approval", approver="principal")
    return Verdict(decision=decision, rule=rule, approver=approver, message=message.encode(errors="replace").decode())


def default_verdict(question: Question) -> Verdict:
    """With no rules, a destructive call asks its principal, and any other is allowed."""
    if question.effect == "destructive":
        return verdict_of(question, "ask", "default", "principal")
    return verdict_of(question, "allow", "default")


def with_limits(verdict: Verdict, measured: Verdict) -> Verdict:
    """A policy function's verdict, with what the limits of the file that names it have measured."""
    if verdict.decision in ("deny", "error"):
        return verdict
    fields = ("shares", "terms", "group", "unmeasured", "detail")
    return replace(verdict, **{name: getattr(measured, name) for name in fields})


def error_verdict(rule: str, detail: str) -> Verdict:
    # An exception's text may hold half a surrogate pair, which no message can carry.
    return Verdict(decision="error", rule=rule, detail=detail.encode(errors="replace").decode()[:MAX_DETAIL_CHARS])


@dataclass(frozen=True)
class Rule:
    """One `[[rule]]`."""

    label: str
    tools: tuple[str, ...]
    pattern: re.Pattern[str]
    when: Condition | None
    decision: Decision
    approver: Approver
    message: str

    def verdict(self, question: Question) -> Verdict:
        if self.decision == "allow" and question.effect == "destructive" and question.tool not in self.tools:
            rule = f"{self.label}, which does not name this destructive tool"
            return Verdict(decision="ask", rule=rule, approver="principal")
        return verdict_of(question, self.decision, self.label, self.approver, self.message)


class Rules:
    """One version of a policy file. Raises ConfigError if it is broken."""

    def __init__(self, data: bytes, file_name: str) -> None:
        document = _document(data, file_name)
        self.limits = parse_limits(document, data.decode("utf-8-sig"), file_name)
        # A policy function that decides instead of rules, as `file.py:name` or `module:name`.
        self.function: str | None = document.get("function")
        self.rules = _parse(document, file_name)
        self.file_name = file_name
        # The same for a file that was only saved with other line ends.
        self.digest = hashlib.sha256(data.decode("utf-8-sig").replace("\r\n", "\n").encode()).hexdigest()[:12]
        self._data = data
        self._lookalikes: dict[str, dict[str, list[str]]] = {}

    def __reduce__(self) -> tuple[Callable[[bytes, str], "Rules"], tuple[bytes, str]]:
        return _rules_from, (self._data, self.file_name)

    @cached_property
    def expressions(self) -> list[tuple[str, tuple[str, ...], CallExpression]]:
        """Each expression, after its rule's label and the tools that it is evaluated for."""
        return [(rule.label, rule.tools, rule.when) for rule in self.rules if rule.when] + self.limits.expressions

    @cached_property
    def reads_input(self) -> bool:
        """Whether `judge` needs the tool's schema."""
        return any("input" in expression.names for _, _, expression in self.expressions)

    def lookalikes(self, tool: str) -> dict[str, list[str]]:
        """By a rule's label, the names in it that would guard this tool if they were spelt a little otherwise."""
        if tool not in self._lookalikes:
            if len(self._lookalikes) >= _MAX_REMEMBERED_TOOLS:
                self._lookalikes.clear()
            # Beside a rule that names the tool, one that always decides must be meant for another.
            named = any(tool in rule.tools for rule in self.rules)
            guards = (rule for rule in self.rules if rule.decision != "allow" and (rule.when or not named))
            self._lookalikes[tool] = {
                rule.label: names
                for rule in guards
                if not rule.pattern.match(tool) and (names := [name for name in rule.tools if resembles(name, tool)])
            } | self.limits.lookalikes(tool)
        return self._lookalikes[tool]

    def judge(self, question: Question, catalog: ToolKnowledge, steps: list[RuleTried] | None = None) -> Verdict:
        """The first rule that matches decides, and the limits measure the call. `steps` gets each rule that is tried.

        For a file that names a function, the verdict is an `allow`, which `with_limits` joins to that function's.

        It is pure, since the authorizer runs it in another process when it may take long.
        """
        variables, lookalikes = Variables(question, catalog.schema), self.lookalikes(question.tool)
        verdict = self._decide(question, variables, catalog, steps)
        if verdict.decision in ("deny", "error"):
            return verdict
        for label, names in lookalikes.items():
            if label in self.limits.labels and (why := _misspelt_limit(names, question.tool, catalog.unknown)):
                return replace(verdict, unmeasured=label, detail=why)
        return self.limits.measure(verdict, question, variables)

    def _decide(
        self, question: Question, variables: Variables, catalog: ToolKnowledge, steps: list[RuleTried] | None
    ) -> Verdict:
        if not self.rules:
            return Verdict(decision="allow", rule=self.function) if self.function else default_verdict(question)
        lookalikes = self.lookalikes(question.tool)
        for rule in self.rules:
            verdict = None
            if rule.label in lookalikes:
                why, verdict = _near_miss(rule.label, lookalikes[rule.label], question.tool, catalog.unknown)
            elif not rule.pattern.match(question.tool):
                why = "the tool is not among its tools"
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
                steps.append(RuleTried(rule.label, verdict is not None and verdict.decision != "error", why))
            if verdict:
                return verdict
        return Verdict(decision="deny", rule="no rule matched")


@lru_cache(maxsize=2)
def _rules_from(data: bytes, file_name: str) -> Rules:
    return Rules(data, file_name)


def _near_miss(label: str, names: list[str], tool: str, unknown: frozenset[str] | None) -> tuple[str, Verdict | None]:
    """To pass over a misspelt guard would hand the call to a later, laxer rule."""
    for name in names:
        if differs_by_case(name, tool) and (unknown is None or name in unknown):
            why = f"it names {tool!r} in another letter case; write the name as the tool has it"
            return why, error_verdict(label, why)
        if unknown is not None and name in unknown:
            why = (
                f"it names {name!r}, which fits no tool and looks like {tool!r}; correct the name, "
                f"or if it means another tool, put a rule for {tool!r} above it"
            )
            return why, error_verdict(label, why)
    doubt = f", but the bus refuses the call unless a tool fits {names[0]!r}" if unknown is None else ""
    return f"the tool is not among its tools{doubt}", None


def _misspelt_limit(names: list[str], tool: str, unknown: frozenset[str] | None) -> str | None:
    """To pass over it would leave the tool without its limit."""
    for name in names:
        if differs_by_case(name, tool) if unknown is None else name in unknown:
            return f"it names {name!r}, which fits no tool and looks like {tool!r}; correct the name, or take it out"
    return None


def _document(data: bytes, file_name: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{file_name} is not UTF-8. Save it with that encoding.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file_name} is not valid TOML: {error}.") from None
    if unknown := document.keys() - {"rule", "limit", "fair_by", "function"}:
        raise ConfigError(
            f"{file_name}: unknown key {min(unknown)!r}. Start each rule with a line [[rule]], and each limit with "
            "[[limit]]. Above them may stand fair_by and function."
        )
    return document


def _parse(document: dict[str, Any], file_name: str) -> list[Rule]:
    tables = document.get("rule", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(f"{file_name}: start each rule with a line [[rule]], in double brackets.")
    if tables and "function" in document:
        raise ConfigError(f"{file_name} has both rules and a function. Only one of them can decide.")
    if not tables and not any(document.get(key) for key in ("limit", "fair_by", "function")):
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
    if misplaced := table.keys() & {"fair_by", "function"}:
        raise ValueError(f"{min(misplaced)} belongs at the top of the file, above the first table")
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
    if "message" in table and decision == "allow":
        raise ValueError('message goes only with decision = "deny" or "ask"')
    check_message(table.get("message", ""))
    pattern = "|".join(map(fnmatch.translate, tools))
    return Rule(
        label=label,
        tools=tuple(tools),
        pattern=re.compile(pattern),
        when=_condition(table["when"]) if "when" in table else None,
        decision=decision,
        approver=_word(table, "approver", get_args(Approver)) if "approver" in table else "operator",
        message=table.get("message", "").strip(),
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
