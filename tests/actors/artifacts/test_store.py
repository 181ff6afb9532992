"""Putting and getting, and who may. One bus serves the whole module."""

import hashlib
import io
import itertools
import struct
import wave
import zipfile
import zlib

import anyio
import nats.js.errors
import pytest
from msgspec.structs import replace

import toolbus
from tests.actors.artifacts.support import CHUNK, artifacts_of, jetstream, noise
from tests.kit import until
from tests.promises.deployed import deploy
from toolbus_actors.artifacts.record import BUCKET, chunk_subject
from toolbus_actors.client.artifacts.source import sniff
from toolbus_actors.client.artifacts.store import Artifacts
from toolbus_actors.runtime.link import open_link
from toolbus_contracts import artifacts as messages
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected
from toolbus_contracts.errors import Forbidden, RequestRejected
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder, encode

SHOP = Peer("app", "shop")
_principals = (f"user-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
async def deployed(tmp_path_factory):
    users = ["--app", "shop", "--app", "other", "--operator", "ops", "--worker", "painter=paint"]
    async with deploy(tmp_path_factory.mktemp("bus") / "bus", *users) as deployed:
        await deployed.add_core()
        deployed.shop, deployed.other, deployed.ops = [await deployed.connect(n) for n in ("shop", "other", "ops")]
        yield deployed


@pytest.fixture
def principal():
    return next(_principals)


@pytest.fixture
def mine(deployed, principal):
    return artifacts_of(deployed.shop, principal)


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 15 * CHUNK + 7])
async def test_what_is_put_comes_back_with_its_size_and_digest(mine, size):
    data = noise(size)
    artifact = await mine.put(data, "Application/X-Noise; v=A")
    assert messages.ARTIFACT_ID.fullmatch(artifact.id)
    assert (artifact.size, artifact.sha256) == (size, hashlib.sha256(data).hexdigest())
    assert artifact.media_type == "application/x-noise; v=A"
    assert await mine.info(artifact.id) == artifact
    assert await mine.get(artifact.id) == data


async def test_every_kind_of_source_gives_the_same_bytes(mine, tmp_path):
    data = noise(2 * CHUNK + 1000)
    (path := tmp_path / "data.bin").write_bytes(data)

    def refilled(step):
        buffer = bytearray()
        for start in range(0, len(data), step):
            buffer[:] = data[start : start + step]
            yield buffer
            yield b""

    async def slowly(step):
        for piece in refilled(step):
            yield piece

    with path.open("rb") as file:
        sources = [bytearray(data), memoryview(data), path, file, io.BytesIO(data), [data[:5], data[5:]]]
        for source in [*sources, refilled(1000), slowly(1000), slowly(CHUNK), slowly(CHUNK + 9)]:
            assert await mine.get(await mine.put(source)) == data


async def test_one_artifact_can_be_streamed_into_many_others_at_once(mine):
    first = await mine.put(noise(5 * CHUNK))

    async def copy():
        assert (await mine.put(mine.stream(first))).sha256 == first.sha256

    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(copy)
    assert len(await mine.list()) == 11


async def test_text_is_never_taken_as_a_path_or_url(mine, tmp_path):
    (path := tmp_path / "secret").write_text("secret")
    with path.open() as text_file:
        for source in (str(path), "data:,x", text_file, [str(path)]):
            with pytest.raises(TypeError):
                await mine.put(source)
    assert await mine.list() == []


async def test_a_piece_that_is_none_is_refused_and_does_not_pass_for_the_end(mine):
    async def with_a_gap():
        for piece in (b"a", None, b"b"):
            yield piece

    with pytest.raises(TypeError, match="not NoneType"):
        await mine.put(with_a_gap())


@pytest.mark.parametrize("stated", ["", "png", "image/png\r\nX-Evil: 1", "a/b\n", "a/" + "b" * 300])
async def test_a_malformed_media_type_is_refused(mine, stated):
    with pytest.raises(ValueError, match="not a media type"):
        await mine.put(b"x", stated)


def _wav():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(noise(2000))
    return file.getvalue()


def _zip():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a")
    return file.getvalue()


PNG = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sIIBBBBB", 13, b"IHDR", 1, 1, 8, 2, 0, 0, 0)


@pytest.mark.parametrize(
    ("head", "name", "expected"),
    [
        (PNG, None, "image/png"),
        (PNG, "misnamed.JPG", "image/png"),
        (b"\xff\xd8\xff\xe0\x00\x10JFIF\x00" + bytes(20), None, "image/jpeg"),
        (b"RIFF\x24\x00\x00\x00WEBPVP8 " + bytes(20), None, "image/webp"),
        (b"GIF89a\x01\x00\x01\x00" + bytes(20), None, "image/gif"),
        (_wav(), None, "audio/wav"),
        (b"ID3\x04\x00\x00\x00\x00\x00\x00\xff\xfb" + bytes(40), None, "audio/mpeg"),
        (b"fLaC\x00\x00\x00\x22" + bytes(40), None, "audio/flac"),
        (b"%PDF-1.7\n1 0 obj", None, "application/pdf"),
        (_zip(), None, "application/zip"),
        (_zip(), "a.DOCX", "application/vnd.openxmlformats-officedocument.wordprocessingml.document"),
        (b"BMW sales rose.", None, "text/plain"),
        ("Grüße".encode(), None, "text/plain"),
        (b"\xef\xbb\xbfa,b\r\n1,2\r\n", "SALES.CSV", "text/csv"),
        ("a,b\r\n".encode("utf-16"), "sales.csv", "text/csv"),
        ("a,ü,c\r\n".encode("cp1252"), "sales.csv", "text/csv"),
        (b'{"a": 1}', "a.json", "application/json"),
        (b"\x01\x02\x03\x00" + zlib.compress(b"x")[2:], None, "application/octet-stream"),
        (b"", None, "application/octet-stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_bytes_decide_the_media_type(head, name, expected):
    assert sniff(head, name) == expected


async def test_a_put_without_a_media_type_is_sniffed(mine):
    assert (await mine.put(iter([PNG[:3], PNG[3:]]))).media_type == "image/png"


async def test_another_principal_or_app_is_told_what_a_missing_id_is_told(deployed, mine, principal):
    artifact = await mine.put(b"private")
    with pytest.raises(toolbus.ArtifactNotFound) as missing:
        await mine.get("art_" + "0" * 32)
    assert missing.value.code == "artifact-not-found"
    for stranger in (
        artifacts_of(deployed.shop, "eve"),
        artifacts_of(deployed.other, principal),
        deployed.other.artifacts,
    ):
        for attempt in stranger.get, stranger.info, stranger.delete:
            with pytest.raises(toolbus.ArtifactNotFound) as refused:
                await attempt(artifact.id)
            assert str(refused.value) == str(missing.value)
        assert await stranger.list(app="shop", principal=principal) == []
    assert await mine.get(artifact) == b"private"


@pytest.mark.parametrize("id", ["", "x" * 5000, "art_>", "../../etc/passwd", "https://example.invalid/a.png"])
async def test_text_that_is_no_id_is_not_found(mine, id):
    with pytest.raises(toolbus.ArtifactNotFound):
        await mine.get(id)


async def test_a_chunk_goes_only_to_its_owner(deployed, mine, principal):
    artifact = await mine.put(b"private")
    async with open_link(deployed.credentials("shop"), "test", [SHOP]) as link:
        for who, index, expected in (principal, 0, b"private"), ("eve", 0, b""), (principal, 1, b""):
            with link.exchange(SHOP) as exchange:
                request = messages.ReadChunk(principal=who, id=artifact.id, index=index)
                exchange.send(messages.subject(SHOP), encode(request))
                assert await exchange.receive(30) == expected


async def test_an_app_has_no_way_to_the_bucket_itself(deployed, mine):
    artifact = await mine.put(b"private")
    async with open_link(deployed.credentials("shop"), "test", [SHOP]) as link:
        for subject in f"$JS.API.DIRECT.GET.OBJ_{BUCKET}", chunk_subject(artifact.id):
            with link.exchange(SHOP) as exchange, pytest.raises(Forbidden):
                exchange.send(subject, b'{"seq":1}')
                await exchange.receive(30)


@pytest.mark.parametrize("data", [b"", b"{", b"\xff\n\xff", b'{"type":"DescribeArtifact","id":"a"}\nmore'])
async def test_a_malformed_request_is_rejected(deployed, data):
    async with open_link(deployed.credentials("shop"), "test", [SHOP]) as link:
        with link.exchange(SHOP) as exchange:
            exchange.send(messages.subject(SHOP), data)
            assert Decoder(Rejected)(await exchange.receive(30)).code == "bad-request"


async def test_an_upload_that_states_a_false_digest_is_not_stored(deployed, mine, principal):
    answers = Decoder(messages.UploadOpened | messages.ArtifactFound | Rejected)
    async with open_link(deployed.credentials("shop"), "test", [SHOP]) as link:
        request = messages.OpenUpload(principal=principal, upload="u")
        store = (await link.ask(SHOP, messages.subject(SHOP), request, answers, 30, 30)).store
        finish = messages.FinishUpload(principal=principal, upload="u", media_type="a/b", size=0, sha256="0" * 64)
        with pytest.raises(RequestRejected, match="SHA-256"):
            await link.ask(SHOP, messages.subject(SHOP, store), finish, answers, 30, 30)
    assert await mine.list() == []


async def test_a_worker_that_runs_no_call_reaches_nothing(deployed, mine, principal):
    artifact, peer = await mine.put(b"private"), Peer("worker", "painter")
    async with open_link(deployed.credentials("painter"), "test", [peer]) as link:
        for claim in {}, {"principal": principal}, {"run": "0000000000001aaaaaaaa.1"}:
            artifacts = Artifacts(link, peer, toolbus.Settings(), **claim)
            for attempt in artifacts.get(artifact.id), artifacts.put(b"x"), artifacts.list():
                with pytest.raises(Forbidden):
                    await attempt


async def test_stored_bytes_cannot_be_sent_to_a_worker_as_its_orders(deployed, mine, principal):
    worker, peer, heard = toolbus.Worker("painter"), Peer("worker", "painter"), []

    @worker.tool(effect="read")
    async def paint(id: str, ctx: toolbus.Context) -> str:
        """Ask for the same chunk at two addresses."""
        link, orders = ctx.artifacts._door.link, subjects.orders("painter", "0" * 16)
        await ctx.artifacts.get(id)
        request = messages.ReadChunk(run=ctx.artifacts._door.run, id=id, index=0)
        async with link.listen(orders, lambda *message: heard.append(message)):
            link.connection.post(messages.subject(peer), encode(request), orders)
            return (await ctx.artifacts.get(id)).decode()

    await deployed.add_worker(worker)
    session = deployed.shop.session("chat", principal=principal, tools=["paint"])
    assert (await session.call("paint", {"id": (await mine.put(b"orders")).id})).unwrap() == "orders"
    assert heard == []


async def test_an_operator_lists_reads_and_removes_any(deployed, mine, principal):
    ours, theirs = await mine.put(b"ours"), await artifacts_of(deployed.other, principal).put(b"theirs")
    operator = deployed.ops.artifacts
    listed = await operator.list(principal=principal)
    assert [(entry.id, entry.app) for entry in listed] == [(theirs.id, "other"), (ours.id, "shop")]
    assert [entry.id for entry in await operator.list(app="shop", principal=principal)] == [ours.id]
    assert await operator.get(theirs.id) == b"theirs"
    await operator.delete(ours.id)
    for attempt in mine.get, mine.delete:
        with pytest.raises(toolbus.ArtifactNotFound):
            await attempt(ours.id)
    with pytest.raises(RequestRejected, match=r"session\.artifacts"):
        await operator.put(b"whose?")


async def test_a_list_comes_in_pages_newest_first(mine):
    ids = [(await mine.put(b"%d" % number)).id for number in range(5)]
    first = await mine.list(limit=3)
    assert [entry.id for entry in first + await mine.list(before=first[-1].cursor)] == ids[::-1]


async def test_any_principal_can_own_an_artifact(deployed):
    odd = artifacts_of(deployed.shop, "a.b > *\r\n\x00😀" + "\x01" * 480)
    assert await odd.get(await odd.put(b"x")) == b"x"
    assert len(await odd.list()) == 1


async def test_a_standard_client_reads_the_bucket_and_sees_no_unfinished_upload(deployed, mine):
    data = noise(3 * CHUNK + 5)
    async with jetstream(deployed.credentials("core")) as js:
        bucket = await js.object_store(BUCKET)
        await mine.put(b"so that the list is not empty")
        before = len(await bucket.list(ignore_deletes=True))

        async def pieces():
            yield data[: 3 * CHUNK]
            assert len(await bucket.list(ignore_deletes=True)) == before
            yield data[3 * CHUNK :]

        artifact = await mine.put(pieces(), "a/b")
        found = await bucket.get(artifact.id)
        assert (found.data, found.info.headers) == (data, {"Content-Type": ["a/b"]})
        await mine.delete(artifact)
        with pytest.raises(nats.js.errors.ObjectNotFoundError):
            await bucket.get(artifact.id)


async def test_what_a_standard_client_does_to_the_bucket_does_no_harm(deployed, mine):
    kept, deleted = await mine.put(b"kept"), await mine.put(b"deleted")
    async with jetstream(deployed.credentials("core")) as js:
        bucket = await js.object_store(BUCKET)
        await bucket.put("foreign", b"x")
        await bucket.delete(deleted.id)
    assert [entry.id for entry in await mine.list()] == [kept.id]
    with pytest.raises(toolbus.ArtifactNotFound):
        await mine.get(deleted)


async def test_damaged_bytes_are_never_returned_whole(deployed, mine, tmp_path):
    artifact = await mine.put(noise(CHUNK + 4))
    async with jetstream(deployed.credentials("core")) as js:
        last = await js.get_last_msg(f"OBJ_{BUCKET}", chunk_subject(artifact.id))
        await js.delete_msg(f"OBJ_{BUCKET}", last.seq)
        await js.publish(chunk_subject(artifact.id), b"evil")
    received = []
    with pytest.raises(toolbus.ArtifactDamaged):
        async for piece in mine.stream(artifact.id):
            received.append(len(piece))
    assert received == [CHUNK]
    (target := tmp_path / "out").write_bytes(b"old")
    with pytest.raises(toolbus.ArtifactDamaged):
        await mine.download(artifact.id, target)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("out", b"old")]


async def test_an_artifact_that_misstates_its_bytes_is_not_read(mine):
    artifact = await mine.put(b"real")
    for lie in {"sha256": "0" * 64}, {"size": 1}:
        with pytest.raises(toolbus.ArtifactDamaged):
            await mine.get(replace(artifact, **lie))


async def test_a_download_keeps_the_mode_of_the_file_it_replaces_and_reports_progress(mine, tmp_path):
    data, sent, received = noise(3 * CHUNK), [], []
    (target := tmp_path / "out").touch(mode=0o600)
    await mine.download(await mine.put(data, on_progress=sent.append), target, on_progress=received.append)
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (data, 0o600)
    assert sent[0] < sent[-1] == len(data) and received == [CHUNK, 2 * CHUNK, 3 * CHUNK]


async def test_a_chunk_is_sent_without_the_next_and_a_source_is_read_at_most_two_windows_ahead(mine):
    sent, ahead = [], []

    async def source():
        yield bytes(CHUNK)
        await until(lambda: sent)
        for number in range(2, 61):
            ahead.append(number - len(sent))
            yield bytes(CHUNK)

    await mine.put(source(), on_progress=sent.append)
    assert sent == [number * CHUNK for number in range(1, 61)]
    assert max(ahead) <= 16


async def test_an_artifact_removed_while_it_is_read_is_not_found(mine):
    artifact = await mine.put(noise(6 * CHUNK))
    pieces = mine.stream(artifact)
    await anext(pieces)
    await mine.delete(artifact)
    with pytest.raises(toolbus.ArtifactNotFound):
        async for _ in pieces:
            pass


async def test_the_blocking_twin_refuses_to_stop_the_loop(mine):
    with pytest.raises(RuntimeError, match="await"):
        mine.blocking.put(b"x")
