import json
import os
import sys
from pathlib import Path

import anyio
import pytest

import toolbus
from tests.actors.executor.store.histories import writing_to
from tests.actors.shop import events_until, granted
from tests.deployments import add_app, add_operator
from tests.kit import until
from tests.promises.harness import Shop, all_so_far_is_purged, ending, is_gone, reaches, restart_core
from toolbus_actors.executor.erasure.eraser import Eraser
from toolbus_contracts.lifecycle.records import Aliased

SERVER = Path(__file__).parents[4] / "bridge" / "web" / "server" / "index.js"
GONE = ("failed", "result-gone", "maybe", False)


async def test_an_erased_principal_is_out_of_sight_at_once_and_their_keys_run_nothing(testbed):
    shop, handled, audit = Shop(), [], toolbus.Worker("audit")

    @audit.on("call.succeeded", tool="*")
    async def note(event):
        if not handled:
            raise OSError("Not yet.")
        handled.append(event.principal)

    bus = await testbed.start(shop.worker(), audit, handler_backoff=0.02, handler_attempts=100)
    ann, bob = shop.session(bus), shop.session(bus, "other chat", "bob")
    live = bus.events(types=["call.succeeded"])
    calls = [
        await ann.call("write", {"name": "a"}, key="k"),
        await ann.call("refund", {"name": "a", "order": 1}),
        await ann.call("refund", {"name": "declined", "order": 2}),
        await ann.call("erase", {"name": "parked"}),
        await ann.call("not_in_scope"),
    ]
    cursor = (await anext(live)).cursor
    hers, his = await ann.artifacts.put(b"hers"), await bob.artifacts.put(b"his")
    kept = await bob.call("write", {"name": "b"}, key="k")

    erasure = await bus.erase(principal="ann", by="privacy desk")
    assert (erasure.calls, erasure.artifacts, erasure.unfinished, erasure.unknown) == (5, 1, [], [])
    events = await events_until(bus, "call.succeeded", after=cursor, types=["call.succeeded"])
    assert [event.call_id for event in events] == [kept.call_id]
    handled.append("from here on")
    await until(lambda: "bob" in handled)
    assert "ann" not in handled
    for cold in (False, True):
        assert [call.call_id for call in await bus.calls()] == [kept.call_id]
        assert all([await is_gone(bus, call) for call in calls])
        assert {event.principal for event in await events_until(bus, "call.succeeded")} == {"bob"}
        assert [each.id for each in await bus.artifacts.list()] == [his.id]
        await restart_core(testbed, cold=cold)
    with pytest.raises(toolbus.ArtifactNotFound):
        await ann.artifacts.get(hers)
    await restart_core(testbed, retention=0.1)
    await all_so_far_is_purged(testbed)
    await restart_core(testbed, cold=True)
    assert ending(await ann.call("write", {"name": "a"}, key="k")) == GONE
    assert ending(await bob.call("refund", {"name": "a", "order": 1})) == GONE
    assert (await ann.call("refund", {"name": "was free", "order": 2})).ok
    assert shop.started == ["a", "a", "declined", "b", "was free"]


async def test_a_running_or_unknown_call_goes_when_it_is_done_whoever_leads_by_then(testbed):
    shop, gate, worker = Shop(), anyio.Event(), toolbus.Worker("reports")

    @worker.tool(effect="write")
    async def report(ctx: toolbus.Context) -> str:
        """Store a file, once it is let."""
        await gate.wait()
        return (await ctx.artifacts.put(b"a report")).id

    bus = await testbed.start(shop.worker(), worker)
    unknown = await shop.session(bus).call("write", {"name": "unsure"}, key="k")
    running = await bus.session("chat", principal="ann", tools=["report"]).submit("report")
    await reaches(bus, running, "running")
    erasure = await bus.erase(principal="ann", by="ann")
    assert (erasure.calls, erasure.unfinished, erasure.unknown) == (0, [running.call_id], [unknown.call_id])
    await restart_core(testbed, cold=True)
    later = await shop.session(bus).artifacts.put(b"from after the erasure")
    gate.set()
    await until(lambda: is_gone(bus, running))
    assert [each.id for each in await bus.artifacts.list()] == [later.id]
    assert not await is_gone(bus, unknown)
    await bus.resolve(unknown.call_id, state="succeeded", by="ops")
    await until(lambda: is_gone(bus, unknown))
    assert ending(await shop.session(bus).call("write", {"name": "unsure"}, key="k")) == GONE


async def test_children_go_with_their_parent_and_an_alias_goes_from_anothers_call(testbed):
    async with writing_to(testbed) as history:
        parent = history.call("unknown")
        grandchild = history.call(parent=history.call(parent=parent))
        bobs = history.call(principal="bob", once="order:1")
        history.records.append(Aliased(call_id=bobs, at=1, principal="ann", session="chat", key="alias"))
    shop = Shop()
    bus = await testbed.start(shop.worker())
    assert (await bus.erase(principal="ann", by="ops")).unknown == [parent]
    assert (await bus.wait(grandchild, 0)).ok
    await bus.resolve(parent, state="succeeded", by="ops")

    async def only_bobs_is_left():
        return [call.call_id for call in await bus.calls()] == [bobs]

    for cold in (True, False):
        await until(only_bobs_is_left)
        assert "ann" not in repr(await bus.history(bobs))
        await restart_core(testbed, cold=cold)
    assert ending(await shop.session(bus).call("write", {"name": "a"}, key="alias")) == GONE


async def test_an_app_erases_only_its_own_principals_and_an_operator_names_the_app(testbed):
    shop, deployment = Shop(), testbed.server.deployment
    bus = await testbed.start(shop.worker())
    add_operator(deployment, "ops")
    other = await testbed.connect(await granted(testbed, add_app(deployment, "other")))
    ours, theirs = [await shop.session(each).call("write", {"name": "a"}) for each in (bus, other)]
    with pytest.raises(toolbus.Forbidden):
        await other.erase(principal="ann", by="them", app="default")
    assert (await other.erase(principal="ann", by="them")).calls == 1
    assert await is_gone(bus, theirs) and not await is_gone(bus, ours)
    with pytest.raises(toolbus.RequestRejected, match="name the app"):
        await (await testbed.connect(deployment.credentials("ops"))).erase(principal="ann", by="ops")
    command = [sys.executable, "-m", "toolbus", "erase", "ann", "--app", "default", "--json"]
    printed = json.loads((await anyio.run_process(command, env=os.environ | testbed.env)).stdout)
    assert printed == {"calls": 1, "artifacts": 0, "unfinished": [], "unknown": []}


async def test_the_javascript_client_erases_and_waits(testbed):
    shop = Shop()
    bus = await testbed.start(shop.worker())
    unknown = await shop.session(bus).call("write", {"name": "unsure"})
    await shop.session(bus).submit("read", {"name": "hold"})
    await shop.running("hold")
    script = f"""
        const bus = await (await import({json.dumps(SERVER.as_uri())})).connect();
        console.log(JSON.stringify(await bus.erase({{ principal: "ann", by: "ops", wait: true }})));
        await bus.close();
    """
    done = await anyio.run_process(["node", "--input-type=module", "-e", script], env=os.environ | testbed.env)
    assert json.loads(done.stdout) == {"calls": 1, "artifacts": 0, "unfinished": [], "unknown": [unknown.call_id]}
    assert [call.call_id for call in await bus.calls()] == [unknown.call_id]


async def test_a_flow_that_undoes_its_work_when_cancelled_goes_with_all_its_children_and_steps(testbed):
    shop = Shop()
    worker = shop.worker()

    @worker.flow(effect="write", tools=["write"])
    async def order(flow: toolbus.Flow) -> None:
        """Write, wait, and undo."""
        await flow.call("write", {"name": "done"})
        await flow.step("secret", lambda: "a value")
        try:
            await flow.wait("address")
        except toolbus.FlowCancelled:
            await flow.call("write", {"name": "hold-undone"})
            raise

    bus = await testbed.start(worker)
    flow = await bus.session("chat", principal="ann", tools=["order"]).call("order")
    assert flow.state == "waiting"
    assert (await bus.erase(principal="ann", by="ops")).unfinished[-1:] == [flow.call_id]
    await shop.running("hold-undone")
    await bus.erase(principal="ann", by="ops")
    shop.release("hold-undone")
    await until(lambda: is_gone(bus, flow))
    assert (await bus.calls(), shop.started) == ([], ["done", "hold-undone"])


async def test_an_erasure_leaves_an_undo_its_files_and_takes_those_of_a_call_that_ended_meanwhile(testbed, monkeypatch):
    worker, notes, go, erase_principal = toolbus.Worker("shop"), [], anyio.Event(), Eraser._erase_principal

    @worker.tool(effect="write")
    async def report(ctx: toolbus.Context) -> None:
        """Store a file."""
        await ctx.artifacts.put(b"a report")

    @worker.flow(effect="write", tools=[])
    async def order(flow: toolbus.Flow) -> None:
        """Wait, and store a file to undo."""
        try:
            await flow.wait("address")
        except toolbus.FlowCancelled:
            notes.append((await flow.artifacts.put(b"a credit note")).id)
            await go.wait()
            raise

    async def slowly(*arguments):
        assert (await session.call("report")).ok
        erased = await erase_principal(*arguments)
        await until(lambda: notes)
        return erased

    monkeypatch.setattr(Eraser, "_erase_principal", slowly)
    bus = await testbed.start(worker)
    session = bus.session("chat", principal="ann", tools=["order", "report"])
    flow = await session.call("order")
    await bus.erase(principal="ann", by="ops")
    assert [each.id for each in await bus.artifacts.list()] == notes
    go.set()
    await until(lambda: is_gone(bus, flow))
    assert await bus.artifacts.list() == []
