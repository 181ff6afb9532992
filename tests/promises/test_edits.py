"""An approver may change a call's input, or say why not. What runs is what the history says."""

from functools import partial

import anyio
import msgspec
import pytest

import toolbus
from tests.actors.models.talker import TEXT, talker
from tests.actors.shop import granted
from tests.kit import together, until
from tests.promises.harness import ending, reaches, record_types, restart_core
from toolbus.deploy import users
from toolbus_contracts.lifecycle.records import Decided

POLICY = """
[[rule]]
tools = ["*"]
when = "input.size > 100"
decision = "deny"
message = "At most 100."

[[rule]]
tools = ["*"]
when = "input.size > 50"
decision = "ask"
message = "Over 50 needs an operator."

[[rule]]
tools = ["*"]
decision = "ask"
approver = "principal"
"""


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    return tmp_path / "policy.toml"


async def decisions(bus, call):
    return [each for each in (await bus.history(call.call_id)).records if isinstance(each, Decided)]


async def test_a_changed_input_is_what_runs_and_the_key_still_matches_what_was_sent(testbed, shop):
    bus = await testbed.start()
    stopped = await testbed.add_worker(shop.worker())
    session, sent = shop.session(bus), {"name": "asked", "note": "x" * 1000}
    parked = await session.call("erase", sent, key="k")
    await stopped.stop()
    await bus.approve(parked.call_id, by="dana", input={"name": "granted"})
    await restart_core(testbed, cold=True)
    await testbed.add_worker(shop.worker())
    result = await session.call("erase", sent, key="k")
    ran_with = {"name": "granted", "note": "", "order": 0, "size": 0}
    assert (result.output, result.edited_input, await session.input(parked.call_id)) == ("granted", ran_with, ran_with)
    told = result.for_model()
    assert (told["output"], told["edited_input"]) == ("granted", ran_with) and "changed the input" in told["note"]
    accepted, (decided,) = (await bus.history(parked.call_id)).records[0], await decisions(bus, parked)
    assert [msgspec.json.decode(each.input)["name"] for each in (accepted, decided.edit)] == ["asked", "granted"]
    assert (await session.call("erase", {"name": "granted"}, key="k")).error.code == "key-conflict"
    assert shop.started == ["granted"]


async def test_an_input_that_cannot_be_used_is_refused_and_the_call_still_waits(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    for tool, input, why in [
        ("erase", {"name": 7}, r"\$\.name"),
        ("erase", {}, "is missing"),
        ("erase", "null", "JSON object"),
        ("erase", '{"name": "a", "name": "b"}', "name"),
        ("erase", {"name": "a", "size": float("nan")}, "JSON"),
        ("erase", {"name": "x" * 70_000}, "the limit is 65,536"),
        ("refund", {"name": "a", "order": 2}, "business id"),
        ("ship", {"name": "a", "order": 2}, "lane"),
    ]:
        parked = await session.call(tool, {"name": "a", "order": 1}, needs_approval=True)
        with pytest.raises(toolbus.RequestRejected, match=f"was not approved.*{why}"):
            await bus.approve(parked.call_id, by="dana", input=input)
        assert await record_types(bus, parked) == ["Accepted"]
    # The same input, however it is spelled, is no change.
    await bus.approve(parked.call_id, by="dana", input='{"order": 1.0, "name": "a", "size": 0}')
    assert (await bus.wait(parked.call_id)).for_model() == "a"


async def test_policy_judges_the_changed_input_and_nobody_approves_one_that_they_have_not_seen(testbed, shop, policy):
    bus = await testbed.start(shop.worker(), policy=policy)
    session = shop.session(bus)
    denied, raised = [await session.call("write", {"name": name}) for name in ("denied", "raised")]
    result = await session.approve(denied.call_id, input={"name": "denied", "size": 101})
    assert (result.error.code, result.error.message) == ("policy-denied", "At most 100.")
    result = await session.approve(raised.call_id, input={"name": "raised", "size": 51})
    assert (result.state, result.approver) == ("awaiting-approval", "operator")
    with pytest.raises(toolbus.AlreadyDecided, match="ann already approved this call with a changed input"):
        await bus.approve(raised.call_id, by="dana")
    await bus.approve(raised.call_id, by="dana", input=await bus.input(raised.call_id))
    assert len((await bus.wait(raised.call_id)).output) == 51
    assert shop.started == ["raised"]


async def test_of_an_edit_and_a_plain_approval_that_race_one_wins_and_the_history_says_what_ran(testbed, shop):
    bus = await testbed.start(shop.worker())
    await testbed.add_core()
    other, ran = await testbed.connect(), []

    async def plain(call_id, delay):
        await anyio.sleep(delay)
        return await other.approve(call_id, by="plain")

    async def both_have_won():
        number = len(ran)
        parked = await shop.session(bus).call("erase", {"name": f"plain {number}"})
        edit = bus.approve(parked.call_id, by="edit", input={"name": f"edit {number}"})
        answers = await together(edit, plain(parked.call_id, number % 10 * 0.0003 * (1 + number // 10) ** 2))
        answers = dict(zip(("edit", "plain"), answers, strict=True))
        result, (decided,) = await bus.wait(parked.call_id), await decisions(bus, parked)
        assert isinstance(answers.pop(decided.by), toolbus.Result)
        (lost,) = answers.values()
        assert isinstance(lost, toolbus.AlreadyDecided) and f"{decided.by} already approved" in str(lost)
        assert result.output == f"{decided.by} {number}"
        assert (decided.edit is not None) == (result.edited_input is not None) == (decided.by == "edit")
        ran.append(result.output)
        return number >= 20 and len({each.split()[0] for each in ran}) == 2

    await until(both_have_won)
    assert shop.started == ran


async def test_a_message_reaches_the_caller_and_the_model_and_a_reason_does_not(testbed, shop, policy):
    bus = await testbed.start(shop.worker(), policy=policy)
    session = shop.session(bus)
    assert (await session.call("write", {"name": "a", "size": 101})).for_model()["error"]["message"] == "At most 100."
    parked = await session.call("write", {"name": "a", "size": 51})
    assert parked.approval_message == "Over 50 needs an operator." and "Over 50" in parked.for_model()["message"]
    await bus.deny(parked.call_id, by="dana", message="Offer 50 instead.", reason="Looks like fraud.")
    result = await session.wait(parked.call_id)
    assert ending(result) == ("denied", "approval-denied", "no", False)
    assert result.for_model()["error"]["message"] == "Offer 50 instead." and "fraud" not in repr(result._sent)
    await restart_core(testbed, policy=lambda _: toolbus.Deny("Not on Sundays."))
    result = await session.call("write", {"name": "a"})
    assert (result.error.code, result.error.message) == ("policy-denied", "Not on Sundays.")


async def test_whoever_comes_second_is_told_what_happened_and_who_did_it(testbed, shop):
    bus = await testbed.start(shop.worker())
    session = shop.session(bus)
    denied, cancelled = [await session.call("erase", {"name": "a"}) for _ in range(2)]
    for _ in range(2):
        await bus.deny(denied.call_id, by="dana")
    await bus.cancel(cancelled.call_id, by="eli")
    late = await session.call("write", {"name": "hold"}, timeout=1, start_within=60)
    shop.release("hold")
    await reaches(bus, late, "succeeded")
    for attempt, told in [
        (bus.deny(denied.call_id, by="fay"), "dana already denied"),
        (bus.deny(cancelled.call_id, by="fay"), "eli already cancelled"),
        (bus.approve(late.call_id, by="fay"), "never needed approval"),
        (bus.resolve(late.call_id, state="succeeded", by="fay"), "Its worker has reported that this call succeeded"),
        (session.approve(denied.call_id), "Someone else already denied"),
    ]:
        with pytest.raises(toolbus.AlreadyDecided, match=told):
            await attempt


async def test_an_approved_call_outwaits_a_worker_that_is_down_unless_its_caller_set_a_limit(testbed, shop):
    bus = await testbed.start(start_within=0.2)
    worker = await testbed.add_worker(shop.worker())
    patient = await shop.session(bus, "one").call("erase", {"name": "patient"})
    hurried = await shop.session(bus, "other").call("erase", {"name": "hurried"}, start_within=0.4)
    await worker.stop()
    for call in (patient, hurried):
        await bus.approve(call.call_id, by="dana")
    assert ending(await bus.wait(hurried.call_id)) == ("failed", "timeout", "no", True)
    await testbed.add_worker(shop.worker())
    assert (await bus.wait(patient.call_id)).ok


async def test_an_approved_model_call_outwaits_its_worker_until_the_approval_would_have_run_out(testbed, monkeypatch):
    monkeypatch.setattr("toolbus.fast_clock._QUEUED_PATIENCE", 0)
    worker = toolbus.Worker("models")
    worker.add_model(talker("a"))
    bus = await testbed.start()
    copy = await testbed.add_worker(worker)
    ask = partial(bus.session("chat", principal="ann", tools=[TEXT]).call, TEXT, {"prompt": "a"}, needs_approval=True)
    early = await ask()
    await testbed.advance(3600)
    patient, hurried = await ask(), await ask(start_within=60)
    await copy.stop()
    for call in (early, patient, hurried):
        await bus.approve(call.call_id, by="dana")
    assert (await bus.wait(hurried.call_id)).error.code == "no-model"
    await testbed.advance(23.5 * 3600)
    assert (await bus.wait(early.call_id)).error.code == "timeout"
    await testbed.add_worker(worker)
    assert (await bus.wait(patient.call_id)).ok


async def test_a_handler_reads_the_input_of_its_event(testbed, shop):
    worker, seen = shop.worker(), []

    @worker.on("call.awaiting-approval", "call.refused")
    async def note(event):
        seen.extend(await together(event.input()))

    session = shop.session(await testbed.start(worker))
    await session.call("erase", {"name": "a"})
    await until(lambda: seen)
    await session.call("erase", {})
    await until(lambda: len(seen) == 2)
    assert seen[0]["name"] == "a" and isinstance(seen[1], toolbus.CallNotFound)


async def test_an_approvers_credentials_read_and_answer_one_apps_approvals_and_nothing_else(testbed, shop):
    deployment = testbed.server.deployment
    deployment.change_users(add=[users.app("web"), users.app("other"), users.approver("bot", "web")])
    operator = await testbed.start(shop.worker(), policy=lambda request: "ask" if request.tool == "erase" else "allow")
    await granted(testbed, None)
    web, other, bot = [await testbed.connect(deployment.credentials(name)) for name in ("web", "other", "bot")]
    unasked = await shop.session(web).call("write", {"name": "private"})
    foreign = await shop.session(other).call("erase", {"name": "foreign"})
    parked = await shop.session(web).call("erase", {"name": "asked"})
    event = await anext(bot.events())
    assert (event.call_id, (await event.input())["name"]) == (parked.call_id, "asked")
    assert [call.call_id for call in await bot.calls()] == [parked.call_id]
    for call in (unasked, foreign):
        for attempt in (bot.wait(call.call_id), bot.input(call.call_id), bot.approve(call.call_id, by="dana")):
            with pytest.raises(toolbus.CallNotFound):
                await attempt
    for attempt in (
        bot.cancel(parked.call_id),
        bot.history(parked.call_id),
        bot.calls(state="succeeded"),
        bot.calls(app="other"),
        anext(bot.events(types="call.progress")),
        shop.session(bot).call("write", {"name": "own"}),
    ):
        with pytest.raises(toolbus.Forbidden):
            await attempt
    await bot.approve(parked.call_id, by="dana", input={"name": "granted"})
    seen = await bot.wait(parked.call_id)
    assert (seen.state, seen.output, (await web.wait(parked.call_id)).output) == ("succeeded", None, "granted")
    assert [(each.by, each.via) for each in await decisions(operator, parked)] == [("dana", "approver bot@web")]


async def test_limits_count_the_changed_input_and_refuse_one_that_is_over(testbed, shop, tmp_path):
    cap = '[[limit]]\nname = "size"\ntools = ["write"]\namount = "input.size"\nmax = 40\nwindow = "1h"\n'
    (tmp_path / "policy.toml").write_text(POLICY + cap)
    bus = await testbed.start(shop.worker(), policy=tmp_path / "policy.toml")
    lowered, raised = [await shop.session(bus).call("write", {"name": "a", "size": size}) for size in (30, 1)]
    await bus.approve(lowered.call_id, by="dana", input={"name": "lowered", "size": 10})
    over = await bus.approve(raised.call_id, by="dana", input={"name": "raised", "size": 31})
    assert over.error.code == "limit-exceeded" and (await bus.wait(lowered.call_id)).ok
    assert [count.used for limit in await bus.limits() for count in limit.counts] == [10]


async def test_a_changed_input_of_a_model_call_goes_to_a_model_that_can_take_it(testbed):
    worker, plain, able = toolbus.Worker("models"), talker("plain", parameters=[]), talker("able", rank=1)
    worker.add_model(plain)
    worker.add_model(able)
    bus = await testbed.start(worker)
    parked = await bus.session("chat", principal="ann", tools=[TEXT]).call(TEXT, {"prompt": "a"}, needs_approval=True)
    await bus.approve(parked.call_id, by="dana", input={"prompt": "b", "max_output_tokens": 5})
    assert [each.model for each in (await bus.wait(parked.call_id)).tried] == ["able"]
    assert [request.input["prompt"] for request in able.run.requests] == ["b"]
