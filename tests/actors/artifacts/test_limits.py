"""Sizes, quotas, expiry and broken uploads."""

import filecmp
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial

import anyio
import psutil
import pytest

import toolbus
from tests.actors.artifacts.support import (
    CHUNK,
    MIB,
    WITHOUT_STORE,
    artifacts_of,
    fill_to_the_last_byte,
    jetstream,
    no_chunks,
    noise,
    stored_chunks,
)
from tests.kit import until
from toolbus.deploy.local import LocalServer
from toolbus.testing import Testbed
from toolbus_actors.artifacts import inventory, sweeper
from toolbus_actors.artifacts.bucket import STREAM
from toolbus_contracts.errors import ConfigError


def endless():
    while True:
        yield bytes(CHUNK)


async def is_empty(artifacts):
    return await artifacts.list() == []


async def test_data_past_the_size_limit_is_refused_and_leaves_nothing(testbed):
    mine = artifacts_of(await testbed.start(max_artifact_bytes=3 * CHUNK))
    for source in bytes(3 * CHUNK + 1), iter([bytes(3 * CHUNK + 1)]), endless():
        with pytest.raises(toolbus.ArtifactTooLarge, match="1,572,864"):
            await mine.put(source)
    assert await no_chunks(testbed)
    assert (await mine.put(iter([bytes(3 * CHUNK)]))).size == 3 * CHUNK


async def test_a_large_file_goes_in_and_out_in_little_memory(testbed, tmp_path):
    mine = artifacts_of(await testbed.start())
    with (source := tmp_path / "in").open("wb") as file:
        file.truncate(100 * MIB)
    tracemalloc.start()
    try:
        await mine.download(await mine.put(source), tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 50 * MIB
    finally:
        tracemalloc.stop()
    assert filecmp.cmp(source, tmp_path / "out", shallow=False)


async def test_an_upload_does_not_stay_in_the_memory_of_nats(testbed):
    mine = artifacts_of(await testbed.start())
    server = psutil.Process(testbed.server.process.pid)
    before = server.memory_info().rss
    await mine.put(bytes(128 * MIB))
    assert server.memory_info().rss - before < 100 * MIB


async def test_quotas_hold_for_each_principal_and_app_and_a_removal_frees_them(testbed):
    bus = await testbed.start(artifact_principal_bytes=2 * MIB, artifact_app_bytes=3 * MIB)
    ann, bob = artifacts_of(bus, "ann"), artifacts_of(bus, "bob")
    with pytest.raises(toolbus.ArtifactQuotaExceeded, match="principal"):
        await ann.put(endless())
    whole = await ann.put(iter([bytes(2 * MIB)]))
    with pytest.raises(toolbus.ArtifactQuotaExceeded, match="principal"):
        await ann.put(b"")
    with pytest.raises(toolbus.ArtifactQuotaExceeded, match="app"):
        await bob.put(bytes(MIB + 1))
    await ann.delete(whole)
    await bob.put(bytes(2 * MIB))


async def test_uploads_at_once_through_several_copies_stay_within_the_quota(testbed):
    mine = artifacts_of(await testbed.start(artifact_principal_bytes=5 * CHUNK))
    for _ in range(2):
        await testbed.add_core(["artifacts"])
    refused = []

    async def put():
        try:
            await mine.put(bytes(CHUNK))
        except toolbus.ArtifactQuotaExceeded as error:
            refused.append(error)

    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(put)
    assert (len(await mine.list()), len(refused), await stored_chunks(testbed)) == (5, 15, 5)


async def test_hundreds_of_puts_at_once_all_arrive(testbed):
    mine = artifacts_of(await testbed.start())
    async with anyio.create_task_group() as tasks:
        for _ in range(600):
            tasks.start_soon(mine.put, b"x", "a/b")
    assert len(await mine.list(limit=1000)) == 600


async def test_a_new_copy_knows_what_was_stored_before(testbed, monkeypatch):
    monkeypatch.setattr(inventory, "_LONG_STRETCH", 25)
    mine = artifacts_of(await testbed.start(artifact_principal_bytes=20 * inventory.LEAST_WEIGHT))
    ids = [(await mine.put(b"x")).id for _ in range(20)]
    await mine.delete(ids.pop(3))
    await testbed.core.stop()
    await testbed.add_core()
    assert [entry.id for entry in await mine.list()] == ids[::-1]
    await mine.put(b"x")
    with pytest.raises(toolbus.ArtifactQuotaExceeded):
        await mine.put(b"x")


@pytest.mark.parametrize("order", [[WITHOUT_STORE, ["artifacts"]], [["artifacts"], WITHOUT_STORE]])
@pytest.mark.parametrize("store_bytes", [0, 28 * MIB])
async def test_on_a_small_server_a_full_store_leaves_the_journal_its_room(tmp_path, order, store_bytes):
    worker = toolbus.Worker("w")
    worker.add_tool(
        lambda input, ctx: 1, name="one", description="One.", effect="write", input_schema={"type": "object"}
    )
    async with AsyncExitStack() as stack:
        testbed = Testbed(stack.enter_context(LocalServer(tmp_path, max_file_store=32 * MIB)), stack)
        testbed.configure(store_bytes=store_bytes)
        for actors in order:
            await testbed.add_core(actors)
        await testbed.add_worker(worker)
        session = (await testbed.connect()).session("chat", principal="ann", tools=["one"])
        with pytest.raises(toolbus.ArtifactQuotaExceeded, match="store is full"):
            for _ in range(9):
                last = await session.artifacts.put(bytes(MIB))
        assert len(await session.artifacts.list()) == (3 if store_bytes else 7)
        assert (await session.call("one", {})).ok
        await session.artifacts.delete(last)
        await session.artifacts.put(bytes(MIB))


async def test_a_stream_that_is_full_to_the_last_byte_still_lets_an_artifact_go(testbed):
    mine = artifacts_of(await testbed.start())
    artifact = await mine.put(bytes(MIB))
    await fill_to_the_last_byte(testbed)
    await mine.delete(artifact)
    assert await no_chunks(testbed) and await is_empty(mine)


async def test_an_artifact_expires_in_a_stream_that_is_full_to_the_last_byte(testbed):
    mine = artifacts_of(await testbed.start(artifact_retention=2))
    await mine.put(bytes(MIB))
    await fill_to_the_last_byte(testbed)
    await until(partial(no_chunks, testbed))


async def test_a_smaller_store_size_never_drops_artifacts(testbed):
    mine = artifacts_of(await testbed.start())
    artifact = await mine.put(noise(2 * MIB))
    testbed.configure(artifact_store_bytes=MIB)
    with pytest.raises(ConfigError, match="TOOLBUS_ARTIFACT_STORE_BYTES"):
        await testbed.add_core(["artifacts"])
    assert await mine.get(artifact) == noise(2 * MIB)


async def test_an_upload_that_fails_or_is_cancelled_is_removed_at_once(testbed):
    mine = artifacts_of(await testbed.start())

    async def breaking(break_off):
        yield bytes(4 * CHUNK)
        assert await stored_chunks(testbed) and await is_empty(mine)
        break_off()
        await anyio.sleep_forever()

    with pytest.raises(ZeroDivisionError):
        await mine.put(breaking(lambda: 1 / 0))
    await until(partial(no_chunks, testbed))
    with anyio.CancelScope() as scope:
        await mine.put(breaking(scope.cancel))
    await until(partial(no_chunks, testbed))


@pytest.mark.parametrize("to_the_last_record", [False, True])
async def test_a_silent_upload_is_swept_away_and_its_sender_is_told(testbed, monkeypatch, to_the_last_record):
    if to_the_last_record:
        monkeypatch.setattr(sweeper, "REMOVALS_KEPT", 0.2)
    mine = artifacts_of(await testbed.start(upload_timeout=1))

    async def swept():
        async with jetstream(testbed.server.credentials("core")) as js:
            return (await js.stream_info(STREAM)).state.messages == (0 if to_the_last_record else 1)

    async def stalling():
        yield bytes(4 * CHUNK)
        await until(swept)
        yield bytes(CHUNK)

    with pytest.raises(toolbus.UploadExpired):
        await mine.put(stalling())


async def test_a_slow_upload_that_keeps_sending_outlasts_the_timeout(testbed):
    mine = artifacts_of(await testbed.start(upload_timeout=3))

    async def trickle():
        for _ in range(14):
            await anyio.sleep(0.35)
            yield bytes(CHUNK)

    assert (await mine.put(trickle())).size == 14 * CHUNK


def keeper():
    worker = toolbus.Worker("keeper")

    @worker.tool(effect="write")
    async def keep(id: str, ctx: toolbus.Context) -> None:
        """Store a file without returning its id."""
        await ctx.artifacts.put(b"produced")

    return worker


async def test_an_artifact_lives_as_long_as_a_call_that_stored_it_and_never_said_so(testbed):
    worker, stored = toolbus.Worker("bank"), []

    @worker.tool(effect="write")
    async def pay(ctx: toolbus.Context) -> None:
        """Store a receipt, and never report."""
        stored.append(await ctx.artifacts.put(b"receipt"))
        await anyio.sleep_forever()

    bus = await testbed.start(artifact_retention=0.2)
    part = await testbed.add_worker(worker, drain=0)
    session = bus.session("chat", principal="ann", tools=["pay"])
    await session.submit("pay")
    await until(lambda: stored)
    await part.stop()
    younger = await session.artifacts.put(b"younger")

    async def left_once_the_younger_has_gone():
        ids = [entry.id for entry in await session.artifacts.list()]
        return None if younger.id in ids else [ids]

    assert await until(left_once_the_younger_has_gone) == [[stored[0].id]]


async def test_an_artifact_expires_but_lives_as_long_as_a_call_that_names_it(testbed):
    bus = await testbed.start(keeper(), artifact_retention=3600)
    session, stranger = (bus.session("chat", principal=name, tools=["keep"]) for name in ("ann", "eve"))
    mine = session.artifacts
    named, unnamed = await mine.put(b"named"), await mine.put(b"unnamed")
    (await session.call("keep", {"id": named.id})).unwrap()
    (await stranger.call("keep", {"id": unnamed.id})).unwrap()
    with pytest.raises(toolbus.ArtifactInUse):
        await mine.delete(named)
    with pytest.raises(toolbus.Forbidden):
        await mine.delete(named, force=True)

    testbed.configure(artifact_retention=0.2)
    await testbed.add_core(["artifacts"])

    async def only_two_are_left():
        return len(await mine.list()) == 2

    await until(only_two_are_left)
    assert [await mine.get(entry) for entry in await mine.list()] == [b"produced", b"named"]
    await bus.artifacts.delete(named, force=True)

    await testbed.core.stop()
    testbed.configure(retention=0.2)
    await testbed.add_core()
    await until(partial(is_empty, mine))
    await until(partial(no_chunks, testbed))


async def test_nothing_is_removed_while_no_executor_answers(testbed):
    testbed.configure(artifact_retention=0.1, unavailable_after=3)
    await testbed.add_core(["artifacts"])
    mine = artifacts_of(await testbed.connect())
    artifact = await mine.put(b"x")
    with pytest.raises(toolbus.BusUnavailable):
        await mine.delete(artifact)
    assert await mine.get(artifact) == b"x"
    await testbed.add_core(["executor"])
    await until(partial(is_empty, mine))
