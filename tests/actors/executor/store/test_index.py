import anyio
import pytest

from tests.actors.executor.store.histories import History
from toolbus_actors.executor.store.index import open_index
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_actors.executor.store.listing import list_calls
from toolbus_contracts.queries import ListCalls


async def test_a_rebuild_that_was_cut_short_is_finished_by_the_next_executor(tmp_path):
    history = History()
    with open_index(tmp_path) as index:
        ledger = Ledger(index)
        ledger.building = True
        call_id = history.call(principal="ann")
        history.commit_to(ledger)
        await ledger.flush()
        assert not index.has_names
    with open_index(tmp_path) as index:
        await Ledger(index).flush()
        with index.snapshot() as db:
            assert [call.call_id for call in list_calls(db, ListCalls(principal="ann")).calls] == [call_id]


@pytest.mark.parametrize(("commits", "calls_in_each", "wanted"), [(20, 5, True), (2, 50, False), (20, 1, False)])
async def test_many_small_commits_are_indexed_early(tmp_path, commits, calls_in_each, wanted):
    history = History()
    with open_index(tmp_path) as index:
        ledger = Ledger(index)
        for _ in range(commits):
            for _ in range(calls_in_each):
                history.call()
            history.commit_to(ledger)
        with anyio.move_on_after(0.01) as waiting:
            await ledger.flush_wanted.wait()
        assert waiting.cancelled_caught != wanted
