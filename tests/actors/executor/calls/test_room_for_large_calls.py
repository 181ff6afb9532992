"""A call that has waited for a limit's window gets the room, whichever worker is quicker to take a call."""

import pytest

import toolbus
from tests.kit import until
from tests.promises.test_limits import cap


@pytest.mark.parametrize("has_worker", [True, False])
async def test_calls_that_start_unasked_leave_a_large_write_its_room_unless_it_has_no_worker(testbed, has_worker):
    bank, shop, paid = toolbus.Worker("bank"), toolbus.Worker("shop"), []

    async def spend(cents: int) -> None:
        """Spend."""
        paid.append(cents)

    bank.tool(name="pay", effect="write", lane=None)(spend)
    # A repeatable call starts at once on a worker that has just been heard. Any other waits for a probe.
    shop.tool(name="tip", effect="write", lane=None, idempotent=True)(spend)
    policy = testbed.folder / "policy.toml"
    policy.write_text(cap("spend", "*", over="wait", window="2s"))
    bus = await testbed.start(shop, policy=policy)
    copy = await testbed.add_worker(bank)
    session = bus.session("chat", principal="ann", tools=["pay", "tip"])
    if not has_worker:
        await copy.stop()
    assert (await session.call("tip", {"cents": 50})).ok
    await session.submit("pay", {"cents": 95})
    await session.submit("tip", {"cents": 10})

    async def more_is_paid():
        await bus.session("chat", principal="bob", tools=["tip"]).call("tip", {"cents": 0})
        return [cents for cents in paid if cents][1:]

    assert (await until(more_is_paid))[0] == (95 if has_worker else 10)
