"""A limit is never passed, judged by what the tools themselves saw."""

import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import closing
from decimal import Decimal

import anyio
import pytest

import toolbus
from tests.kit import together, until
from tests.promises.harness import (
    OVERLOADED,
    PATIENCE,
    STORE,
    all_so_far_is_purged,
    ending,
    fill,
    is_gone,
    journal_state,
    noise,
    reaches,
    restart_core,
)
from toolbus_actors.executor.store.ledger import Ledger

EXCEEDED = ("denied", "limit-exceeded", "no", True)


def limit(name, tool=None, **keys):
    lines = [f"{key} = {str(value).lower() if value is True else repr(value)}" for key, value in keys.items()]
    return "\n".join(["[[limit]]", f"name = {name!r}", f"tools = [{tool or name!r}]", *lines, ""])


def cap(name, tool=None, **keys):
    return limit(name, tool, **{"per": "principal", "amount": "input.cents", "max": 100, "window": "24h"} | keys)


class Bank:
    """Its tools do as `how` says. One that holds runs until the test opens that gate."""

    def __init__(self, testbed):
        self.testbed, self.policy = testbed, testbed.folder / "policy.toml"
        self.paid, self.starts, self.gates = Counter(), defaultdict(list), defaultdict(anyio.Event)

    async def open(self, policy, *tools, **settings):
        self.tools = tools
        self.policy.write_text(policy)
        worker = toolbus.Worker("bank")
        for name in tools:
            worker.tool(name=name, effect="write", lane=None)(self._pay)
        self.bus = await self.testbed.start(worker, policy=self.policy, **settings)
        return self.bus

    async def _pay(self, ctx: toolbus.Context, cents: float = 1, how: str = "", charged: float | None = None) -> dict:
        """Pay."""
        self.starts[ctx.principal].append(time.monotonic())
        if how.startswith("hold"):
            await self.gates[how].wait()
        if how.endswith("declines"):
            raise toolbus.ToolError("No.")
        self.paid[ctx.principal] += Decimal(repr(cents))
        if how == "crashes":
            raise RuntimeError("A bug.")
        if how == "unsure":
            raise toolbus.OutcomeUnknown("The bank did not answer.")
        return {"charged": charged}

    def session(self, principal="ann", **claims):
        return self.bus.session("chat", principal=principal, tools=self.tools, claims=claims)

    async def call(self, tool, cents=1, principal="ann", key=None, **input):
        return await self.session(principal).call(tool, {"cents": cents, **input}, key=key)

    async def submit(self, tool, cents=1, principal="ann", **input):
        return await self.session(principal).submit(tool, {"cents": cents, **input})

    async def used(self, name, per="ann"):
        [found] = await self.bus.limits(name, per=per)
        return found.counts[0].used

    async def edit(self, policy, until_limits):
        self.policy.write_text(policy)

        async def loaded():
            return until_limits({each.name: each for each in await self.bus.limits()})

        await until(loaded)

    async def restart(self, **options):
        await restart_core(self.testbed, policy=self.policy, **options)


@pytest.fixture
def bank(testbed):
    return Bank(testbed)


async def test_a_cap_refuses_what_does_not_fit_and_counts_only_what_may_have_happened(bank):
    bus = await bank.open(cap("pay", message="At most 1 euro a day.") + cap("tenths", max=0.3), "pay", "tenths")
    raced = await together(*(bank.call("pay", 30, key=str(number)) for number in range(20)))
    refused = [each for each in raced if not each.ok]
    assert (bank.paid["ann"], {ending(each) for each in refused}) == (90, {EXCEEDED})
    error = refused[0].error
    assert (error.message, error.limit, 86_000 < error.retry_after <= 86_400) == ("At most 1 euro a day.", "pay", True)
    assert refused[0].for_model()["error"]["retry_after"] == error.retry_after

    # A replay takes nothing, a refusal leaves its key free, and everyone has a count of their own.
    assert (await bank.call("pay", 30, key=next(each.key for each in raced if each.ok))).replayed
    assert (await bank.call("pay", 10, key=refused[0].key)).ok
    assert await bank.used("pay") == 100
    alone = await bank.call("pay", 101, "bob")
    assert (ending(alone), alone.error.retry_after) == ((*EXCEEDED[:3], False), None)

    assert (await bank.call("pay", 100, "bob", how="declines")).error.code == "tool-error"
    assert (await bank.call("pay", 20, "bob", how="crashes")).error.code == "tool-failed"
    never, perhaps = [await bank.call("pay", 40, "bob", how="unsure") for _ in range(2)]
    assert ending(await bank.call("pay", 1, "bob")) == EXCEEDED
    await bank.restart(cold=True)
    await bus.resolve(perhaps.call_id, state="failed", by="ops")
    assert await bank.used("pay", "bob") == 100
    for _ in range(2):
        await bus.resolve(never.call_id, state="failed", ran="no", by="ops")
        assert await bank.used("pay", "bob") == 60

    assert [(await bank.call("tenths", 0.1, "eve")).ok for _ in range(4)] == [True, True, True, False]
    assert await bank.used("tenths", "eve") == Decimal("0.3")
    assert ending(await bank.call("pay", -5, "eve"))[:2] == ("denied", "policy-error")
    assert "is negative" in (await bus.history((await bus.calls(limit=1))[0].call_id)).records[0].detail

    [pay, _] = await bus.limits()
    assert [(each.app, each.per, each.used) for each in pay.counts] == [("default", "ann", 100), ("default", "bob", 60)]


async def test_a_call_takes_from_all_of_its_limits_or_from_none(bank):
    policy = cap("each", "pay") + limit("all", "pay", max=3, window="1h", when="input.cents > 1")
    bus = await bank.open(policy + limit("turn", "pay", concurrent=1), "pay")
    running = await bank.submit("pay", 60, how="hold")
    await reaches(bus, running, "running")
    queued = await bank.submit("pay", 40)
    assert (await bank.call("pay", 2)).error.limit == "each"
    assert await bank.used("all") == 2
    await bus.cancel(queued.call_id)
    assert (await bank.used("each"), await bank.used("all")) == (60, 1)
    bank.gates["hold"].set()
    assert [(await bank.call("pay", 5, "bob")).error for _ in range(3)][2].limit == "all"
    assert (await bank.call("pay", 1, "bob")).ok
    assert await bank.used("each", "bob") == 11


async def test_a_parked_call_is_judged_again_and_an_operator_lets_it_pass_only_the_limit_that_parked_it(bank):
    bus = await bank.open(cap("soft", "pay", over="ask") + cap("hard", "pay", max=300), "pay")
    session = bank.session()
    early = await session.call("pay", {"cents": 70}, needs_approval=True)
    assert (early.approver, early.parked_by, await bank.used("soft")) == ("principal", (), 0)
    assert (await bank.call("pay", 60)).ok
    again = await session.approve(early.call_id)
    assert (again.state, again.approver, again.parked_by) == ("awaiting-approval", "operator", ("soft",))
    large = await bank.call("pay", 200)
    assert (large.approver, large.parked_by) == ("operator", ("soft",))
    with pytest.raises(toolbus.Forbidden):
        await session.approve(large.call_id)
    await bank.restart(cold=True)
    await bus.approve(early.call_id, by="ops", parking=again.parking)
    assert (await bus.wait(early.call_id)).ok
    denied = await bus.approve(large.call_id, by="ops")
    assert (ending(denied), denied.error.limit) == (EXCEEDED, "hard")
    assert bank.paid["ann"] == await bank.used("soft") == await bank.used("hard") == 130


async def test_an_approval_passes_a_limit_that_parked_the_call_again_only_if_it_names_that_parking(bank):
    bus = await bank.open(cap("soft", "pay", over="ask"), "pay")
    session = bank.session()
    raced, edited = [(await session.call("pay", {"cents": 70}, needs_approval=True)).call_id for _ in range(2)]
    assert (await bank.call("pay", 60)).ok

    async def approve(call_id, **how):
        try:
            return (await bus.approve(call_id, **how)).state
        except toolbus.AlreadyDecided:
            return "too late"

    answers = await together(approve(raced, by="dana"), approve(raced, by="eli"))
    assert sorted(answers) == ["awaiting-approval", "too late"]
    answers = [await approve(edited, by="dana", input={"cents": 80}) for _ in range(2)]
    assert answers == ["awaiting-approval", "too late"]
    await bank.restart(cold=True)
    for stale in (None, 1):
        with pytest.raises(toolbus.AlreadyDecided, match=r"parked again, over the limit soft.*parking 2"):
            await bus.approve(raced, by="eli", parking=stale)
    with pytest.raises(toolbus.WrongState):
        await bus.approve(raced, by="eli", parking=3)
    assert bank.paid["ann"] == 60
    for call_id in (raced, edited):
        await bus.approve(call_id, by="eli", parking=(await bus.wait(call_id, 0)).parking)
        assert (await bus.wait(call_id)).ok
    assert bank.paid["ann"] == 210

    # This limit was on show from the start.
    known = await session.call("pay", {"cents": 1}, needs_approval=True)
    assert (known.parked_by, (await session.approve(known.call_id)).parking) == (("soft",), 2)
    assert await approve(known.call_id, by="dana") != "too late"


async def test_a_limit_that_was_passed_for_one_input_is_judged_again_when_a_later_approver_changes_it(bank):
    bus = await bank.open(cap("soft", "pay", over="ask") + cap("wide", "pay", max=200, over="ask"), "pay")
    call_id = (await bank.call("pay", 150)).call_id
    assert (await bank.call("pay", 60)).ok
    assert (await bus.approve(call_id, by="dana")).parked_by == ("wide",)
    raised = await bus.approve(call_id, by="eli", input={"cents": 9000}, parking=2)
    assert (raised.state, raised.parked_by) == ("awaiting-approval", ("soft",))
    await bank.restart(cold=True)
    await bus.approve(call_id, by="dana", parking=3)
    assert (await bus.wait(call_id)).ok
    assert bank.paid["ann"] == 9060


async def test_no_effect_gives_back_what_a_colleague_has_settled_only_if_it_overrules_them(bank):
    bus = await bank.open(cap("pay"), "pay")
    call_id = (await bank.call("pay", 40, how="unsure")).call_id
    await bus.resolve(call_id, state="failed", ran="yes", by="dana")
    with pytest.raises(toolbus.AlreadyDecided, match="dana already resolved"):
        await bus.resolve(call_id, state="failed", ran="no", by="eli")
    assert await bank.used("pay") == 40
    await bus.resolve(call_id, state="failed", ran="no", by="eli", overrule=True)
    assert await bank.used("pay") == 0


async def test_calls_wait_for_a_window_without_a_slot_and_hold_up_no_other_count(bank):
    slow = limit("slow", per="principal", max=2, window="1h", over="wait")
    fast = limit("fast", max=3, window="0.3s", over="wait", every_attempt=True)
    bus = await bank.open(slow + fast, "slow", "fast")
    flood = await together(*(bank.submit("slow") for _ in range(50)))
    assert (await bank.call("slow", principal="bob")).ok
    await until(lambda: bank.paid["ann"] >= 2)
    await bank.restart(cold=True)
    assert (await bank.call("slow", principal="bob")).ok
    [found] = await bus.limits("slow", per="ann")
    assert (found.counts[0].used, found.counts[0].waiting, len(bank.starts["ann"])) == (2, 48, 2)

    # Calls that already wait follow an edit.
    await bank.edit(slow.replace("max = 2", "max = 5") + fast, lambda limits: limits["slow"].waiting == 45)
    bank.policy.write_text(fast)
    assert all([(await bus.wait(call.call_id)).ok for call in flood])

    results = await together(*(bank.call("fast", principal="eve", how="declines") for _ in range(10)))
    histories = [await bus.history(each.call_id) for each in results]
    starts = sorted(each.at for history in histories for each in history.records if type(each).__name__ == "Started")
    assert len(starts) == 10 and all(later - earlier >= 0.3 for earlier, later in zip(starts, starts[3:], strict=False))


async def test_counts_outlive_pruning_a_rebuild_and_an_edit_and_then_hold_no_name(bank, testbed):
    bus = await bank.open(cap("pay"), "pay", retention=0.2)
    name = "Ada Lovelace"
    first = await bank.call("pay", 70, name)
    await until(lambda: is_gone(bus, first))
    await all_so_far_is_purged(testbed)
    await bank.restart(cold=True)
    [[count]] = [each.counts for each in await bus.limits()]
    assert (count.per, count.used) == (None, 70)
    assert not [path for path in (testbed.folder / "index").rglob("*.*") if name.encode() in path.read_bytes()]
    assert ending(await bank.call("pay", 31, name)) == EXCEEDED
    await bank.edit(cap("pay", max=150), lambda limits: limits["pay"].max == 150)
    assert [(await bank.call("pay", cents, name)).ok for cents in (81, 80)] == [False, True]


async def test_settle_replaces_the_amount_and_what_it_cannot_read_stays_as_estimated(bank):
    await bank.open(cap("pay", settle="output.charged"), "pay")
    held = await bank.submit("pay", 90, how="hold", charged=0.25)
    assert ending(await bank.call("pay", 20)) == EXCEEDED
    bank.gates["hold"].set()
    await bank.bus.wait(held.call_id)
    assert await bank.used("pay") == Decimal("0.25")
    for charged in (None, -1, 30):
        assert (await bank.call("pay", 10, charged=charged)).ok
    await bank.restart(cold=True)
    assert await bank.used("pay") == Decimal("50.25")


@pytest.mark.parametrize("policy", [limit("pay", concurrent=1), ""], ids=["at a limit", "at a worker"])
async def test_a_newcomer_starts_within_two_turns_and_fair_by_makes_a_tenant_one_of_them(testbed, policy):
    order, go = [], anyio.Event()
    worker = toolbus.Worker("bank", concurrency=32 if policy else 1)

    @worker.tool(effect="write", lane=None)
    async def pay(ctx: toolbus.Context) -> None:
        """Pay."""
        order.append(ctx.principal)
        await go.wait()

    path = testbed.folder / "policy.toml"
    path.write_text(f'fair_by = "claims.tenant"\n{policy}')
    bus = await testbed.start(worker, policy=path)

    def submit(principal, **claims):
        return bus.session("chat", principal=principal, tools=["pay"], claims=claims).submit("pay")

    await together(*(submit(f"flood-{number}", tenant="big") for number in range(100)))
    await until(lambda: order)
    newcomer = await submit("newcomer")
    go.set()
    await bus.wait(newcomer.call_id)
    assert order.index("newcomer") <= 2


async def test_a_flood_is_refused_first_when_the_queue_or_the_store_is_nearly_full(testbed, shop):
    bus = await testbed.start(shop.worker(), max_waiting=40, store_bytes=STORE)
    flooder, other = shop.session(bus, principal="flooder"), shop.session(bus, principal="other")
    flood = await fill(flooder, "erase", size=0)
    assert len(flood) == 36
    assert (await other.call("erase", {"name": "parked"})).state == "awaiting-approval"
    await together(*(bus.cancel(call.call_id) for call in flood))

    # Finished calls fill the store, and a new leader must still know whose they are.
    for size in (200_000, 10_000):
        while (result := await flooder.call("write", {"name": "big", "note": noise(size)})).ok:
            pass
        assert ending(result) == OVERLOADED
    await restart_core(testbed, cold=True)
    assert ending(await flooder.call("write", {"name": "more", "note": noise(30_000)})) == OVERLOADED
    assert (await other.call("write", {"name": "small", "note": noise(30_000)})).ok


async def test_a_model_budget_holds_against_calls_side_by_side_beside_a_policy_function(testbed):
    go, started = anyio.Event(), []

    async def run(request):
        started.append(request)
        await go.wait()
        return toolbus.ModelReply(text="Hi.", finish_reason="stop", input_tokens=0, output_tokens=100)

    worker, price = toolbus.Worker("models"), toolbus.Price(per_million_input_tokens=0, per_million_output_tokens=1000)
    described = {"provider": "p", "capabilities": ["text-generation"], "parameters": ["max_output_tokens"]}
    worker.add_model(toolbus.Model(run, model="priced", price=price, **described))
    worker.add_model(toolbus.Model(run, model="unpriced", **described))
    (testbed.folder / "rules.py").write_text("def decide(call):\n    return call.claims.get('answer', 'allow')\n")
    budget = limit("budget", "text-generation", per="claims.tenant", amount="estimate.cost", settle="output.cost")
    (testbed.folder / "policy.toml").write_text(f'function = "rules.py:decide"\n{budget}max = 3.0\nwindow = "30d"\n')
    bus = await testbed.start(worker, policy=testbed.folder / "policy.toml")

    def submit(model="p/priced", key=None, **claims):
        session = bus.session("chat", principal="ann", tools=["text-generation"], claims={"tenant": "acme"} | claims)
        return session.submit("text-generation", {"prompt": "Hi", "max_output_tokens": 1000}, model=model, key=key)

    assert (await submit(answer="deny")).error.code == "policy-denied"
    assert (await submit("p/unpriced")).error.code == "policy-error"
    parked = await submit(answer="ask")
    calls = [each for each in await together(*(submit() for _ in range(20))) if not each.error]
    assert len(calls) == 3
    go.set()
    assert all([(await bus.wait(call.call_id)).ok for call in calls])
    await bus.approve(parked.call_id, by="ops")
    assert (await bus.wait(parked.call_id)).ok
    [found] = await bus.limits(per="acme")
    assert (found.counts[0].used, len(started)) == (Decimal("0.4"), 4)


@pytest.mark.logs_error("The last good policy stays")
async def test_a_broken_edit_leaves_the_last_limits_in_force_and_a_misspelt_tool_lets_nothing_through(bank, caplog):
    await bank.open(cap("cap", "refund_order"), "refund_order")
    bank.policy.write_text(cap("cap", "refund_order").replace("max =", "mxa ="))
    await until(lambda: "line 6, limit 'cap': mxa is not a key of a limit; did you mean max" in caplog.text)
    assert (await bank.call("refund_order", 101)).error.code == "limit-exceeded"
    await bank.edit(cap("cap", "refund_ordr"), lambda limits: limits["cap"].tools == ("refund_ordr",))
    assert (await bank.call("refund_order", 101)).error.code == "policy-error"


async def test_a_longer_window_keeps_what_the_old_one_held(bank, monkeypatch):
    await bank.open(cap("pay", window="1h"), "pay")
    assert (await bank.call("pay", 70)).ok
    before = (await journal_state(bank.testbed))["last_seq"]
    await bank.edit(cap("pay", window="30d"), lambda limits: limits["pay"].window > 3600)

    async def rewritten():
        return (await journal_state(bank.testbed))["last_seq"] >= before + 3

    await until(rewritten)
    age = Ledger.age.fget
    monkeypatch.setattr(Ledger, "age", property(lambda ledger: age(ledger) + 86_400))
    await bank.restart(cold=True)
    assert await bank.used("pay") == 70


async def test_an_edited_input_is_judged_by_its_own_amount(bank):
    bus = await bank.open(cap("pay"), "pay")
    lowered, raised = [await bank.session().call("pay", {"cents": 90}, needs_approval=True) for _ in range(2)]
    await bus.approve(lowered.call_id, by="ops", input={"cents": 30})
    assert (await bus.wait(lowered.call_id)).ok
    assert ending(await bus.approve(raised.call_id, by="ops", input={"cents": 71})) == EXCEEDED
    assert bank.paid["ann"] == await bank.used("pay") == 30


async def test_a_flow_and_a_retried_call_take_once_and_a_waiting_flow_leaves_its_place_to_its_children(testbed):
    worker, attempts = toolbus.Worker("shop"), []

    @worker.tool(effect="write", retry=toolbus.Retry(attempts=3, backoff=0.01))
    async def charge(cents: int, ctx: toolbus.Context) -> None:
        """Charge."""
        attempts.append(ctx.attempt)
        if ctx.attempt == 1:
            raise toolbus.ToolError("Busy.", retryable=True)

    @worker.flow(effect="write", tools=["charge"])
    async def order(flow: toolbus.Flow) -> None:
        """Charge until it is refused, and fail."""
        while (result := await flow.call("charge", {"cents": 40})).ok:
            await flow.sleep(0.01)
        raise toolbus.ToolError(result.error.code)

    path = testbed.folder / "policy.toml"
    orders = limit("orders", "order", max=1, window="1h", over="wait", every_attempt=True)
    path.write_text(
        cap("charge") + orders + limit("once", "order", max=5, window="1h") + limit("turn", "*", concurrent=1)
    )
    bus = await testbed.start(worker, policy=path)
    flow = await bus.session("chat", principal="ann", tools=["order"]).submit("order")
    with anyio.fail_after(PATIENCE):
        assert (await bus.wait(flow.call_id)).error.message == "limit-exceeded"
    assert attempts == [1, 2, 1, 2]
    used = {each.name: [count.used for count in each.counts] for each in await bus.limits()}
    assert used == {"charge": [80], "orders": [1], "once": [1], "turn": [0]}


async def test_an_erased_principal_keeps_their_count_and_their_name_is_nowhere(bank, testbed):
    bus = await bank.open('fair_by = "principal"\n' + cap("pay"), "pay")
    name = "Ada-Lovelace-1815"
    assert (await bank.call("pay", 70, name)).ok
    assert [each.per for each in (await bus.limits())[0].counts] == [name]
    await bus.erase(principal=name, by="ops", app="default", wait=True)
    assert [(each.per, each.used) for each in (await bus.limits())[0].counts] == [(None, 70)]
    await bank.restart(cold=True)
    assert await bank.used("pay", name) == 70
    for index in (testbed.folder / "index").glob("*.sqlite"):
        with closing(sqlite3.connect(index)) as db:
            memos = db.execute("SELECT key, value FROM memos").fetchall()
        assert memos and name not in repr(memos)
    assert not [path for path in testbed.folder.rglob("*") if path.is_file() and name.encode() in path.read_bytes()]
    assert ending(await bank.call("pay", 31, name)) == EXCEEDED
