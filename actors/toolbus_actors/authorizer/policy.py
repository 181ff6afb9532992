"""The three kinds of policy: the default, a TOML file that is read again when it changes, and a function."""

import logging
import os
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol

import anyio
from msgspec.structs import replace

from toolbus_actors.authorizer.function_policy import Ask, FunctionPolicy, PolicyRequest, import_function
from toolbus_actors.authorizer.rules import Explanation, Rules, RuleTried, ToolKnowledge, default_verdict, with_limits
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.policy import NO_POLICY, Question, Verdict
from toolbus_contracts.settings import Settings

__all__ = ["Ask", "Explanation", "FilePolicy", "Policy", "PolicyRequest", "PolicySource", "RuleTried", "load_policy"]

log = logging.getLogger("toolbus.policy")

PolicySource = str | Path | Callable[..., Any] | None

_MAX_FILE_BYTES = 1024 * 1024
_POLL_SECONDS = 0.25
# The first part of a file can be a valid policy that allows more, so a change counts only once it has stood still.
_POLLS_TO_SETTLE = 3
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):([A-Za-z_][\w.]*)")


class Policy(Protocol):
    """What decides about calls."""

    @property
    def label(self) -> str:
        """Its name and version, the same in each authorizer that has this policy."""

    async def decide(self, question: Question) -> Verdict:
        """Never raises: an error or a timeout is the decision "error"."""

    async def watch(self) -> None:
        """Keep up with edits until cancelled. Returns at once if there is no file to watch."""

    def explain(self, question: Question) -> Explanation:
        """The rules tried and the verdict. Raises ConfigError for a function."""


class DefaultPolicy:
    """Allows reads and writes, and asks about destructive calls. `chosen` is false if no policy was named."""

    def __init__(self, *, chosen: bool) -> None:
        self.chosen = chosen
        self.label = "default" if chosen else NO_POLICY

    async def decide(self, question: Question) -> Verdict:
        return self.judge(question)

    async def watch(self) -> None:
        """There is no file."""

    def explain(self, question: Question) -> Explanation:
        step = RuleTried("default", True, "with no policy, read and write are allowed and destructive asks")
        return Explanation([step], self.judge(question))

    def judge(self, question: Question) -> Verdict:
        verdict = default_verdict(question)
        return verdict if self.chosen else replace(verdict, no_policy=True)


class FilePolicy:
    """A TOML file. `rules` is its last good version."""

    def __init__(self, path: Path, function_timeout: float) -> None:
        # The functions that versions of the file have named. Code is loaded once.
        self.functions: dict[str, FunctionPolicy] = {}
        self._function_timeout = function_timeout
        # Links stay unresolved, since a deployment may swap one to change the file.
        self._path = path.expanduser().absolute()
        self._judged = self._read()
        self._load(self._judged)

    @property
    def label(self) -> str:
        return f"a file with the digest {self.rules.digest}"

    async def decide(self, question: Question, catalog: ToolKnowledge | None = None) -> Verdict:
        rules = self.rules
        verdict = rules.judge(question, catalog or ToolKnowledge())
        return (
            with_limits(await self.functions[rules.function].decide(question), verdict) if rules.function else verdict
        )

    def explain(self, question: Question, catalog: ToolKnowledge | None = None) -> Explanation:
        steps: list[RuleTried] = []
        return Explanation(steps, self.rules.judge(question, catalog or ToolKnowledge(), steps))

    def unmatched(self, tools: Collection[str]) -> list[tuple[str, str]]:
        """Each name or pattern that fits none of these tools, after its rule's label."""
        tables = [(rule.label, rule.tools) for rule in self.rules.rules]
        tables += [(limit.label, limit.terms.tools) for limit in self.rules.limits.limits]
        names = ((label, name) for label, named in tables for name in named if name != "*")
        return [(label, name) for label, name in names if not any(fnmatchcase(tool, name) for tool in tools)]

    async def watch(self) -> None:
        # Its own thread, which tools that fill the shared pool cannot hold up.
        limiter = anyio.CapacityLimiter(1)
        seen, polls = self._judged, 0
        while True:
            await anyio.sleep(_POLL_SECONDS)
            content = await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True, limiter=limiter)
            seen, polls = content, polls + 1 if content == seen else 1
            if content == self._judged or polls < _POLLS_TO_SETTLE:
                continue
            self._judged = content
            try:
                await anyio.to_thread.run_sync(self._load, content, limiter=limiter)
            except ConfigError as error:
                log.error("%s The last good policy stays in force.", error)
            else:
                counts = len(self.rules.rules), len(self.rules.limits.limits)
                log.info("Loaded %s again: %d rules and %d limits.", self._path.name, *counts)

    def _read(self) -> bytes | str:
        """The file's bytes, or why there are none."""
        try:
            with self._path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            return f"The policy file {self._path} cannot be read: {error.strerror}."
        return data if len(data) <= _MAX_FILE_BYTES else f"The policy file {self._path} is larger than 1 MiB."

    def _load(self, content: bytes | str) -> None:
        if isinstance(content, str):
            raise ConfigError(content)
        rules = Rules(content, self._path.name)
        if rules.function is not None:
            self._load_function(rules.function)
        self.rules = rules

    def _load_function(self, source: object) -> None:
        named = _FUNCTION.fullmatch(source) if isinstance(source, str) else None
        if named is None:
            raise ConfigError(f'{self._path.name}: function must be such as "rules.py:decide" or "shop.rules:decide".')
        if named[0] not in self.functions:
            where = str(self._path.parent / named[1]) if named[1].endswith(".py") else named[1]
            self.functions[named[0]] = FunctionPolicy(import_function(where, named[2]), self._function_timeout)


def load_policy(source: PolicySource, settings: Settings) -> Policy:
    """`source` is None, "default", a function, the path of a TOML file, `file.py:function` or `module:function`."""
    if source is None or source == "default":
        return DefaultPolicy(chosen=source is not None)
    if callable(source):
        return FunctionPolicy(source, settings.policy_timeout)
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if not text:
        raise ConfigError(f"A policy is a TOML file, file.py:function or a function, not {source!r}.")
    if named := _FUNCTION.fullmatch(text):
        return FunctionPolicy(import_function(named[1], named[2]), settings.policy_timeout)
    if text.endswith(".py"):
        raise ConfigError(f"Name the policy's function too, as in {text}:decide.")
    return FilePolicy(Path(text), settings.policy_timeout)
