"""A worker can call only what it is granted, and only as a flow that it holds."""

import pytest
from msgspec.structs import replace

import toolbus
from tests.actors.flows.orders import Orders
from tests.kit import until
from tests.promises.deployed import deploy
from toolbus_actors.client.requests import Requester
from toolbus_actors.runtime.link import open_link
from toolbus_actors.worker.context import control_of
from toolbus_contracts import subjects
from toolbus_contracts.calls import StepOrigin
from toolbus_contracts.flows import ChildCall
from toolbus_contracts.steps import child_key
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import encode


async def test_a_flow_needs_a_grant_for_another_workers_tool(tmp_path, caplog):
    shop, bank, tools = toolbus.Worker("shop"), toolbus.Worker("bank"), Orders(None)
    for worker, name in ((shop, "own"), (bank, "granted"), (bank, "secret")):
        worker.tool(name=name, effect="write")(tools._do)

    @shop.flow(effect="write", tools=["own", "granted", "secret"])
    async def order(flow: toolbus.Flow) -> None:
        """Call all three."""
        for tool in flow.tools:
            await flow.call(tool, {"name": tool})

    grants = ["--worker", "shop=own,order", "--worker", "bank=granted,secret", "--calls", "shop=granted"]
    async with deploy(tmp_path, "--app", "store", *grants) as deployed:
        await deployed.add_core()
        for worker in (shop, bank):
            await deployed.add_worker(worker)
        bus = await deployed.connect("store")
        result = await bus.session("chat", principal="ann", tools=["order"]).call("order")
    assert (result.state, tools.done) == ("paused", ["own", "granted"])
    assert "toolbus init --calls shop=secret" in caplog.text


async def test_a_worker_cannot_make_a_call_in_another_name_or_past_its_grant(orders):
    async def order(flow: toolbus.Flow) -> None:
        run = control_of(flow).job.run
        credentials = orders.testbed.server.credentials("worker")
        peers = [Peer("worker", "flows"), Peer("worker", "tools")]

        def send(peer, number, *, app=flow.app, run=run, granted=True, tool="parallel", **changes):
            step = f"call:{number}:{tool}:{'0' * 24}"
            request = Requester(flow.session, flow.principal, [tool], flow.claims).request(
                tool, {"name": str(number)}, "outcome", {"key": child_key(flow.call_id, step)}
            )
            request = replace(request, origin=StepOrigin(run=run, step=step, granted=True), **changes)
            subject = subjects.child_call(peer.name, tool) if granted else subjects.own_child_call(peer.name)
            link.connection.post(subject, encode(ChildCall(app=app, request=request)), link.exchange(peer).reply)

        async with open_link(credentials, "test", peers) as link:
            send(peers[0], 1, principal="bob")
            send(peers[0], 2, claims={"tenant": "other"})
            send(peers[0], 3, app="other")
            send(peers[0], 4, run=f"{flow.call_id}.7")
            send(peers[1], 5)
            send(peers[0], 6, granted=False)
            send(peers[0], 7, tool="do")
            send(peers[0], 8)
            await until(lambda: orders.done)

    bus = await orders.start(order, tools=["parallel"])
    # Its log now has a write that its code never asked for.
    call = await orders.order()
    assert orders.done == ["8"]
    assert [each.code for each in await bus.calls(parent=call.call_id)] == [None, "out-of-scope", "out-of-scope"]


async def test_an_app_cannot_speak_for_a_flow(orders):
    await orders.start()
    request = orders.session._request("do", {"name": "a"}, "outcome", {})
    with pytest.raises(toolbus.RequestRejected, match="Only a flow's worker"):
        await orders.bus._caller.call(replace(request, origin=StepOrigin(run="x.1", step="call:1:do")), None)
