"""Make the fixture of the present stored format: `python -m tests.stored.make_fixture`.

Run it when a record type is added. Once a format has been released its fixture never changes: raise FORMAT instead.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import anyio

import toolbus
from tests.kit import until
from tests.promises.harness import Shop, all_so_far_is_purged, reaches, record_types, restart_core
from tests.stored.orders import POLICY, Orders
from tests.toolbus.deploy.plain_nats import connect
from toolbus.core import Core
from toolbus.testing import open_testbed
from toolbus_actors.executor.erasure import scrubber
from toolbus_actors.executor.retention import Retention
from toolbus_contracts import subjects
from toolbus_contracts.calls import Abandon
from toolbus_contracts.lifecycle.records import FORMAT
from toolbus_contracts.wire import encode

HERE = Path(__file__).parent
# No wait in the fixture runs out within a century, so its test does not depend on the date.
FOREVER = 100 * 366 * 86_400
KEEP_ALL = {"retention": FOREVER, "artifact_retention": FOREVER, "erase_within": FOREVER}
SMALL = {"store_bytes": 16 * 2**20, "artifact_store_bytes": 2**20}


async def describe(bus, call_id):
    """What every later version must still say about a call."""
    result, history = await bus.wait(call_id, 0), await bus.history(call_id)
    return {
        "key": result.key,
        "state": result.state,
        "output": result.output,
        "error": result.error and [result.error.code, result.error.ran],
        "records": [type(record).__name__ for record in history.records],
    }


def policy_in(folder):
    (folder / "policy.toml").write_text(POLICY)
    return folder / "policy.toml"


def other_worker():
    worker = toolbus.Worker("other")

    @worker.tool(effect="write")
    async def report(ctx: toolbus.Context) -> str:
        """Store a file."""
        ctx.progress({"done": 0.5})
        return (await ctx.artifacts.put(b"a report", media_type="text/plain")).id

    @worker.on("call.succeeded", tool="report")
    def always_fails(event):
        raise RuntimeError("A bug.")

    failed = []

    @worker.on("call.succeeded", tool="report")
    def fails_once(event):
        if not failed:
            failed.append(event)
            raise RuntimeError("A bug.")

    async def down(request):
        raise toolbus.ModelError("model-unavailable")

    async def up(request):
        return toolbus.ModelReply(text="Hello.", finish_reason="stop")

    for rank, run in enumerate([down, up]):
        name = run.__name__
        worker.add_model(toolbus.Model(run, provider="acme", model=name, capabilities=["text-generation"], rank=rank))
    return worker


def former_worker():
    worker = toolbus.Worker("former")
    worker.tool(effect="read", name="retired", description="Do nothing.")(lambda: None)
    worker.on("call.succeeded", name="retired")(lambda event: None)
    return worker


async def fill(testbed):
    shop, waits = Shop(), dict.fromkeys(["approval_wait", "start_within", "default_timeout", "flow_timeout"], FOREVER)
    testbed.configure(**KEEP_ALL, **SMALL, **waits, handler_attempts=1, handler_retry_for=0)
    bus = await testbed.start(shop.worker(), other_worker(), retention=0.1)
    session = bus.session("chat", principal="ann", tools=[*Shop.TOOLS, "report", "text-generation"])

    def call(tool, name, input=None, **options):
        return session.call(tool, {"name": name, **(input or {})}, key=name, **options)

    await call("write", "pruned")
    await call("write", "carried-unsure")
    await call("refund", "pruned-once", {"order": 1})
    await all_so_far_is_purged(testbed)
    await restart_core(testbed, policy=policy_in(testbed.folder), **KEEP_ALL)

    await (await testbed.add_worker(former_worker())).stop()
    await bus.retire_tool("retired")
    await bus.retire_handler("former", "retired")

    for name in ("succeeded", "declined", "crashes"):
        await call("write", name)
    await call("not_in_scope", "refused")
    await call("refund", "once")
    await shop.session(bus, "other chat").call("refund", {"name": "once"}, key="alias")
    await bus.deny((await call("erase", "denied")).call_id, by="ops", reason="Too much.")
    await bus.approve((approved := await call("erase", "approved")).call_id, by="ops")
    await bus.wait(approved.call_id)

    late = await call("write", "hold-late", timeout=1, start_within=60)
    await bus.resolve(late.call_id, state="failed", by="ops", force=True)
    shop.release("hold-late")
    read = await session.submit("read", {"name": "hold-cancelled"}, key="cancelled")
    await shop.running("hold-cancelled")
    await bus.cancel(read.call_id)
    report = await session.call("report", key="report")
    await session.call("text-generation", {"prompt": "Hi."}, key="model")
    for each, last in [(late, "LateResult"), (read, "Released"), (report, "SetAside")]:
        await holds(bus, each, last)
    await until(lambda: bus.redeliver("other", "fails_once"))
    await holds(bus, report, "Delivered")

    await bus.resolve(
        (await call("refund", "cleared-crashes", {"order": 2})).call_id, state="failed", ran="no", by="ops"
    )
    edited = await call("erase", "edited")
    await bus.approve(edited.call_id, by="ops", input={"name": "granted"})
    await bus.wait(edited.call_id)
    for _ in range(2):
        await call("erase", "parked")
    await fill_orders(testbed, bus)
    await erase_a_principal(shop, bus)
    await require_a_policy(testbed)

    app = subjects.Peer("app", "default")
    async with connect(testbed.server.credentials("app"), app.inbox) as nc:
        abandon = Abandon(request_id="never-sent", principal="ann", session="chat", tool="write", key="abandoned")
        await nc.request(subjects.request(app), encode(abandon), 60)

    await reaches(bus, await session.submit("write", {"name": "hold"}, key="running"), "running")
    await session.submit("write", {"name": "queued"}, key="queued")
    calls = {each.call_id: await describe(bus, each.call_id) for each in reversed(await bus.calls(limit=1000))}
    # Before the workers, so that the running call is stored as running.
    await testbed.core.stop()
    return calls


async def fill_orders(testbed, bus):
    orders = Orders()
    await testbed.add_worker(orders.worker())
    session = orders.session(bus)

    flows = {}
    for name in ("finished", "waiting", "cancelled"):
        flows[name] = await session.submit("order", {"name": name}, key=f"{name} flow")
        await bus.signal(flows[name].call_id, "size", "large")
        await waits_for(bus, flows[name], "city")
    await bus.signal(flows["finished"].call_id, "city", "Oslo")
    await bus.cancel(flows["cancelled"].call_id)
    paused = await session.call("buggy", key="paused flow")
    await bus.resume(paused.call_id, by="ops")
    impatient, hasty = [await session.submit(name, key=name) for name in ("impatient", "hasty")]
    await waits_for(bus, impatient, "never")
    await holds(bus, hasty, "Ending")
    orders.gate.set()
    for each in (flows["finished"], flows["cancelled"], paused, impatient, hasty):
        await bus.wait(each.call_id)

    await session.call("busy", key="retried")
    await holds(bus, await session.call("transfer", {"name": "inconclusive"}, key="inconclusive"), "Inconclusive")
    await reaches(bus, await session.submit("transfer", {"name": "reconciled"}, key="reconciled"), "succeeded")
    await orders.session(bus, "dee").call("pay", {"name": "counted", "cents": 70}, key="counted")
    first = await session.call("text-generation", {"messages": [{"role": "user", "content": "One."}]}, key="turn 1")
    await session.call("text-generation", {"after": first.call_id, "prompt": "Two."}, key="turn 2")


async def erase_a_principal(shop, bus):
    """The rewrite of the journal gets as far as its padding, as if the executor had been stopped there."""
    session, padded = shop.session(bus, principal="eve"), anyio.Event()
    await session.call("write", {"name": "erased"}, key="erased")
    await session.call("parallel", {"name": "erased-unsure"}, key="to be erased")

    async def stand_still(*_, **__):
        padded.set()
        await anyio.sleep_forever()

    with (
        mock.patch.multiple(scrubber, _FILE_BYTES=1, _PADDING_BYTES=64),
        mock.patch.object(Retention, "prune", stand_still),
    ):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: bus.erase(principal="eve", by="privacy desk", wait=True))
            await padded.wait()
            tasks.cancel_scope.cancel()


async def require_a_policy(testbed):
    """As `toolbus serve` does."""
    credentials, folder = testbed.server.credentials("core"), testbed.folder
    async with Core(
        credentials, testbed.settings, folder, ["authorizer"], policy_in(folder), remember_policy=True
    ).serve():
        pass


async def holds(bus, call, record_type):
    async def there():
        return record_type in await record_types(bus, call)

    await until(there, record_type)


async def waits_for(bus, flow, signal):
    async def there():
        result = await bus.wait(flow.call_id, 0)
        return result.state == "waiting" and [each.name for each in result.waiting_for] == [signal]

    await until(there, f"a wait for {signal}")


def pack(folder, archive):
    """The plan and the store. toolbus writes configs, credentials and the index again from those."""
    plan = json.loads((folder / "deployment.json").read_text())
    plan["route_password"] = "not-a-secret"
    for user in plan["users"]:
        user["password"] = "not-a-secret"
    (folder / "deployment.json").write_text(json.dumps(plan, indent=2))
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("deployment.json", "node1/store"):
            tar.add(
                folder / name, name, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )


async def main():
    # Stored tracebacks would name the paths of this machine.
    sys.tracebacklimit = 0
    target = HERE / f"format-{FORMAT}"
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        async with open_testbed(Path(folder)) as testbed:
            calls = await fill(testbed)
        pack(Path(folder), target / "data.tar.gz")
    (target / "calls.json").write_text(json.dumps(calls, indent=2) + "\n")


if __name__ == "__main__":
    anyio.run(main)
