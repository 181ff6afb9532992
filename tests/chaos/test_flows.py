"""An order under real crashes, judged by the tools' own ledger."""

import signal
from collections import Counter

import pytest

from tests.chaos.order_flow import BOUNDARIES, PARTS
from tests.kit import until


def effects(shop, ticket):
    entries = [entry for entry in shop.cluster.entries() if entry.event == "start"]
    return Counter(entry.ticket.partition(".")[2] for entry in entries if entry.ticket.startswith(f"{ticket}."))


async def kill_worker(shop, open_gates):
    (worker,) = shop.workers
    worker.kill()
    open_gates()
    worker.env["CHAOS_VERSION"] = "old" if worker.env.get("CHAOS_VERSION") == "new" else "new"
    await worker.restart()


async def kill_executor(shop, open_gates):
    (core,) = shop.cores
    core.kill()
    open_gates()
    await core.restart()


async def stop_the_only_copy(shop, open_gates):
    (worker,) = shop.workers
    worker.process.send_signal(signal.SIGTERM)
    open_gates()
    assert await worker.ended() == 0
    await worker.restart()


@pytest.mark.parametrize("fault", [kill_worker, kill_executor, stop_the_only_copy])
async def test_an_order_is_shipped_or_undone_once_through_a_fault_at_every_step(open_shop, fault):
    shop = await open_shop(lease=3 if fault is kill_executor else 1.5)
    orders = {
        ticket: await shop.submit("order", ticket, parts=PARTS, ships=ships, gated=True)
        for ticket, ships in (("good", True), ("bad", False))
    }
    for number in range(BOUNDARIES):
        gates = [f"{ticket}-{number}" for ticket in orders]
        await until(lambda gates=gates: all((shop.cluster.folder / f"at-{gate}").exists() for gate in gates))
        if number == 3:
            await shop.operator.signal(orders["good"].call_id, "hurry")
        await fault(shop, lambda gates=gates: [shop.cluster.open_gate(gate) for gate in gates])
    good, bad = [await shop.operator.wait(order.call_id) for order in orders.values()]
    assert (good.state, bad.error.code) == ("succeeded", "undone")
    steps = ["reserve", "charge", "ship", *(f"pack{number}" for number in range(PARTS))]
    assert effects(shop, "good") == Counter(steps)
    assert effects(shop, "bad") == Counter([*steps, "undo"])


async def test_a_flow_with_a_random_input_pauses_after_a_crash_with_one_charge(open_shop):
    shop = await open_shop(lease=1.5)
    for number in range(3):
        shop.cluster.open_gate(f"odd-{number}")
    order = await shop.submit("order", "odd", steady=False, gated=True)
    await until((shop.cluster.folder / "at-odd-3").exists)
    await kill_worker(shop, lambda: None)
    assert (await shop.operator.wait(order.call_id)).error.code == "flow-diverged"
    assert effects(shop, "odd") == Counter(["reserve", "charge"])
