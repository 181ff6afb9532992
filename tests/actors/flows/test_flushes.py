"""What a flow's calls cost in flushes, which is most of their latency."""

import pytest

import toolbus
from tests.promises.harness import journal_state
from toolbus_actors.executor.store import writer

CALLS = 20


@pytest.mark.parametrize("on_own_worker", [True, False])
async def test_a_childs_acceptance_and_start_share_a_flush(testbed, monkeypatch, on_own_worker):
    # Its own worker needs no probe. Another's answer is waited for, however slow this machine is.
    monkeypatch.setattr(writer, "_LINGER", 0 if on_own_worker else 0.4)
    shop, bank = toolbus.Worker("shop"), toolbus.Worker("bank")

    @(shop if on_own_worker else bank).tool(effect="write")
    async def pay(number: int) -> None:
        """Pay."""

    @shop.flow(effect="write", tools=["pay"])
    async def order(flow: toolbus.Flow) -> None:
        """Pay in parts."""
        for number in range(CALLS):
            (await flow.call("pay", {"number": number})).unwrap()

    bus = await testbed.start(*([shop] if on_own_worker else [shop, bank]))
    session = bus.session("chat", principal="ann", tools=["order"])
    assert (await session.call("order")).ok
    before = (await journal_state(testbed))["last_seq"]
    assert (await session.call("order")).ok
    assert 2 * CALLS <= (await journal_state(testbed))["last_seq"] - before < 2.5 * CALLS
