import pytest

from tests.promises.harness import Shop, record_types
from toolbus_actors.executor.calls.waiters import Waiters


@pytest.mark.logs_error("failed in the middle of its work")
async def test_a_failure_in_the_middle_of_a_change_stores_none_of_it(testbed, monkeypatch):
    shop = Shop()
    bus = await testbed.start(shop.worker())
    add, half_made = Waiters.add, []

    def fail_once(waiters, call, *args, **options):
        if not half_made:
            half_made.append(call.id)
            raise KeyError("a bug")
        return add(waiters, call, *args, **options)

    # Admission calls it after it has added the call's first record.
    monkeypatch.setattr(Waiters, "add", fail_once)
    result = await shop.session(bus).call("write", {"name": "a"}, key="k")
    assert (result.ok, shop.started) == (True, ["a"])
    assert [call.call_id for call in await bus.calls()] == [result.call_id] != half_made
    assert await record_types(bus, result) == ["Accepted", "Started", "Finished"]
