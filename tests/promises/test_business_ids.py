import pytest

import toolbus
from tests.kit import together, until
from tests.promises.harness import ending, record_types, restart_core


async def test_many_sessions_and_keys_with_one_business_id_give_one_run(testbed, shop):
    bus = await testbed.start(shop.worker(), shop.worker())
    await testbed.add_core()
    sessions = [shop.session(bus, f"chat-{number}", f"user-{number}") for number in range(30)]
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


async def test_a_second_user_may_wait_for_the_call_that_they_met_but_not_decide_it(testbed, shop):
    bus = await testbed.start(shop.worker())
    ann, bob, eve = (shop.session(bus, f"{name}'s chat", name) for name in ("ann", "bob", "eve"))
    parked = await ann.call("refund", {"name": "a"}, key="ann's key", needs_approval=True)
    met = await bob.call("refund", {"name": "a"}, key="bob's key")
    assert (met.call_id, met.state) == (parked.call_id, "awaiting-approval")
    for attempt in (bob.approve, bob.cancel, eve.wait):
        with pytest.raises(toolbus.CallNotFound):
            await attempt(met.call_id)
    await ann.approve(parked.call_id)
    result = await bob.wait(met.call_id)
    assert (result.output, result.key) == ("a", "bob's key")
    assert "ann" not in repr((met._sent, result._sent))


async def test_policy_decides_who_sees_the_result_behind_a_business_id(testbed, shop):
    bus = await testbed.start(shop.worker(), policy=lambda request: "deny" if request.principal == "eve" else "allow")
    await shop.session(bus).call("refund", {"name": "a"})
    denied = await shop.session(bus, principal="eve").call("refund", {"name": "a"})
    assert (*ending(denied), denied.output) == ("denied", "replay-denied", "maybe", False, None)


async def test_a_second_user_learns_nothing_of_the_first_when_the_executor_changes_while_they_wait(testbed, shop):
    bus = await testbed.start(shop.worker())
    ann, bob = (shop.session(bus, f"{name}'s chat", name) for name in ("ann", "bob"))
    first = await ann.submit("refund", {"name": "hold"}, key="ann's key", provenance={"tool_call_id": "ann's id"})

    async def change_executor():
        async def met():
            return "Aliased" in await record_types(bus, first)

        await until(met)
        await restart_core(testbed)
        shop.release("hold")

    result, _ = await together(bob.call("refund", {"name": "hold"}, key="bob's key"), change_executor())
    assert (result.output, result.key, result.replayed) == ("hold", "bob's key", True)
    assert "ann" not in repr(result._sent)
