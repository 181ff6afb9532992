"""A page may hold a turn for longer than the bus keeps it."""

import itertools

import anyio
import pytest

from tests.bridge.rig import Page, Rig, eventually, named, worker_tools
from tests.bridge.test_turns import PAY, Model, reaches, read, said, stream
from toolbus import ToolCall
from toolbus.adapters.vercel import Asked

AGAIN = {"trigger": "regenerate-message"}


@pytest.fixture
def model():
    return Model()


@pytest.fixture
async def rig(testbed, model):
    testbed.configure(retention=3, policy_timeout=60)
    rig = Rig(testbed)
    await rig.start()
    async with (await rig.add_copy(worker_tools(), name="old", model=model)).stack:
        yield rig


@pytest.fixture
async def page(rig):
    async with Page(rig.copies[0]) as page:
        yield page


async def all_are_pruned(rig):
    await eventually(rig.bus.calls, lambda calls: not calls)


@pytest.mark.parametrize("ending", ["Paid.", RuntimeError()])
async def test_a_pruned_turn_does_not_make_its_calls_again(rig, model, page, ending):
    turn = model.turn([PAY], [ending], [PAY], [PAY], ["Paid again."])
    await read(page, "chat", turn)
    await all_are_pruned(rig)
    for how in (AGAIN, {}):
        chunks = await read(page, "chat", turn | how)
        assert rig.paid[page.chat] == [1]
        assert "no longer kept" in chunks[-1]["errorText"]
    assert said(await read(page, "chat", model.turn([PAY], ["Paid anew."]))) == "Paid anew."
    assert rig.paid[page.chat] == [1, 1]


async def test_a_pruned_turn_that_is_posted_with_the_start_of_its_reply_does_not_make_its_calls_again(rig, model, page):
    turn = model.turn(["One moment.", PAY], ["Paid."], [PAY], ["Paid again."])
    await read(page, "chat", turn)
    await all_are_pruned(rig)
    parts = [{"type": "step-start"}, {"type": "text", "text": "One ", "state": "streaming"}]
    turn["messages"].append({"id": "r", "role": "assistant", "parts": parts})
    chunks = await read(page, "chat", turn)
    assert rig.paid[page.chat] == [1]
    assert "no longer kept" in chunks[-1]["errorText"]


async def test_a_turn_that_is_stopped_while_it_cleans_up_shows_its_calls_and_does_not_make_them_again(rig, model, page):
    async def tries(count):
        return await eventually(lambda: rig.bus.calls(tool="old_chat_calls"), lambda calls: len(calls) >= count)

    turn = model.turn([PAY, Asked(ToolCall(named("form.pay-large"), {"cents": 2}))], [PAY], ["Paid again."])
    rig.held[page.chat, 2] = gate = anyio.Event()
    async with stream(page, "chat", turn) as posted:
        await eventually(lambda: rig.bus.calls(tool="pay", state="succeeded"))
        await rig.bus.cancel((await tries(1))[0].call_id)
        await tries(2)
        await rig.bus.cancel(posted.headers["x-toolbus-run"])
        gate.set()
    shown = [call.state for call in (await reaches(page, "stopped")).calls]
    await all_are_pruned(rig)
    await read(page, "chat", turn | AGAIN)
    assert (shown, rig.paid[page.chat]) == (["succeeded", "cancelled"], [1])


async def test_a_turn_that_is_cancelled_by_force_amid_its_calls_does_not_make_them_again(rig, model, page):
    turn = model.turn([PAY, Asked(ToolCall(named("form.pay-large"), {"cents": 2}))], [PAY], ["Paid again."])
    rig.held[page.chat, 2] = gate = anyio.Event()
    async with stream(page, "chat", turn) as posted:
        await eventually(lambda: rig.bus.calls(tool="pay", state="succeeded"))
        await rig.bus.cancel(posted.headers["x-toolbus-run"], force=True)
        await eventually(lambda: rig.bus.calls(tool="old_chat_calls", state="cancelled"))
        gate.set()
    await all_are_pruned(rig)
    assert "no longer kept" in (await read(page, "chat", turn | AGAIN))[-1]["errorText"]
    assert rig.paid[page.chat] == [1]


async def test_a_turn_without_calls_is_written_anew_whichever_of_its_runs_are_pruned(rig, model, page):
    turn = model.turn(*([str(number)] for number in range(1000)))
    numbers = itertools.count()

    async def regenerate():
        assert said(await read(page, "chat", turn | AGAIN)) == str(next(numbers))
        return [run.key for run in await rig.bus.calls(tool="old_chat_turn", limit=1000)]

    (first,) = await regenerate()
    await eventually(regenerate, lambda keys: first not in keys)
    await regenerate()
    await all_are_pruned(rig)
    await regenerate()


async def test_a_regenerated_turn_keeps_its_steps_when_the_run_that_made_them_is_pruned(rig, model, page):
    turn = model.turn(["x" * 9000, PAY], *[["Paid."]] * 1000)

    async def regenerate():
        assert said(await read(page, "chat", turn | AGAIN)).endswith("xPaid.")
        return await rig.bus.calls(tool="old_chat_calls") + await rig.bus.calls(tool="pay")

    await eventually(regenerate, lambda calls: not calls)
    await regenerate()
    assert [call.state for call in (await page.turns())[-1].calls] == ["succeeded"]
    assert model.prompts[turn["messages"][0]["id"]][-1].history[-1][-1].result == {"status": "applied"}


async def test_a_turn_that_outlasts_its_payment_does_not_make_it_again(rig, model, page):
    turn = model.turn([PAY, Asked(ToolCall(named("form.pay-large"), {"cents": 2}))], [PAY], ["Paid again."])
    rig.held[page.chat, 2] = gate = anyio.Event()
    async with stream(page, "chat", turn) as posted:
        await eventually(lambda: rig.bus.calls(tool="pay", state="succeeded"))
        await eventually(lambda: rig.bus.calls(tool="pay"), lambda calls: not calls)
        await rig.bus.cancel(posted.headers["x-toolbus-run"], force=True)
        await eventually(lambda: rig.bus.calls(tool="old_chat_calls", state="cancelled"))
    chunks = await read(page, "chat", turn | AGAIN)
    gate.set()
    assert rig.paid[page.chat].count(1) == 1
    assert "no longer kept" in chunks[-1]["errorText"]
    assert "cancelled" not in repr(chunks)
