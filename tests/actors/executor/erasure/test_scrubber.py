"""Erased bytes leave the files. Records are compressed, so the search is also for the bytes that they are stored as."""

import os
import sqlite3
import subprocess
import zipfile
from contextlib import closing

import pytest

import toolbus
from tests.kit import until
from tests.promises.deployed import deploy
from tests.promises.harness import STORE, Shop, ending, noise, restart_core
from toolbus.backups.archive import write_backup
from toolbus_actors.executor.store.journal import STREAM, Journal
from toolbus_actors.runtime.jetstream import JetStream
from toolbus_actors.runtime.link import open_link

PIECE = 24


class Traces:
    """One principal's calls and artifacts, and pieces of all the forms in which they are stored."""

    def __init__(self):
        self.name, self.text, self.file = f"ann-{os.urandom(8).hex()}", os.urandom(500).hex(), os.urandom(600_000)
        self.pieces = {self.name.encode(), self.text[:PIECE].encode(), self.file[:PIECE], self.file[-PIECE:]}

    async def leave(self, bus, shop):
        session = bus.session(self.text[:50], principal=self.name, tools=shop.TOOLS, claims={"about": self.text})
        await (artifacts := session.artifacts).delete(await artifacts.put(self.file[::-1] + self.file[:100]))
        await artifacts.put(self.file)
        await session.call("erase", {"name": "parked", "note": self.text})
        await session.call("write", {self.text: 1})
        await session.call("write", {"name": self.text}, key="k")
        return session

    async def note_stored_forms(self, link, settings, indexes):
        journal = Journal(link, settings)
        async for commit, at in journal.read(*await journal.extent()):
            if self.text.encode() in commit:
                self._add((await JetStream(link, 60).get(STREAM, seq=at.sequence)).data)
        for index in indexes:
            with closing(sqlite3.connect(index)) as db:
                query = "SELECT body FROM parts JOIN calls USING (position) WHERE principal = ?"
                for (body,) in db.execute(query, (self.name,)):
                    self._add(body)

    def _add(self, stored):
        self.pieces.add(stored[len(stored) // 2 :][:PIECE])

    def are_in(self, data):
        return any(piece in data for piece in self.pieces)

    def files(self, folder):
        found = []
        for path in folder.rglob("*"):
            try:
                found += [str(path.relative_to(folder))] if path.is_file() and self.are_in(read(path)) else []
            except FileNotFoundError:
                continue
        return found


def read(path):
    """An index is read by another process: closing its file here would drop the locks that SQLite holds on it."""
    if ".sqlite" in path.name:
        return subprocess.run(["cat", path], capture_output=True, check=False).stdout
    return path.read_bytes()


@pytest.mark.parametrize("store_bytes", [0, STORE], ids=["default store", "smallest store"])
async def test_after_waiting_no_file_and_no_new_backup_holds_what_was_erased(testbed, tmp_path_factory, store_bytes):
    shop, traces = Shop(), Traces()
    bus = await testbed.start(shop.worker(), store_bytes=store_bytes)
    _standby, stopped = await testbed.add_core(), await testbed.add_core()
    bob = shop.session(bus, "other chat", "bob")
    before = [await bob.call("erase", {"name": "parked", "note": noise(100_000)}), await bob.call("made_up")]
    session = await traces.leave(bus, shop)
    before.append(await bob.call("write", {"name": "b"}, key="k"))
    his = await bob.artifacts.put(b"his")
    histories = [await bus.history(call.call_id) for call in before]
    await until(lambda: len({name[:7] for name in traces.files(testbed.folder) if name.startswith("index")}) == 3)
    await stopped.stop()
    async with open_link(testbed.server.credentials("core"), "reader") as link:
        await traces.note_stored_forms(link, testbed.settings, [testbed.folder / "index" / "0.sqlite"])
        assert all(any(part in name for name in traces.files(testbed.folder)) for part in (STREAM, "OBJ_", "index"))

        erasure = await bus.erase(principal=traces.name, by=traces.name, wait=True)
        assert (erasure.calls, erasure.artifacts) == (3, 1)
        assert traces.files(testbed.folder) == []
        journal = Journal(link, testbed.settings)
        assert not any([traces.are_in(commit) async for commit, _ in journal.read(*await journal.extent())])
        await write_backup(link, backup := tmp_path_factory.mktemp("backup") / "new.zip")
    with zipfile.ZipFile(backup) as archive:
        assert not any(traces.are_in(archive.read(name)) for name in archive.namelist())
    await _standby.stop()
    await restart_core(testbed, cold=True)
    assert [await bus.history(call.call_id) for call in before] == histories
    assert await bob.artifacts.get(his) == b"his"
    assert (await bob.call("write", {"name": "b"}, key="k")).replayed
    assert ending(await session.call("write", {"name": traces.text}, key="k"))[1] == "result-gone"


async def test_without_waiting_the_bytes_leave_in_time_also_under_a_new_leader(testbed):
    shop, traces = Shop(), Traces()
    bus = await testbed.start(shop.worker())
    await traces.leave(bus, shop)
    await bus.calls()
    async with open_link(testbed.server.credentials("core"), "reader") as link:
        await traces.note_stored_forms(link, testbed.settings, [testbed.folder / "index" / "0.sqlite"])
    await bus.erase(principal=traces.name, by="ops")
    assert traces.files(testbed.folder)
    await restart_core(testbed, cold=True, erase_within=0.1)
    await until(lambda: not traces.files(testbed.folder))


async def test_on_three_nodes_the_bytes_also_leave_the_raft_logs(tmp_path):
    shop, traces = Shop(), Traces()
    worker = f"shop={','.join(Shop.TOOLS)}"
    async with deploy(tmp_path / "bus", "--app", "backend", "--worker", worker, nodes=3) as deployed:
        await deployed.add_core()
        await deployed.add_worker(shop.worker())
        await traces.leave(bus := await deployed.connect("backend"), shop)
        await bus.calls()
        async with open_link(deployed.credentials("core"), "reader") as link:
            await traces.note_stored_forms(link, toolbus.Settings(), [deployed.folder / "index" / "0.sqlite"])
        assert any("_js_" in name for name in traces.files(deployed.folder))
        await bus.erase(principal=traces.name, by="ops", wait=True)
        assert traces.files(deployed.folder) == []
