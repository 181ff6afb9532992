"""The three kinds of policy: the default, a TOML file that is read again when it changes, and a function."""

import logging
import os
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol

import anyio

from toolbus_actors.authorizer.function_policy import Ask, FunctionPolicy, PolicyRequest, import_function
from toolbus_actors.authorizer.rules import Explanation, Step, decide_by, parse_rules, verdict_of
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.policy import Question, Verdict
from toolbus_contracts.settings import Settings

__all__ = ["Ask", "Explanation", "FilePolicy", "Policy", "PolicyRequest", "PolicySource", "Step", "load_policy"]

log = logging.getLogger("toolbus.policy")

PolicySource = str | Path | Callable[..., Any] | None

_MAX_FILE_BYTES = 1024 * 1024
_POLL_SECONDS = 0.25
# The first part of a file can be a valid policy that allows more, so a change counts only once it has stood still.
_POLLS_TO_SETTLE = 3
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):([A-Za-z_][\w.]*)")


class Policy(Protocol):
    # True when `decide` never suspends.
    immediate: bool

    async def decide(self, question: Question) -> Verdict:
        """Never raises: an error or a timeout is the decision "error"."""

    async def watch(self) -> None:
        """Keep up with edits until cancelled. Returns at once if there is no file to watch."""

    def explain(self, question: Question) -> Explanation:
        """The rules tried and the verdict. Raises ConfigError for a function."""


class DefaultPolicy:
    immediate = True

    async def decide(self, question: Question) -> Verdict:
        return self._verdict(question)

    async def watch(self) -> None:
        """There is no file."""

    def explain(self, question: Question) -> Explanation:
        step = Step("default", True, "with no policy, read and write are allowed and destructive asks")
        return Explanation([step], self._verdict(question))

    def _verdict(self, question: Question) -> Verdict:
        if question.effect == "destructive":
            return verdict_of(question, "ask", "default", "principal")
        return verdict_of(question, "allow", "default")


class FilePolicy:
    immediate = True

    def __init__(self, path: Path) -> None:
        # Links stay unresolved, since a deployment may swap one to change the file.
        self._path = path.expanduser().absolute()
        self._judged = self._read()
        self._load(self._judged)

    async def decide(self, question: Question) -> Verdict:
        return decide_by(self._rules, question)

    def explain(self, question: Question) -> Explanation:
        steps: list[Step] = []
        return Explanation(steps, decide_by(self._rules, question, steps))

    def unmatched(self, tools: Collection[str]) -> list[tuple[str, str]]:
        """Each name or pattern that fits none of these tools, after its rule's label."""
        names = ((rule.label, name) for rule in self._rules for name in rule.tools if name != "*")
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
                log.info("Loaded %s again: %d rules.", self._path.name, len(self._rules))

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
        self._rules = parse_rules(content, self._path.name)


def load_policy(source: PolicySource, settings: Settings) -> Policy:
    """`source` is None, a function, the path of a TOML file, `file.py:function` or `module:function`."""
    if source is None:
        return DefaultPolicy()
    if callable(source):
        return FunctionPolicy(source, settings.policy_timeout)
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if not text:
        raise ConfigError(f"A policy is a TOML file, file.py:function or a function, not {source!r}.")
    if named := _FUNCTION.fullmatch(text):
        return FunctionPolicy(import_function(named[1], named[2]), settings.policy_timeout)
    if text.endswith(".py"):
        raise ConfigError(f"Name the policy's function too, as in {text}:decide.")
    return FilePolicy(Path(text))
