"""Artifacts in and out of calls."""

import hashlib
import json

import anyio
import pytest

import toolbus
from tests.actors.artifacts.support import CHUNK, artifacts_of, noise
from toolbus.testing import open_testbed

worker = toolbus.Worker("studio")
contexts = []


@worker.tool(effect="read")
async def reverse(file: toolbus.Artifact, ctx: toolbus.Context) -> toolbus.Artifact:
    """Reverse a file."""
    return await ctx.artifacts.put((await ctx.artifacts.get(file))[::-1], file.media_type)


@worker.tool(effect="read")
def copy_in_a_thread(file: toolbus.ArtifactId, ctx: toolbus.Context) -> list[toolbus.Artifact]:
    """Copy a file twice."""
    artifacts = ctx.artifacts.blocking
    scratch = artifacts.put(b"scratch")
    artifacts.delete(scratch)
    assert artifacts.info(file).id in [entry.id for entry in artifacts.list()]
    return [artifacts.put(artifacts.get(file)), artifacts.put(artifacts.stream(file))]


@worker.tool(effect="write")
async def ramble(ctx: toolbus.Context) -> list[str]:
    """Say too much."""
    contexts.append(ctx)
    return ["word"] * 300_000


@worker.tool(effect="read")
async def fetch(url: str, ctx: toolbus.Context) -> str:
    """Try to import."""
    with pytest.raises(toolbus.Forbidden):
        await ctx.artifacts.import_url(url)
    return "refused"


@pytest.fixture(scope="module")
async def bus(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        yield await testbed.start(worker)


@pytest.fixture
def session(bus):
    return bus.session("chat", principal="ann", tools=["reverse", "copy_in_a_thread", "ramble", "fetch"])


async def created(bus, call_id):
    ids = []
    with anyio.fail_after(30):
        async for event in bus.events(call_id=call_id):
            if event.type == "artifact.created":
                ids.append(event.artifact)
            elif event.type in ("call.succeeded", "call.failed"):
                return ids


async def test_a_tool_takes_and_returns_an_artifact_and_one_event_names_it(bus, session):
    result = await session.call("reverse", {"file": await session.artifacts.put(b"stressed", "text/plain")})
    made = toolbus.Artifact(**result.unwrap())
    assert (await session.artifacts.get(made), made.media_type) == (b"desserts", "text/plain")
    assert await created(bus, result.call_id) == [made.id]
    with pytest.raises(toolbus.ArtifactNotFound):
        await artifacts_of(bus, "eve").get(made)


async def test_a_plain_tool_uses_the_blocking_twin(bus, session):
    source = await session.artifacts.put(noise(3 * CHUNK + 1))
    result = await session.call("copy_in_a_thread", {"file": source.id})
    assert [copy["sha256"] for copy in result.unwrap()] == [source.sha256] * 2
    scratch, *copies = await created(bus, result.call_id)
    assert copies == [copy["id"] for copy in result.output]
    with pytest.raises(toolbus.ArtifactNotFound):
        await session.artifacts.info(scratch)


async def test_a_tool_cannot_read_what_belongs_to_another_principal(bus, session):
    result = await session.call("reverse", {"file": await artifacts_of(bus, "bob").put(b"private")})
    assert result.error.code == "artifact-not-found"


async def test_an_output_over_its_budget_is_kept_and_the_run_then_loses_its_access(session):
    error = (await session.call("ramble", {})).error
    assert error.code == "output-too-large"
    assert json.loads(await session.artifacts.get(error.artifact)) == ["word"] * 300_000
    with pytest.raises(toolbus.ArtifactInUse):
        await session.artifacts.delete(error.artifact)
    with pytest.raises(toolbus.Forbidden):
        await contexts[-1].artifacts.get(error.artifact)


async def test_a_tool_cannot_import_a_url(session):
    assert (await session.call("fetch", {"url": "data:,x"})).unwrap() == "refused"


async def test_a_tool_reads_a_large_artifact_while_another_keeps_its_lease(testbed):
    busy = toolbus.Worker("busy")
    running, release = anyio.Event(), anyio.Event()

    @busy.tool(effect="write", timeout=170)
    async def hold(ctx: toolbus.Context) -> bool:
        """Run until released."""
        running.set()
        await release.wait()
        return ctx.cancelled

    @busy.tool(effect="read", timeout=170)
    async def digest(id: str, ctx: toolbus.Context) -> str:
        """Read a file."""
        return hashlib.sha256(await ctx.artifacts.get(id)).hexdigest()

    bus = await testbed.start(busy, lease=4)
    session, block = bus.session("chat", principal="ann", tools=["hold", "digest"]), noise(1_000_000)
    # More than NATS lets wait for one connection.
    file = await session.artifacts.put(block for _ in range(100))
    held = await session.submit("hold", {})
    await running.wait()
    assert (await session.call("digest", {"id": file.id})).unwrap() == hashlib.sha256(block * 100).hexdigest()
    release.set()
    assert (await bus.wait(held.call_id)).unwrap() is False


async def test_what_a_running_call_was_given_or_has_stored_is_deleted_by_nobody_else(testbed):
    billing = toolbus.Worker("billing")
    receipts, stored, release = [], anyio.Event(), anyio.Event()

    @billing.tool(effect="write")
    async def pay(bill: toolbus.ArtifactId, ctx: toolbus.Context) -> toolbus.Artifact:
        """Store a receipt, and return it later."""
        receipts.append(await ctx.artifacts.put(b"paid"))
        stored.set()
        await release.wait()
        return receipts[0]

    @billing.tool(effect="read")
    async def tidy(ctx: toolbus.Context) -> None:
        """Try to delete every file."""
        for entry in await ctx.artifacts.list():
            with pytest.raises(toolbus.ArtifactInUse):
                await ctx.artifacts.delete(entry.id)

    bus = await testbed.start(billing)
    session = bus.session("chat", principal="ann", tools=["pay", "tidy"])
    bill = await session.artifacts.put(b"bill")
    call = await session.submit("pay", {"bill": bill.id})
    await stored.wait()
    for artifact in (bill, *receipts):
        with pytest.raises(toolbus.ArtifactInUse):
            await session.artifacts.delete(artifact)
    (await session.call("tidy")).unwrap()
    release.set()
    assert await session.artifacts.get((await bus.wait(call.call_id)).unwrap()["id"]) == b"paid"
