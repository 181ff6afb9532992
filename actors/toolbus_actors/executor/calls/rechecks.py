"""Asking the policy again about calls that are already stored."""

from contextlib import suppress

import anyio

from toolbus_actors.executor.limits import Limits
from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_actors.executor.term import Term
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.errors import BusUnavailable
from toolbus_contracts.lifecycle import rules
from toolbus_contracts.policy import Question, Recheck, Verdict
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import CORE
from toolbus_contracts.wire import BadMessage, Decoder

_decode_verdict: Decoder[Verdict] = Decoder(Verdict)


async def ask_policy(link: Link, question: Question, settings: Settings) -> Verdict | None:
    """None if no authorizer answers."""
    with suppress(BusUnavailable, BadMessage):
        return await link.ask(
            CORE, subjects.RECHECK, Recheck(question=question), _decode_verdict, settings.policy_timeout + 2
        )
    return None


class Rechecks:
    """Asks the policy about each call that has been approved, since the policy may have changed meanwhile."""

    def __init__(self, term: Term, limits: Limits) -> None:
        self._limits = limits
        self._link, self._ledger, self._writer = term.link, term.ledger, term.writer
        self._tasks, self._settings = term.tasks, term.settings
        self._asking: set[LedgerCall] = set()

    def update(self, call: LedgerCall) -> None:
        if call.rechecking and call not in self._asking:
            self._asking.add(call)
            self._tasks.start_soon(self._recheck, call)

    async def _recheck(self, call: LedgerCall) -> None:
        accepted = call.accepted
        # With no authorizer the call goes nowhere, until its time to start runs out.
        while call.rechecking:
            question = Question(
                app=accepted.app,
                principal=accepted.principal,
                session=accepted.session,
                tool=accepted.tool,
                effect=accepted.effect,
                input=self._ledger.input_of(call),
                claims=accepted.claims,
                provenance=accepted.provenance,
                component=accepted.component,
                needs_approval=accepted.needs_approval,
                parent=accepted.parent,
                estimate=accepted.estimate,
            )
            verdict = await ask_policy(self._link, question, self._settings)
            if verdict and verdict.no_policy and self._ledger.facts.policy_required:
                # That is no answer, and must not undo an approval. Another authorizer may have the policy.
                await anyio.sleep(0.5)
            elif verdict and call.rechecking:
                verdict = self._limits.judge(call.accepted.app, verdict, call.waived)
                window = self._limits.longest_wait(verdict)
                self._writer.add_all(rules.recheck(call, self._ledger.now(), verdict, self._settings, window))
        self._asking.remove(call)
