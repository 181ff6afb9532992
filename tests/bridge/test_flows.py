"""Flows as a page's tools, and answers that change an input or carry a message."""

from contextlib import aclosing

import anyio
import pytest

from tests.bridge.test_chat import Transcript
from toolbus.bridge import BridgeError, Waiting


async def next_waiting(updates, kind):
    with anyio.fail_after(30):
        async for update in updates:
            assert update.call.address.tool == "order"
            for wait in update.call.waiting_for:
                if wait.kind == kind:
                    return wait


async def test_the_user_answers_a_flows_question_and_its_parked_child_and_nothing_else(rig, page, open_page):
    flow, elsewhere = await page.run("form.order", {}), open_page()
    async with aclosing(page.events()) as updates:
        question = await next_waiting(updates, "question")
        assert (flow.state, question.prompt, question.schema["type"]) == ("waiting", "How much?", "integer")
        for who, value, code in [(page, "five", "invalid-input"), (elsewhere, 5, "call-not-found")]:
            with pytest.raises(BridgeError, match=code):
                await who.reply(question.id, value)
        await page.reply(question.id, 5)
        with pytest.raises(BridgeError, match="adapter-failed"):
            await page.reply(question.id, 6)
        child = await next_waiting(updates, "approval")
        assert (child.name, child.input, rig.paid[page.chat]) == ("pay", {"cents": 5}, [])
        for act in (elsewhere.approve, page.get, page.cancel):
            with pytest.raises(BridgeError, match="call-not-found"):
                await act(child.id)
        for _ in range(2):
            assert (await page.approve(child.id, input={"cents": 4})).id == flow.id
        assert await next_waiting(updates, "signal") == Waiting(kind="signal")
    await rig.bus.signal(flow.id, "shipped")
    assert ((await page.until(flow, "succeeded")).output, rig.paid[page.chat]) == ({"receipt": 4}, [4])


async def test_a_child_that_an_operator_must_approve_is_not_shown(page):
    flow = await page.run("form.order", {})
    await page.reply(flow.waiting_for[0].id, 9001)
    async with aclosing(page.events()) as updates:
        wait = await next_waiting(updates, "approval")
    assert (wait.approver, wait.id, wait.name, wait.input) == ("operator", None, "", None)
    await page.stop("t1")
    await page.until(flow, "cancelled")


@pytest.mark.parametrize("state", ["waiting", "paused"])
async def test_the_model_is_told_that_a_flow_goes_on_and_the_turn_ends(page, state):
    chat = Transcript(page)
    (told,) = await chat.ask([["form.order", {"broken": state == "paused"}]])
    assert (told["status"], chat.calls[0]["state"]) == (state, "output-available")
    (turn,) = await page.turns()
    assert (turn.state, turn.final, turn.calls[0].state) == ("finished", False, state)


async def test_an_approval_may_change_the_input_and_the_model_is_told(rig, page):
    call = await page.run("form.pay", {"cents": 5})
    with pytest.raises(BridgeError, match="invalid-input"):
        await page.approve(call.id, input={"cents": "four"})
    await page.approve(call.id, input={"cents": 4})
    with pytest.raises(BridgeError, match="adapter-failed"):
        await page.approve(call.id, input={"cents": 3})
    done = await page.until(call, "succeeded")
    assert (done.edited_input, done.for_model["edited_input"], rig.paid[page.chat]) == ({"cents": 4}, {"cents": 4}, [4])
    assert done.for_model["output"] == {"status": "applied"}
