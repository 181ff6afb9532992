import time

import pytest

import toolbus
from tests.kit import together, until
from tests.promises.harness import ending, journal_api, record_types, restart_core


@pytest.mark.parametrize("cold", [False, True])
async def test_a_parked_call_survives_a_restart_of_the_core_and_of_nats(testbed, shop, cold):
    bus = await testbed.start(shop.worker())
    # Long enough that the executor does not keep it in memory.
    parked = await shop.session(bus).call("erase", {"name": "a" * 5000})
    await testbed.core.stop()
    testbed.server.process.kill()
    testbed.server.process.start()
    await restart_core(testbed, cold=cold)
    assert await bus.wait(parked.call_id, 0) == parked
    await bus.approve(parked.call_id, by="ops")
    assert (await bus.wait(parked.call_id)).unwrap() == "a" * 5000


async def test_of_racing_decisions_one_wins_and_all_the_others_are_told(testbed, shop):
    bus = await testbed.start(shop.worker())
    await testbed.add_core()
    approvers = [await testbed.connect() for _ in range(4)]
    approved = []
    for name in map(str, range(20)):
        parked = await shop.session(bus).call("erase", {"name": name})
        votes = [(int(name) + number) % 2 == 0 for number in range(4)]
        answers = await together(
            *(
                (each.approve if vote else each.deny)(parked.call_id, by=f"ops-{number}")
                for number, (each, vote) in enumerate(zip(approvers, votes, strict=True))
            )
        )
        result = await bus.wait(parked.call_id)
        (decision,) = [each for each in (await bus.history(parked.call_id)).records if hasattr(each, "approved")]
        assert result.state == ("succeeded" if decision.approved else "denied")
        for number, answer in enumerate(answers):
            assert isinstance(answer, toolbus.AlreadyDecided) == (decision.by != f"ops-{number}")
            told = f"{decision.by} already {'approved' if decision.approved else 'denied'}"
            assert decision.by == f"ops-{number}" or told in str(answer)
        approved += [name] * decision.approved
    assert shop.started == approved


async def test_an_approval_is_for_one_call_with_its_exact_input(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    parked = await session.call("erase", {"name": "10"}, key="k")
    assert (await session.call("erase", {"name": "1000"}, key="k")).error.code == "key-conflict"
    await bus.approve(parked.call_id, by="ops")
    assert (await session.call("erase", {"name": "1000"}, key="k")).error.code == "key-conflict"
    assert (await bus.wait(parked.call_id)).ok
    assert (await bus.approve(parked.call_id, by="ops")).unwrap() == "10"
    assert (await session.call("erase", {"name": "10"}, key="another")).state == "awaiting-approval"
    for unknown in ("nothing", parked.call_id[:-8] + "0" * 8):
        with pytest.raises(toolbus.CallNotFound):
            await bus.approve(unknown, by="ops")
    assert shop.started == ["10"]


@pytest.mark.parametrize(
    ("second", "expected"),
    [("deny", ("denied", "policy-denied", "no", False)), ("no decision", ("denied", "policy-error", "no", True))],
)
async def test_policy_is_asked_again_after_an_approval_and_wins(testbed, shop, second, expected):
    asked = []

    def policy(request):
        asked.append(request)
        return "ask" if len(asked) == 1 else second

    bus = await testbed.start(shop.worker(), policy=policy)
    session = bus.session("chat", principal="ann", tools=["write"], claims={"plan": "pro"})
    parked = await session.call("write", {"name": "a" * 5000}, provenance={"model": "m"})
    await bus.approve(parked.call_id, by="ops")
    assert ending(await bus.wait(parked.call_id)) == expected
    assert asked[1] == asked[0]
    assert shop.started == []


async def test_a_users_approval_is_not_enough_once_policy_wants_an_operators(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    parked = await session.call("erase", {"name": "a"})
    assert parked.approver == "principal"
    await restart_core(testbed, policy=lambda _: "ask")
    await session.approve(parked.call_id)
    assert (await bus.wait(parked.call_id, until="parked")).approver == "operator"
    for answer in (session.approve, session.deny):
        with pytest.raises(toolbus.Forbidden, match="ann already approved this call, and it now waits for an operator"):
            await answer(parked.call_id)
    assert shop.started == []
    await bus.approve(parked.call_id, by="ops")
    assert (await bus.wait(parked.call_id)).ok


async def test_an_approved_call_waits_for_an_authorizer_through_a_restart_or_times_out(testbed, shop):
    bus = await testbed.start(shop.worker())
    patient = await shop.session(bus).call("erase", {"name": "patient"})
    hurried = await shop.session(bus).call("erase", {"name": "hurried"}, start_within=0.3)
    await restart_core(testbed, actors=["router", "executor"])
    await together(*(bus.approve(call.call_id, by="ops") for call in (patient, hurried)))
    assert ending(await bus.wait(hurried.call_id)) == ("failed", "timeout", "no", True)
    assert shop.started == []
    await restart_core(testbed, cold=True)
    assert (await bus.wait(patient.call_id)).ok
    assert shop.started == ["patient"]


async def test_an_approval_that_comes_too_late_runs_nothing_even_before_the_timer_fires(testbed, shop):
    bus = await testbed.start(shop.worker(), approval_wait=0.3)
    parked = await shop.session(bus).call("erase", {"name": "a"})
    too_late = time.time() + 0.3
    await testbed.core.stop()
    await until(lambda: time.time() > too_late)
    await restart_core(testbed)
    with pytest.raises(toolbus.AlreadyDecided):
        await bus.approve(parked.call_id, by="ops")
    assert ending(await bus.wait(parked.call_id)) == ("denied", "approval-expired", "no", False)


@pytest.mark.logs_error("refuses to store a commit")
async def test_an_approved_mail_is_sent_once_though_its_result_cannot_be_stored_at_first(testbed, shop, caplog):
    bus = await testbed.start(shop.worker())
    mail = await shop.session(bus).call("erase", {"name": "hold", "size": 10_000})
    await bus.approve(mail.call_id, by="ops")
    await shop.running("hold")
    async with journal_api(testbed.server.credentials("core")) as api:
        config = (await api("INFO"))["config"]
        await api("UPDATE", config | {"max_msg_size": 5000})
        shop.release("hold")
        await until(lambda: "refuses to store" in caplog.text)
        await api("UPDATE", config)
    assert (await bus.wait(mail.call_id)).ok
    assert await record_types(bus, mail) == ["Accepted", "Decided", "Rechecked", "Started", "Finished"]
    assert shop.started == ["hold"]
