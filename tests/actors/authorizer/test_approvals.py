"""Parking, approving, denying and expiring, on a real bus."""

import pytest

import toolbus
from tests.actors.shop import CountingShop, granted, outcome
from tests.deployments import add_app
from tests.kit import together, until

ORDER = {"order_id": "A-1"}


async def test_a_destructive_call_is_parked_by_default_and_runs_once_however_often_it_is_approved(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    session = shop.session(bus)
    parked = await session.call("erase", ORDER, key="k")
    assert (parked.state, parked.approver, parked.finished) == ("awaiting-approval", "principal", False)
    assert "has not run" in parked.for_model()["message"]
    assert (await session.call("erase", ORDER, key="k")).call_id == parked.call_id
    assert (await session.call("erase", {"order_id": "B-2"}, key="k")).error.code == "key-conflict"
    # A parked call holds no lane.
    assert (await session.call("refund", ORDER)).ok
    assert not shop.runs["erase"]
    await together(*(bus.approve(parked.call_id, by=f"ops-{n}") for n in range(5)))
    assert (await bus.wait(parked.call_id)).ok
    for answer in (bus.approve, bus.deny):
        with pytest.raises(toolbus.AlreadyDecided, match=r"ops-\d already approved"):
            await answer(parked.call_id, by="late")
    assert (await session.call("erase", ORDER)).state == "awaiting-approval"
    assert shop.runs["erase"] == 1


async def test_a_denied_or_cancelled_call_cannot_be_approved_afterwards(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker)
    denied, cancelled = [await shop.session(bus).call("erase", ORDER) for _ in range(2)]
    result = await bus.deny(denied.call_id, by="ops", reason="suspected fraud")
    assert outcome(result) == ("denied", "approval-denied", "no", False)
    assert "fraud" not in repr(result)
    assert outcome(await bus.cancel(cancelled.call_id)) == ("cancelled", "cancelled", "no", False)
    for call in (denied, cancelled):
        with pytest.raises(toolbus.AlreadyDecided):
            await bus.approve(call.call_id, by="ops")
    assert not shop.runs


async def test_a_call_that_nobody_answers_expires(testbed):
    shop = CountingShop()
    bus = await testbed.start(shop.worker, approval_wait=0.2)
    parked = await shop.session(bus).submit("erase", ORDER)
    assert outcome(await bus.wait(parked.call_id)) == ("denied", "approval-expired", "no", False)
    with pytest.raises(toolbus.AlreadyDecided):
        await bus.approve(parked.call_id, by="ops")
    assert not shop.runs


async def test_policy_is_asked_again_after_an_approval(testbed):
    answer = "ask"
    shop = CountingShop()
    bus = await testbed.start(shop.worker, policy=lambda _: answer)
    denied, erred = [await shop.session(bus).call("refund", ORDER) for _ in range(2)]
    answer = toolbus.Ask("principal")
    raised = await shop.session(bus).call("refund", ORDER)
    for call, answer, expected in [  # noqa: B007
        (denied, "deny", ("denied", "policy-denied", "no", False)),
        (erred, None, ("denied", "policy-error", "no", True)),
    ]:
        await bus.approve(call.call_id, by="ops")
        assert outcome(await bus.wait(call.call_id)) == expected
    answer = "ask"
    await shop.session(bus).approve(raised.call_id)
    assert (await bus.wait(raised.call_id, until="parked")).approver == "operator"
    assert not shop.runs


async def test_only_an_operator_or_an_app_with_that_right_answers_an_operators_ask(testbed):
    shop, deployment = CountingShop(), testbed.server.deployment
    add_app(deployment, "office", approver=True)
    app = await testbed.connect(await granted(testbed, add_app(deployment, "web")))
    office = await testbed.connect(deployment.credentials("office"))
    operator = await testbed.start(shop.worker, policy=lambda _: "ask")
    parked = await shop.session(app).call("refund", ORDER, needs_approval=True)
    assert parked.approver == "operator"
    for approve in (shop.session(app).approve, lambda call_id: app.approve(call_id, by="ops")):
        with pytest.raises(toolbus.Forbidden):
            await approve(parked.call_id)
    with pytest.raises(toolbus.CallNotFound):
        await office.approve(parked.call_id, by="ops")
    own = await shop.session(office).call("refund", ORDER)
    with pytest.raises(toolbus.Forbidden):
        await shop.session(office).approve(own.call_id)
    assert not shop.runs
    await office.approve(own.call_id, by="clerk")
    await operator.approve(parked.call_id, by="ops")
    await until(lambda: shop.runs["refund"] == 2)


async def test_an_edited_policy_file_governs_a_running_bus(testbed, tmp_path):
    shop, file = CountingShop(), tmp_path / "policy.toml"
    file.write_text('[[rule]]\ntools = ["refund"]\nwhen = "input.amount_cents <= 100"\ndecision = "allow"\n')
    session = shop.session(await testbed.start(shop.worker, policy=file))
    assert (await session.call("refund", ORDER)).ok
    assert (await session.call("refund", ORDER | {"amount_cents": 101})).error.code == "policy-denied"
    file.write_text('[[rule]]\ntools = ["*"]\ndecision = "ask"\n')

    async def parked():
        return (await session.call("lookup", ORDER)).state == "awaiting-approval"

    await until(parked)
