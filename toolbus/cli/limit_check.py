"""The part of `toolbus policy check` that is about limits."""

from decimal import Decimal

from toolbus.cli.tables import print_table
from toolbus_actors.authorizer.limits import Limit, LimitRules
from toolbus_actors.authorizer.rules import Explanation, RuleTried
from toolbus_actors.client.bus import Bus
from toolbus_contracts.limits import EXACT, ZERO, Share, Terms, format_amount
from toolbus_contracts.models.capabilities import CAPABILITIES
from toolbus_contracts.policy import Question, Verdict


def print_limits(limits: LimitRules) -> None:
    """How the file was understood."""
    rows = [
        [
            limit.terms.name,
            ",".join(limit.terms.tools),
            limit.terms.per or "the whole bus",
            limit.amount.source if limit.amount else 1,
            _allows(limit.terms),
            limit.terms.over,
        ]
        for limit in limits.limits
    ]
    if rows:
        print_table(["LIMIT", "TOOLS", "PER", "AMOUNT", "ALLOWS", "OVER"], rows)


async def read_used(bus: Bus, app: str, verdict: Verdict) -> dict[str, Decimal]:
    """By limit, what the counts of this call stand at. One that the bus lacks, or does not show, is left out."""
    known, used = {each.name for each in await bus.limits(top=1)}, {}
    for share in verdict.shares:
        if share.limit in known:
            found = await bus.limits(share.limit, per=share.per, app=app)
            used[share.limit] = max((count.used for each in found for count in each.counts), default=ZERO)
    return used


def explain_limits(
    limits: LimitRules, question: Question, explained: Explanation, used: dict[str, Decimal]
) -> Explanation:
    """Add a step for each limit of the call's tool, and decide as the executor would with these counts."""
    steps, verdict = list(explained.steps), explained.verdict
    if explained.verdict.decision in ("deny", "error"):
        return explained
    if verdict.unmeasured:
        limit = next(each for each in limits.limits if each.label == verdict.unmeasured)
        if _needs_a_router(limit, question):
            why = "its amount is an estimate, which only a router makes; no limit was judged"
            return Explanation([*steps, RuleTried(limit.label, True, why)], verdict)
        error = Verdict(decision="error", rule=limit.label, detail=verdict.detail)
        return Explanation([*steps, RuleTried(limit.label, False, verdict.detail or "")], error)
    shares = {share.limit: share for share in verdict.shares}
    for limit in limits.limits:
        terms = limit.terms
        if share := shares.get(terms.name):
            fits = terms.max is None or EXACT.add(used.get(terms.name, ZERO), share.amount) <= terms.max
            steps.append(RuleTried(limit.label, True, _taking(terms, share, used.get(terms.name), fits=fits)))
            if fits or verdict.decision == "deny":
                continue
            if terms.over == "deny" or (terms.over == "wait" and share.amount > (terms.max or ZERO)):
                verdict = Verdict(decision="deny", rule=limit.label)
            elif terms.over == "ask" and verdict.decision == "allow":
                verdict = Verdict(decision="ask", rule=limit.label)
        elif limit.when and limit.pattern.match(question.tool):
            steps.append(RuleTried(limit.label, False, f"`{limit.when.source}` is false"))
    return Explanation(steps, verdict)


def _needs_a_router(limit: Limit, question: Question) -> bool:
    uses_estimate = limit.amount is not None and "estimate" in limit.amount.names
    return uses_estimate and question.estimate is None and question.tool in CAPABILITIES


def _allows(terms: Terms) -> str:
    at_once = f"{terms.concurrent} at once" if terms.concurrent else ""
    return " and ".join(part for part in (terms.allowance, at_once) if part)


def _taking(terms: Terms, share: Share, used: Decimal | None, *, fits: bool) -> str:
    text = f"it takes {format_amount(share.amount)} of {_allows(terms)}"
    if share.per is not None:
        text += f" for {share.per!r}"
    if used is not None and terms.max is not None:
        text += f"; {format_amount(used)} is taken"
    elif fits and terms.max is not None:
        text += "; its count was not read"
    return text if fits else f"{text}, so it does not fit"
