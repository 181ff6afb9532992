"""A page may hold a turn for longer than the bus keeps it."""

import itertools

import pytest

from tests.bridge.rig import Page, Rig, eventually, worker_tools
from tests.bridge.test_turns import PAY, Model, read, said

AGAIN = {"trigger": "regenerate-message"}


@pytest.fixture
def model():
    return Model()


@pytest.fixture
async def rig(testbed, model):
    testbed.configure(retention=3)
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
