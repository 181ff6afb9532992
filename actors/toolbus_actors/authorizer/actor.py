"""The authorizer's place on NATS: it adds the policy's verdict to each call."""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import anyio
from anyio.abc import TaskStatus
from msgspec.structs import replace

from toolbus_actors.authorizer.catalogs import Catalogs
from toolbus_actors.authorizer.policy import DefaultPolicy, FilePolicy, Policy
from toolbus_actors.authorizer.rules import Rules, ToolKnowledge, error_verdict, with_limits
from toolbus_actors.runtime.actor import answering_pings, from_core
from toolbus_actors.runtime.checks import Checks, Requester, Unfinished
from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import Signal, task_group
from toolbus_contracts import subjects
from toolbus_contracts.core import Routed
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.policy import NO_POLICY, Question, Recheck, TermsInForce, Verdict
from toolbus_contracts.settings import Settings
from toolbus_contracts.wire import BadMessage, Decoder, encode

_decode_routed: Decoder[Routed] = Decoder(Routed)
_decode_recheck: Decoder[Recheck] = Decoder(Recheck)

_MAX_AWAITING_LOOKUP = 1024
_MAX_OPEN_QUESTIONS = 4096
_MAX_OPEN_OF_A_PRINCIPAL = 1024


class _Asked(NamedTuple):
    # The same for each copy of a request.
    reply: str
    question: Question
    # The version of the tool that the input was checked by. A stored call names none.
    version: str | None
    deliver: Callable[[Verdict], None]


class Authorizer:
    """Asks its policy about each call that the router has passed, and about stored calls when the executor wants."""

    def __init__(self, link: Link, policy: Policy, settings: Settings) -> None:
        self._link = link
        self._policy = policy
        self._settings = settings
        self._catalogs = Catalogs(link)
        # Questions that wait for a lookup, and those behind them: a caller's calls keep their order.
        self._awaiting_lookup: deque[tuple[Rules, _Asked]] = deque()
        self._lookup_wanted = Signal()
        # What a policy function is being asked, so that it is not asked again each time that a caller sends again.
        self._open: set[str] = set()
        self._open_by_principal: Counter[tuple[str, str]] = Counter()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        link = self._link
        async with task_group() as self._tasks:
            self._checks = Checks(self._tasks, self._settings.check_timeout)
            async with (
                link.listen(subjects.AUTHORIZE, from_core(self._on_call), queue="authorizer"),
                link.listen(subjects.RECHECK, from_core(self._on_recheck), queue="authorizer"),
                link.listen(subjects.TERMS, from_core(self._on_terms), queue="authorizer"),
                answering_pings(link, "authorizer", policy=lambda: self._policy.label),
            ):
                self._tasks.start_soon(self._policy.watch)
                await link.settle()
                task_status.started()
                while True:
                    await self._lookup_wanted.wait()
                    await self._look_up_tools()

    def _on_call(self, _reply: str, data: bytes) -> None:
        routed = _decode_routed(data)
        if routed.route is None:
            raise BadMessage("A call with no route cannot be judged.")

        def deliver(verdict: Verdict) -> None:
            self._link.pass_on(subjects.ACCEPT, replace(routed, verdict=verdict))

        question = routed.question(routed.route.effect, routed.request.input)
        self._ask(_Asked(routed.reply, question, routed.route.version, deliver))

    def _on_recheck(self, reply: str, data: bytes) -> None:
        if reply:
            self._ask(_Asked(reply, _decode_recheck(data).question, None, partial(self._link.send, reply)))

    def _on_terms(self, reply: str, _data: bytes) -> None:
        policy = self._policy
        # One that was started without a policy by mistake must not lift the limits of the others.
        if reply and policy.label != NO_POLICY:
            limits = policy.rules.limits.limits if isinstance(policy, FilePolicy) else []
            self._link.send(reply, TermsInForce(limits=[limit.terms for limit in limits]))

    def _ask(self, asked: _Asked) -> None:
        if isinstance(self._policy, DefaultPolicy):
            asked.deliver(self._policy.judge(asked.question))
        elif isinstance(self._policy, FilePolicy):
            self._ask_rules(self._policy.rules, asked)
        else:
            self._ask_function(self._policy, asked)

    def _ask_rules(self, rules: Rules, asked: _Asked) -> None:
        if not self._awaiting_lookup and (catalog := self._catalogs.known(rules, asked.question.tool, asked.version)):
            self._judge(rules, catalog, asked)
        elif len(self._awaiting_lookup) < _MAX_AWAITING_LOOKUP:
            self._awaiting_lookup.append((rules, asked))
            self._lookup_wanted.set()

    async def _look_up_tools(self) -> None:
        while self._awaiting_lookup:
            rules, asked = self._awaiting_lookup[0]
            about = rules, asked.question.tool, asked.version
            try:
                catalog = self._catalogs.known(*about) or await self._catalogs.look_up(*about)
            except (BusUnavailable, BadMessage):
                # No executor leads. Those who asked will ask again.
                self._awaiting_lookup.clear()
                return
            self._awaiting_lookup.popleft()
            self._judge(rules, catalog, asked)

    def _judge(self, rules: Rules, catalog: ToolKnowledge, asked: _Asked) -> None:
        def deliver(verdict: Verdict | Unfinished) -> None:
            if isinstance(verdict, Unfinished):
                verdict = error_verdict(rules.file_name, f"The check of its conditions {verdict.why}.")
            elif rules.function and isinstance(self._policy, FilePolicy):
                joined = asked._replace(deliver=lambda decided: asked.deliver(with_limits(decided, verdict)))
                return self._ask_function(self._policy.functions[rules.function], joined)
            return asked.deliver(verdict)

        question = asked.question
        self._checks.make(
            Requester(question.app, question.principal, question.session),
            # A client may use an address again, so the key holds all that the verdict depends on.
            lambda: (asked.reply, sha256(encode(question)).digest(), asked.version, rules.digest, catalog.unknown),
            partial(rules.judge, question, catalog),
            deliver,
        )

    def _ask_function(self, function: Policy, asked: _Asked) -> None:
        whose = asked.question.app, asked.question.principal
        has_room = len(self._open) < _MAX_OPEN_QUESTIONS and self._open_by_principal[whose] < _MAX_OPEN_OF_A_PRINCIPAL
        if has_room and asked.reply not in self._open:
            self._open.add(asked.reply)
            self._open_by_principal[whose] += 1
            self._tasks.start_soon(self._await_function, function, asked, whose)

    async def _await_function(self, function: Policy, asked: _Asked, whose: tuple[str, str]) -> None:
        try:
            asked.deliver(await function.decide(asked.question))
        finally:
            self._open.remove(asked.reply)
            self._open_by_principal[whose] -= 1
            if not self._open_by_principal[whose]:
                del self._open_by_principal[whose]
