import pytest

import toolbus
from tests.kit import together, until
from tests.promises.harness import ending, record_types, restart_core


async def test_many_sessions_and_keys_with_one_business_id_give_one_run(testbed, shop):
    bus = await testbed.start(shop.worker(), shop.worker())
    await testbed.add_core()
    sessions = [shop.session(bus, f"chat-{number}") for number in range(30)]
    results = await together(*(each.call("refund", {"name": "a", "order": 7}, key=each.id) for each in sessions))
    assert shop.started == ["a"]
    assert {(result.call_id, result.output) for result in results} == {(results[0].call_id, "a")}
    assert sum(result.replayed for result in results) == 29
    assert [result.key for result in results] == [each.id for each in sessions]


async def test_a_business_id_with_other_input_or_another_tool_is_a_conflict(testbed, shop):
    session = shop.session(await testbed.start(shop.worker()))
    await session.call("refund", {"name": "a", "order": 7})
    assert (await session.call("refund", '{"order": 7.0, "name": "a"}')).replayed
    for tool, name in [("refund", "b"), ("credit", "a")]:
        assert ending(await session.call(tool, {"name": name, "order": 7})) == ("failed", "key-conflict", "no", False)
    assert (await session.call("refund", {"name": "c", "order": 8})).ok
    assert shop.started == ["a", "c"]


async def test_a_business_id_is_free_again_only_if_nothing_changed(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    await session.call("refund", {"name": "declined", "order": 1})
    await bus.deny((await session.call("refund", {"name": "a", "order": 2}, needs_approval=True)).call_id, by="ops")
    await bus.cancel((await session.call("refund", {"name": "a", "order": 3}, needs_approval=True)).call_id)
    for order, ran in [(4, "no"), (5, "maybe")]:
        unsure = await session.call("refund", {"name": "unsure", "order": order})
        await bus.resolve(unsure.call_id, state="failed", ran=ran, by="ops")
    await session.call("refund", {"name": "crashes", "order": 6})
    await session.call("refund", {"name": "unsure", "order": 7})
    await session.call("refund", {"name": "a", "order": 8}, needs_approval=True)
    await restart_core(testbed, cold=True)
    again = {order: await session.call("refund", {"name": "again", "order": order}) for order in range(1, 9)}
    assert [order for order, result in again.items() if result.ok] == [1, 2, 3, 4]
    assert {again[order].error.code for order in range(5, 9)} == {"key-conflict"}
    await restart_core(testbed, cold=True)
    assert (await session.call("refund", {"name": "again", "order": 1})).call_id == again[1].call_id


async def test_a_key_that_met_a_business_id_stands_for_that_call(testbed, shop):
    bus = await testbed.start(shop.worker())
    first = await shop.session(bus).call("refund", {"name": "a", "order": 1})
    other = shop.session(bus, "other")
    await other.call("refund", {"name": "a", "order": 1}, key="k")
    await restart_core(testbed, cold=True)
    assert (await other.call("refund", {"name": "a", "order": 2}, key="k")).error.code == "key-conflict"
    again = await other.call("refund", {"name": "a", "order": 1}, key="k")
    assert (again.call_id, again.key) == (first.call_id, "k")
    assert shop.started == ["a"]


async def test_another_principal_gets_a_conflict_and_nothing_of_the_first_call(testbed, shop):
    bus = await testbed.start(shop.worker(), policy=lambda request: "deny" if request.principal == "eve" else "allow")
    ann, bob, eve = (shop.session(bus, "chat", name) for name in ("ann", "bob", "eve"))
    first = await ann.call("refund", {"name": "ann's account"}, key="k")
    same, other = [await bob.call("refund", {"name": name}, key="k") for name in ("ann's account", "a guess")]
    assert ending(same) == ("failed", "key-conflict", "no", False) and same.error == other.error
    assert "ann" not in repr(same._sent) and first.call_id not in repr(same._sent)
    with pytest.raises(toolbus.CallNotFound):
        await bob.wait(first.call_id)
    assert (await eve.call("refund", {"name": "ann's account"})).error.code == "policy-denied"
    assert shop.started == ["ann's account"]


async def test_policy_decides_whether_a_principal_still_sees_the_result_behind_a_business_id(testbed, shop):
    bus = await testbed.start(shop.worker(), policy=lambda request: "deny" if request.session == "late" else "allow")
    await shop.session(bus).call("refund", {"name": "a"})
    denied = await shop.session(bus, "late").call("refund", {"name": "a"})
    assert (*ending(denied), denied.output) == ("denied", "replay-denied", "maybe", False, None)
    assert "must not be repeated" in str(denied.for_model())


async def test_a_second_session_keeps_its_own_key_when_the_executor_changes_while_it_waits(testbed, shop):
    bus = await testbed.start(shop.worker())
    first = await shop.session(bus, "monday").submit("refund", {"name": "hold"}, key="monday")

    async def change_executor():
        async def met():
            return "Aliased" in await record_types(bus, first)

        await until(met)
        await restart_core(testbed)
        shop.release("hold")

    result, _ = await together(shop.session(bus).call("refund", {"name": "hold"}, key="k"), change_executor())
    assert (result.output, result.key, result.replayed) == ("hold", "k", True)
    assert "monday" not in repr(result._sent)


async def test_a_business_id_and_a_lane_can_belong_to_one_principal_or_tenant(testbed, shop):
    worker = shop.worker()
    worker.tool(effect="write", name="bill", once="bill:{ctx.claims.tenant}:{order}", lane="{ctx.claims.tenant}")(
        shop._run
    )
    bus = await testbed.start(worker)
    for name in ("ann", "bob", "ann"):
        assert (await shop.session(bus, principal=name).call("top_up", {"name": name})).output == name

    def member(name, **claims):
        return bus.session("chat", principal=name, tools=["bill"], claims=claims)

    await member("ann", tenant="acme").submit("bill", {"name": "hold"})
    await shop.running("hold")
    behind = await member("bob", tenant="acme").submit("bill", {"name": "behind", "order": 2})
    assert (await member("bob", tenant="acme").call("bill", {"name": "hold"})).error.code == "key-conflict"
    assert (await member("cy", tenant="zeta").call("bill", {"name": "other tenant"})).ok
    assert "claim 'tenant'" in (await member("dee").call("bill", {"name": "no tenant"})).error.message
    shop.release("hold")
    await bus.wait(behind.call_id)
    assert shop.started == ["ann", "bob", "hold", "other tenant", "behind"]


async def test_a_tool_error_on_a_second_attempt_does_not_free_what_the_first_may_have_done(testbed, shop):
    bus = await testbed.start(shop.worker())
    first = await shop.session(bus).call("top_up", {"name": "lost, then declined"})
    assert (first.error.code, first.attempts) == ("declined", 2)
    assert "must not be repeated" in str(first.for_model())
    await restart_core(testbed, cold=True)
    assert (await shop.session(bus).call("top_up", {"name": "lost, then declined"})).call_id == first.call_id
    assert len(shop.started) == 2


async def test_an_idempotent_write_that_raises_is_not_retryable_until_an_operator_finds_that_it_did_nothing(
    testbed, shop
):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    first = await session.call("top_up", {"name": "crashes"}, key="k")
    assert ending(first) == ("failed", "tool-failed", "yes", False)
    assert "must not be repeated" in str(first.for_model())
    assert (await session.call("top_up", {"name": "again"})).error.code == "key-conflict"
    with pytest.raises(toolbus.AlreadyDecided, match="already ended as failed, with tool-failed"):
        await bus.resolve(first.call_id, state="failed", by="dana")
    for _ in range(2):
        cleared = await bus.resolve(first.call_id, state="failed", ran="no", by="dana")
    assert ending(cleared) == ("failed", "tool-failed", "no", True)
    assert "must not be repeated" not in str(cleared.for_model())
    assert (await record_types(bus, first)).count("Cleared") == 1
    with pytest.raises(toolbus.AlreadyDecided, match="dana already recorded"):
        await bus.resolve(first.call_id, state="failed", ran="no", by="eli")
    await restart_core(testbed, cold=True)
    assert (await session.call("top_up", {"name": "again"})).ok
    assert (await session.call("top_up", {"name": "crashes"}, key="k")).call_id == first.call_id


async def test_a_late_success_takes_back_a_business_id_that_an_operator_had_freed(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    first = await session.call("refund", {"name": "hold"}, timeout=1, start_within=60)
    await bus.resolve(first.call_id, state="failed", ran="no", by="dana", force=True)
    shop.release("hold")
    await anext(bus.events(call_id=first.call_id, types="call.contradicted"))
    again = await session.call("refund", {"name": "hold"})
    assert (again.call_id, *ending(again)) == (first.call_id, "failed", "resolved-failed", "maybe", False)
    assert shop.started == ["hold"]
