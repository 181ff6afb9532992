"""Checks are made at once if they are sure to be quick, and otherwise in a process with a time limit."""

import os
import sys
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from tests.actors.runtime.sample_checks import endless, greedy, lengthy, noting, waiting_for, where
from tests.kit import until
from toolbus_actors.runtime.checks import Checks, Requester, Unfinished

ANN, BOB = Requester("shop", "ann", "chat"), Requester("shop", "bob", "chat")


class Desk:
    def __init__(self, checks):
        self.checks, self.answers = checks, {}

    def make(self, origin, label, check, key=None):
        return self.checks.make(origin, lambda: key or label, check, partial(self.answers.__setitem__, label))

    async def answer(self, label):
        await until(lambda: label in self.answers)
        return self.answers[label]


@asynccontextmanager
async def desk(seconds=5):
    async with anyio.create_task_group() as tasks:
        yield Desk(Checks(tasks, seconds))
        tasks.cancel_scope.cancel()


async def test_only_a_costly_check_leaves_the_process_and_its_helper_ends_with_the_block():
    async with desk() as it:
        assert (it.make(ANN, "quick", partial(where, 10)), it.make(ANN, "costly", where)) == (False, True)
        assert it.answers == {"quick": os.getpid()}
        helper = await it.answer("costly")
        assert helper != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(helper, 0)


async def test_a_check_past_its_time_or_memory_is_stopped_and_the_next_is_made():
    async with desk(0.1) as it:
        for check in (endless, greedy, where):
            it.make(ANN, check.__name__, check)
        assert await it.answer("endless") == Unfinished("took more than 0.1 s")
        assert isinstance(await it.answer("greedy"), Unfinished) or sys.platform != "linux"
        assert isinstance(await it.answer("where"), int)


async def test_a_check_is_made_once_however_often_its_request_comes(tmp_path):
    async with desk() as it:
        for send in (1, 2, 3):
            it.make(ANN, send, partial(noting, tmp_path / "notes"), key="request")
        await it.answer(3)
        it.make(ANN, 4, partial(noting, tmp_path / "notes"), key="request")
        assert (list(it.answers), (tmp_path / "notes").read_text()) == ([3, 4], "checked\n")


async def test_a_sender_takes_one_process_and_its_own_room_and_keeps_its_order(tmp_path):
    async with desk() as it:
        it.make(ANN, "slow", partial(waiting_for, tmp_path / "go"))
        it.make(ANN, "behind", partial(where, 0))
        taken = [it.make(ANN, n + 1, partial(waiting_for, tmp_path / "go", "x" * 2**20)) for n in range(12)]
        assert (taken[0], taken[-1]) == (True, False)
        it.make(BOB, "other", where)
        it.make(ANN._replace(line="other chat"), "own", partial(where, 0))
        await it.answer("other")
        assert list(it.answers) == ["own", "other"]
        (tmp_path / "go").touch()
        await it.answer(1)
        assert list(it.answers)[2:5] == ["slow", "behind", 1]


async def test_many_checks_that_are_each_quick_enough_do_not_add_up_to_a_stall():
    async with desk() as it:
        later = [it.make(ANN._replace(line=None), n + 1, lengthy) for n in range(20)]
        assert (later[0], any(later), it.make(BOB, "brief", partial(where, 100))) == (False, True, False)
