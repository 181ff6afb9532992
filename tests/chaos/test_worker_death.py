import sys
import time

import anyio
import pytest

import toolbus
from tests.kit import until

LEASE = 1.5


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param([("refund", "ok"), ("move", "block"), *[("move", "compute")] * 3], id="awaits-or-is-in-a-thread"),
        pytest.param([("refund", "block")], id="blocks-the-loop"),
        pytest.param([("lookup", "compute")], id="computes-on-the-loop"),
    ],
)
async def test_a_tool_that_takes_three_leases_runs_once(open_shop, calls):
    shop = await open_shop(workers=2, lease=LEASE)
    pending = [
        await shop.submit(tool, f"t{number}", account=number, mode=mode, pause=3 * LEASE)
        for number, (tool, mode) in enumerate(calls)
    ]
    for number, each in enumerate(pending):
        result = await shop.operator.wait(each.call_id)
        assert [entry.run for entry in shop.cluster.starts(f"t{number}")] == [result.unwrap()]
        assert await shop.records(result) == ["Accepted", "Started", "Finished"]


async def test_a_write_whose_worker_is_killed_is_unknown_within_15_s_until_an_operator_resolves_it(open_shop):
    shop = await open_shop(workers=2)
    pending = await shop.submit("charge", "a", gate="never")
    behind = await shop.submit("charge", "b")
    (await shop.cluster.started("a")).kill()
    killed_at = time.monotonic()

    result = await shop.operator.wait(pending.call_id)
    assert time.monotonic() - killed_at < 15
    assert (result.state, result.error.ran, result.error.retryable) == ("unknown", "maybe", False)
    assert (await shop.operator.wait(behind.call_id)).ok
    assert (await shop.call("charge", "a", gate="never")).state == "unknown"

    resolve = ["resolve", result.call_id, "succeeded", "--output", '"by hand"', "--by", "dana"]
    creds = ["--creds", str(shop.cluster.deployment.credentials_path("ops"))]
    await anyio.run_process([sys.executable, "-c", "import toolbus.cli; toolbus.cli.main()", *resolve, *creds])
    assert (await shop.call("charge", "a", gate="never")).output == "by hand"
    resolution = (await shop.operator.history(result.call_id)).records[-1]
    assert (resolution.by, resolution.via) == ("dana", "operator ops")
    assert len(shop.cluster.starts("a")) == 1


async def test_a_repeatable_call_runs_again_on_another_worker_and_three_times_at_most(open_shop):
    shop = await open_shop(workers=5, lease=1)
    pending = await shop.submit("store", "a", gate="go")
    (await shop.cluster.started("a")).kill()
    await shop.cluster.started("a", 2)
    shop.cluster.open_gate("go")
    result = await shop.operator.wait(pending.call_id)
    assert (result.output, result.attempts) == (shop.cluster.starts("a")[1].run, 2)

    poison = await shop.call("lookup", "b", mode="die")
    assert (poison.state, poison.error.code, poison.error.ran) == ("failed", "worker-lost", "maybe")
    assert (await shop.call("lookup", "c")).ok
    assert [entry.attempt for entry in shop.cluster.starts("b")] == [1, 2, 3]


async def test_the_late_result_of_a_frozen_worker_settles_an_unknown_and_never_replaces_a_resolution(open_shop):
    shop = await open_shop(lease=LEASE)
    left, resolved = [await shop.submit("refund", ticket, gate="go") for ticket in "ab"]
    await shop.cluster.started("a")
    worker = await shop.cluster.started("b")
    worker.freeze()
    await shop.cluster.add_worker()
    shop.cluster.open_gate("go")

    retry = await shop.call("refund", "a", gate="go")
    assert (retry.state, retry.replayed, retry.call_id) == ("unknown", True, left.call_id)
    await shop.operator.resolve(resolved.call_id, state="failed", by="dana")
    worker.thaw()

    async for event in shop.operator.events(call_id=left.call_id, types="call.succeeded"):
        assert (await event.result()).output == shop.cluster.starts("a")[0].run
        break
    async for event in shop.operator.events(types="call.contradicted"):
        assert (event.call_id, await shop.state(resolved)) == (resolved.call_id, "failed")
        break
    assert len(shop.cluster.starts("a")) == len(shop.cluster.starts("b")) == 1


async def test_a_worker_that_is_cut_off_tells_its_tools_and_works_again_afterwards(open_shop):
    shop = await open_shop(lease=LEASE)
    pending = await shop.submit("charge", "a", gate="never", mode="obey")
    worker = await shop.cluster.started("a")
    worker.proxy.hold()
    await until(lambda: shop.cluster.entries("a")[-1].event == "stop", "ctx.cancelled")
    assert (await shop.operator.wait(pending.call_id)).state == "unknown"

    worker.proxy.cut()
    assert (await shop.call("charge", "b", mode="obey", pause=0.1)).ok
    assert (await shop.operator.wait(pending.call_id)).error.code == "stopped"


async def test_no_write_is_given_to_a_worker_that_is_frozen_or_dead_but_not_yet_missed(open_shop):
    shop = await open_shop(workers=3, lease=60)
    shop.workers[0].freeze()
    shop.workers[1].kill()
    pending = [await shop.submit("refund", f"t{number}") for number in range(12)]
    assert [(await shop.operator.wait(each.call_id)).state for each in pending] == ["succeeded"] * 12


async def test_a_blocking_write_that_ignores_a_cancel_succeeds_and_nobody_is_told_otherwise(open_shop):
    shop = await open_shop()
    pending = await shop.submit("charge", "a", gate="go", mode="block")
    await shop.cluster.started("a")
    assert (await shop.operator.cancel(pending.call_id)).state == "running"
    with pytest.raises(toolbus.WrongState):
        await shop.operator.resolve(pending.call_id, state="failed", by="dana")
    shop.cluster.open_gate("go")
    assert (await shop.operator.wait(pending.call_id)).ok
    assert await shop.records(pending) == ["Accepted", "Started", "CancelRequested", "Finished"]
