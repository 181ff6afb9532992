"""The checker can fail: on a bus with a fault put in, and on each kind of bad evidence."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.chaos import limits
from tests.chaos.checker import Evidence, check
from tests.chaos.ledger import Entry
from tests.chaos.orders import Order, check_orders
from tests.chaos.pruning import allow_for_pruning
from tests.chaos.run import run
from tests.chaos.shop import SECRET
from tests.chaos.workload import Notes
from toolbus_actors.client.result import Result
from toolbus_contracts.calls import CallResult
from toolbus_contracts.errors import CODES, failure


async def test_the_checker_finds_writes_that_ran_twice_when_the_started_claim_is_not_stored(tmp_path):
    report = await run(
        tmp_path,
        seed=1,
        calls=1000,
        fault_count=2,
        nodes=1,
        kinds={"kill leader": 1},
        env={"CHAOS_WITHOUT_STARTED": "1"},
    )
    assert "started twice" in {violation.promise for violation in report.violations}


def entry(event, call_id, run=None, *, tool="charge", ticket=None, attempt=1, at=10):
    return Entry(event, run or call_id, call_id, attempt, tool, ticket or call_id, "lane", 1, at)


def ran(call_id, run=None, **fields):
    return [entry("start", call_id, run, **fields), entry("done", call_id, run, **fields)]


def told(call_id, code=None, *, key=None, output=None, message=""):
    sent = CallResult(
        call_id=call_id,
        tool="charge",
        key=key or call_id,
        state=CODES[code].state if code else "succeeded",
        output=f'"{output or call_id}"'.encode(),
        error=code and failure(code, message),
    )
    return call_id, Result.of(sent)


def stored(tool="charge", attempts=1, **outcomes):
    return {
        call_id: SimpleNamespace(
            key=call_id,
            tool=tool,
            parent=None,
            attempts=attempts,
            state=CODES[outcome].state if outcome in CODES else outcome,
            code=outcome if outcome in CODES else None,
        )
        for call_id, outcome in outcomes.items()
    }


A, BOTH = stored(a="succeeded"), stored(a="succeeded", b="succeeded")
TWO_OUTPUTS = [told("a"), told("a", output="x")]
OVERLAP = [entry("start", "a"), *ran("b"), entry("done", "a")]
CHARGES = [f"t1{number:02}" for number in range(limits.CAP + 1)]
REFUNDS = [f"r{number}" for number in range(limits.PLACES + 1)]
CROWD = [replace(entry("start", name, tool="refund"), lane=None) for name in REFUNDS]
CROWDED = stored("refund", **dict.fromkeys(REFUNDS, "outcome-unknown"))


def charged(names, **more):
    ledger = [each for name in names for each in ran(name)]
    return Evidence(ledger, [], stored(**dict.fromkeys(names, "succeeded")), **more)


@pytest.mark.parametrize(
    ("promise", "evidence"),
    [
        ("started twice", Evidence([*ran("a"), *ran("a", "again")], [], A)),
        ("started twice", Evidence([*ran("a"), *ran("b", ticket="a")], [], BOTH)),
        ("started twice", Evidence([each for run in "wxyz" for each in ran("a", run, tool="store")], [], A)),
        ("false success", Evidence([], [], A)),
        ("false success", Evidence(ran("a"), [told("a", output="made up")], A)),
        ("false run", Evidence([], [told("a", "tool-failed")], stored(a="tool-failed"))),
        ("ran after no", Evidence(ran("a"), [told("a", "cancelled")], stored(a="cancelled"))),
        ("ran after no", Evidence(ran("b", ticket="a"), [told("a", "policy-denied")], stored(b="succeeded"))),
        ("ran after no", Evidence(ran("a"), [told("a", "outcome-unknown")], stored(a="timeout"))),
        ("ran after no", Evidence(ran("a", tool="store"), [told("a", "cancelled")], stored("store", a="cancelled"))),
        ("needless unknown", Evidence(ran("a", tool="store"), [], stored("store", a="outcome-unknown"))),
        ("ran unrecorded", Evidence(ran("a"), [], {})),
        ("ran unapproved", Evidence(ran("a", tool="erase"), [], A, [("a", False)])),
        ("two decisions", Evidence(ran("a", tool="erase"), [], A, [("a", False), ("a", True)])),
        ("no outcome", Evidence([], [], stored(a="queued"))),
        ("starved", Evidence([], [], stored(attempts=0, a="timeout"))),
        ("lost", Evidence([], [told("a", "cancelled")], {})),
        ("outcome changed", Evidence(ran("a"), [told("a")], stored(a="outcome-unknown"))),
        ("outcome changed", Evidence([*ran("a", tool="store"), *ran("a", "x", tool="store")], TWO_OUTPUTS, A)),
        ("two calls for a key", Evidence([*ran("a"), *ran("b")], [told("a"), told("b", key="a")], BOTH)),
        ("lane overlap", Evidence(OVERLAP, [], BOTH)),
        ("lane overlap", Evidence(OVERLAP, [], BOTH, given_up={("a", 1): 11})),
        ("lane overlap", Evidence(OVERLAP, [], BOTH, given_up={("a", 2): 9})),
        ("lane order", Evidence([*ran("b"), *ran("a")], [], BOTH)),
        ("limit passed", charged(CHARGES)),
        ("limit passed", Evidence(CROWD, [], CROWDED)),
        ("ran after no", Evidence(ran("b", ticket="a"), [told("a", "limit-exceeded")], stored(b="succeeded"))),
        ("miscounted", charged(CHARGES[:2], counted={"t1": 1})),
        ("miscounted", charged(CHARGES[:2], counted={"t1": 3})),
        (None, charged(CHARGES[1:], counted={"t1": limits.CAP})),
        (None, Evidence(CROWD, [], CROWDED, given_up={("r0", 1): 9})),
        ("leak", Evidence([], [], {}, sightings=1)),
        ("leak", Evidence(ran("a"), [told("a", "tool-failed", message=SECRET)], stored(a="tool-failed"))),
        (None, Evidence([*ran("a"), *ran("b")], [told("a"), told("b")], BOTH)),
        (None, Evidence(ran("a", tool="store"), [], stored("store", a="timeout"))),
        (None, Evidence(OVERLAP, [], BOTH, given_up={("a", 1): 9})),
    ],
)
def test_the_checker_names_each_broken_promise(promise, evidence):
    assert {violation.promise for violation in check(evidence)} == ({promise} if promise else set())


@pytest.mark.parametrize(
    ("promises", "evidence", "answered", "now"),
    [
        (set(), Evidence(ran("a"), [told("a")], {}), 1, 31),
        ({"lost", "ran unrecorded"}, Evidence(ran("a"), [told("a")], {}), 1, 29),
        ({"lost", "ran unrecorded"}, Evidence([entry("start", "a")], [told("a", "outcome-unknown")], {}), 1, 99),
        ({"started twice"}, Evidence([*ran("a"), *ran("b", ticket="a")], [], {}), 29, 99),
        (set(), Evidence([*ran("a"), *ran("b", ticket="a")], [], {}), 31, 99),
    ],
)
def test_a_call_may_be_forgotten_only_after_the_retention_and_never_while_unknown(promises, evidence, answered, now):
    notes = Notes(first_sent={"a": 0}, last_answered={"a": answered})
    assert {violation.promise for violation in check(allow_for_pruning(evidence, notes, 30, now))} == promises


@pytest.mark.parametrize(("count", "promises"), [(2, set()), (1, {"miscounted"})])
def test_a_charge_that_an_outage_held_up_past_the_retention_still_counts_for_its_cap(count, promises):
    prompt, late = CHARGES[:2]
    notes = Notes(first_sent={prompt: 0, late: 0}, last_answered={prompt: 1, late: 40})
    evidence = allow_for_pruning(charged([prompt, late], counted={"t1": count}), notes, 30, 50)
    assert {violation.promise for violation in check(evidence)} == promises


@pytest.mark.parametrize(
    ("promise", "steps", "code", "more"),
    [
        ("needless pause", ["reserve"], "cancelled", {"paused": True, "cancelled": True}),
        ("false success", ["reserve", "charge"], None, {}),
        ("step skipped", ["reserve", "ship"], None, {}),
        ("order lost", [], "worker-lost", {}),
        ("ran after no", ["reserve"], "cancelled", {"cancelled": True}),
        ("half done", ["reserve", "charge"], "resolved-failed", {"cancelled": True}),
    ],
)
def test_the_checker_finds_an_order_that_went_wrong(promise, steps, code, more):
    ledger = [each for step in steps for each in ran(step, tool="act", ticket=f"t1.{step}")]
    order = Order("t1", {"parts": 0, "steady": True}, told("t1", code)[1], **more)
    evidence = Evidence(ledger, [], stored("order", t1=code or "succeeded"), orders=[order])
    assert promise in dict(check_orders(evidence))
