"""Lost messages, and the deaths of store copies and servers."""

import itertools
import os
import random

import anyio
import pytest

import toolbus
from tests.actors.artifacts.support import (
    CHUNK,
    WITHOUT_STORE,
    artifacts_of,
    fill_to_the_last_byte,
    jetstream,
    no_chunks,
    noise,
    stored_chunks,
    toolbus_process,
)
from tests.kit import until
from tests.promises.deployed import deploy
from toolbus_actors.artifacts import bucket
from toolbus_actors.artifacts.record import BUCKET
from toolbus_actors.client.artifacts import transfer
from toolbus_actors.runtime.jetstream import TryAgain
from toolbus_actors.runtime.link import Exchange, open_link

DATA = noise(24 * CHUNK + 11)


async def interrupted(data, interrupt):
    yield data[: 9 * CHUNK]
    await interrupt()
    yield data[9 * CHUNK :]


async def read_interrupted(artifacts, artifact, interrupt):
    pieces = artifacts.stream(artifact)
    first = await anext(pieces)
    await interrupt()
    return first + b"".join([piece async for piece in pieces])


async def test_transfers_survive_lost_requests_and_answers_on_every_hop(testbed, monkeypatch):
    monkeypatch.setattr(bucket, "_PATIENCE", 0.2)
    mine = artifacts_of(await testbed.start())
    await testbed.add_core(["artifacts"])
    chance, lost = random.Random(1), []

    def lossy(method):
        def sometimes(exchange, *arguments):
            subject = arguments[0] if method.__name__ == "send" else exchange.subject
            if "artifacts" in subject and chance.random() < 0.06:
                lost.append(subject)
            else:
                method(exchange, *arguments)

        return sometimes

    monkeypatch.setattr(transfer, "_FIRST_WAIT", 0.1)
    monkeypatch.setattr(transfer, "_LONGEST_WAIT", 0.4)
    monkeypatch.setattr(Exchange, "send", lossy(Exchange.send))
    monkeypatch.setattr(Exchange, "deliver", lossy(Exchange.deliver))
    artifact = await mine.put(iter([DATA]))
    assert await mine.get(artifact) == DATA
    assert (len(await mine.list()), await stored_chunks(testbed)) == (1, 25)
    await mine.delete(artifact)
    assert len(lost) > 5


async def test_a_new_copy_of_the_store_reads_its_inventory_although_every_tenth_read_is_lost(testbed, monkeypatch):
    await testbed.add_core(WITHOUT_STORE)
    first = await testbed.add_core(["artifacts"])
    mine = artifacts_of(await testbed.connect())
    stored = {(await mine.put(b"%d" % number)).id for number in range(12)}
    await first.stop()
    reads, send = itertools.count(), Exchange.send

    def lose_some(exchange, subject, *rest):
        if not subject.endswith(f"MSG.GET.{bucket.STREAM}") or next(reads) % 10:
            send(exchange, subject, *rest)

    monkeypatch.setattr(bucket, "_PATIENCE", 0.1)
    monkeypatch.setattr(Exchange, "send", lose_some)
    await testbed.add_core(["artifacts"])
    with anyio.fail_after(20):
        assert {artifact.id for artifact in await mine.list()} == stored


async def test_a_transfer_goes_on_when_its_copy_of_the_store_is_killed(testbed):
    await testbed.add_core(WITHOUT_STORE)
    mine = artifacts_of(await testbed.connect())
    copies = []

    async with toolbus_process(os.environ | testbed.env, "serve", "artifacts") as process:

        async def kill():
            process.kill()
            copies.append(await testbed.add_core(["artifacts"]))

        artifact = await mine.put(interrupted(DATA, kill))

    async def replace_the_copy():
        await copies[0].stop()
        await testbed.add_core(["artifacts"])

    assert await read_interrupted(mine, artifact, replace_the_copy) == DATA
    async with jetstream(testbed.server.credentials("core")) as js:
        assert (await (await js.object_store(BUCKET)).get(artifact.id)).data == DATA


async def test_a_transfer_goes_on_when_the_server_is_killed_and_comes_back(testbed):
    mine = artifacts_of(await testbed.start())

    async def crash():
        testbed.server.process.kill()
        await anyio.to_thread.run_sync(testbed.server.process.start)

    artifact = await mine.put(interrupted(DATA, crash))
    assert await read_interrupted(mine, artifact, crash) == DATA


async def test_on_three_nodes_an_upload_outlives_the_node_that_leads_the_bucket(tmp_path):
    async with deploy(tmp_path / "bus", "--app", "shop", nodes=3) as deployed:
        await deployed.add_core()
        mine = artifacts_of(await deployed.connect("shop"))

        async def kill_the_leader():
            async with jetstream(deployed.credentials("core")) as js:
                info = await js.stream_info(bucket.STREAM)
            assert info.config.num_replicas == 3
            [leader] = [
                server
                for server, config in zip(deployed.servers, deployed.deployment.config_paths, strict=True)
                if info.cluster.leader.endswith(config.parent.name)
            ]
            leader.kill()

        assert await mine.get(await mine.put(interrupted(DATA, kill_the_leader))) == DATA


async def test_a_copy_appends_past_other_uploads_but_not_to_one_that_was_taken_over(testbed):
    await testbed.start()
    async with open_link(testbed.server.credentials("core"), "test") as link:
        first, second = bucket.Bucket(link), bucket.Bucket(link)

        async def append_three(after):
            for _ in range(3):
                after = await first.append_chunk("upload", b"x", after)
            return after

        end = await append_three(0)
        await second.append_chunk("another", b"x", 0)
        end = await append_three(end)
        await second.append_chunk("upload", b"x", end)
        with pytest.raises(TryAgain):
            await first.append_chunk("upload", b"x", end)
    assert await stored_chunks(testbed) == 8


async def test_a_removal_that_was_cut_short_is_completed(testbed, monkeypatch):
    mine = artifacts_of(await testbed.start(upload_timeout=4))
    artifact = await mine.put(b"x")

    async def fail(*_):
        raise TryAgain

    with monkeypatch.context() as broken:
        broken.setattr(bucket.Bucket, "purge_chunks", fail)
        await mine.delete(artifact)
        assert await stored_chunks(testbed) == 1
    await until(lambda: no_chunks(testbed))


@pytest.mark.parametrize("chunks_before", [8, 25])
async def test_an_upload_cannot_finish_after_half_a_removal_from_a_full_stream(testbed, monkeypatch, chunks_before):
    mine = artifacts_of(await testbed.start(upload_timeout=4))
    append, appended = bucket.Bucket.append_chunk, []

    class DiesAfterPurging(bucket.Bucket):
        async def purge_chunks(self, id):
            await super().purge_chunks(id)
            raise TryAgain

    async def append_and_remove(self, id, data, after):
        appended.append(await append(self, id, data, after))
        if len(appended) == chunks_before:
            await fill_to_the_last_byte(testbed)
            async with open_link(testbed.server.credentials("core"), "test") as link:
                with pytest.raises(TryAgain):
                    await DiesAfterPurging(link).remove(await self.record(id))
            async with jetstream(testbed.server.credentials("core")) as js:
                await js.update_stream((await js.stream_info(bucket.STREAM)).config, max_bytes=2 * len(DATA))
        return appended[-1]

    monkeypatch.setattr(bucket.Bucket, "append_chunk", append_and_remove)
    with pytest.raises(toolbus.UploadExpired):
        await mine.put(DATA)
    assert await mine.list() == []
    await until(lambda: no_chunks(testbed))


async def test_without_a_store_the_error_names_it(testbed):
    testbed.configure(unavailable_after=0.3)
    with pytest.raises(toolbus.BusUnavailable, match="artifact store"):
        await artifacts_of(await testbed.connect()).put(b"x")
