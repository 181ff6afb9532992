"""An answer counts only for the question that it names, and a resume only for its pause."""

import asyncio

import pytest

import toolbus


async def test_an_answer_that_comes_after_its_wait_is_refused_and_not_kept_for_the_next(orders):
    async def order(flow: toolbus.Flow) -> list[int]:
        return [await flow.wait("cents", int) for _ in range(2)]

    bus = await orders.start(order)
    call = await orders.order()
    await bus.signal(call.call_id, "cents", 1)
    with pytest.raises(toolbus.AlreadyDecided, match="no longer waits"):
        await bus.signal(call.call_id, "cents", 9000, key=call.waiting_for[0].wait_id)
    (second,) = (await orders.reaches(call, "waiting")).waiting_for
    for _ in range(2):
        await bus.signal(call.call_id, "cents", 2, key=second.wait_id)
    assert (await bus.wait(call.call_id)).output == [1, 2]


async def test_of_two_open_questions_of_one_name_an_answer_goes_to_its_own(orders):
    async def order(flow: toolbus.Flow) -> list[int | str]:
        return list(await asyncio.gather(flow.wait("answer", int), flow.wait("answer", str)))

    bus = await orders.start(order)
    call = await orders.order()
    first, second = (await orders.reaches(call, "waiting")).waiting_for
    await bus.signal(call.call_id, "answer", "two", key=second.wait_id)
    await bus.signal(call.call_id, "answer", 1, key=first.wait_id)
    assert (await bus.wait(call.call_id)).output == [1, "two"]


async def test_a_resume_that_names_a_pause_does_not_end_a_later_one(orders):
    async def order(flow: toolbus.Flow) -> None:
        await flow.call("do", {"name": "charge"})
        raise KeyError

    bus = await orders.start(order)
    call = await orders.order()
    (first,) = await orders.records(call, "Paused")
    await bus.resume(call.call_id, by="dana", paused_at=first.at)
    await orders.reaches(call, "paused")
    with pytest.raises(toolbus.AlreadyDecided, match="paused again"):
        await bus.resume(call.call_id, by="eli", skip=True, paused_at=first.at)
    assert [each.by for each in await orders.records(call, "Resumed")] == ["dana"]
