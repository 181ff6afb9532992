import os
import shutil
import zipfile
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import anyio
import pytest
from anyio.to_thread import run_sync

import toolbus
from tests.deployments import add_app, add_worker
from tests.servers import oldest_server
from tests.toolbus.cli.processes import PATIENCE, Shell
from toolbus.backups import restore as restoring
from toolbus.backups.archive import open_backup, write_backup
from toolbus.core import Core
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.local import LocalServer
from toolbus.deploy.process import NatsProcess
from toolbus.jetstream import ARTIFACTS, own_streams
from toolbus.testing import open_testbed
from toolbus_actors.executor.store.journal import Journal
from toolbus_actors.runtime.link import open_link

RECEIPT = os.urandom(3_000_000)
UNFINISHED = ("running", "queued", "parked")


class Bank:
    """Its count of runs is the world outside the bus."""

    def __init__(self):
        self.runs = Counter()
        self.gate = anyio.Event()
        self.worker = toolbus.Worker("bank")

        async def pay(name: str, padding: str = "") -> str:
            """Pay someone."""
            self.runs[name] += 1
            if name == "running":
                await self.gate.wait()
            return name

        self.worker.tool(effect="write")(pay)
        self.worker.tool(effect="write", name="upsert", idempotent=True)(pay)


def session_of(bus):
    return bus.session("chat", principal="ada", tools=["pay", "upsert"])


def pay(bus, name):
    return session_of(bus).call("upsert" if name == "idempotent" else "pay", {"name": name}, key=name)


async def command(shell, method, *arguments, **options):
    return await run_sync(lambda: getattr(shell, method)(*arguments, **options))


@pytest.fixture(scope="module")
async def old(tmp_path_factory):
    """A bus that was backed up with calls in every state, and then ran them all."""
    shell, bank = Shell(tmp_path_factory.mktemp("backup")), Bank()
    async with open_testbed(shell.folder / ".toolbus") as testbed:
        bus = await testbed.start(bank.worker)
        session = session_of(bus)
        await pay(bus, "done")
        receipt = (await session.artifacts.put(RECEIPT, media_type="application/octet-stream")).id
        for _ in range(30):
            await session.call("pay", {"name": "large", "padding": os.urandom(200_000).hex()})
        ids = {"running": (await session.submit("pay", {"name": "running"}, key="running")).call_id}
        async for _ in bus.events(call_id=ids["running"], types=["call.running"]):
            break
        ids["queued"] = (await session.submit("pay", {"name": "queued"}, key="queued")).call_id
        ids["idempotent"] = (await session.submit("upsert", {"name": "idempotent"}, key="idempotent")).call_id
        ids["parked"] = (await session.call("pay", {"name": "parked"}, key="parked", needs_approval=True)).call_id
        await command(shell, "run", "backup", "backup.zip")
        assert "exists" in await command(shell, "error", "backup", "backup.zip")

        bank.gate.set()
        await bus.approve(ids["parked"], by="grace")
        assert all([(await bus.wait(each, PATIENCE)).ok for each in ids.values()])
        await pay(bus, "later")
        yield SimpleNamespace(
            shell=shell, bank=bank, testbed=testbed, bus=bus, ids=ids, receipt=receipt, file=shell.folder / "backup.zip"
        )


async def check_restored(bus, bank, old):
    assert await session_of(bus).artifacts.get(old.receipt) == RECEIPT
    before = bank.runs.copy()
    done = await pay(bus, "done")
    assert (done.output, done.replayed) == ("done", True)
    assert [(await pay(bus, name)).state for name in UNFINISHED] == ["unknown"] * 3
    error = (await pay(bus, "idempotent")).error
    assert (error.ran, error.retryable) == ("maybe", False)
    # It shares their lane, so any of them that was going to run has run by now.
    assert (await session_of(bus).call("pay", {"name": "new"})).ok
    assert bank.runs - before == {"new": 1}


async def test_a_restore_over_the_same_bus_replays_keys_and_runs_nothing_twice(old):
    shell, core = old.shell, old.testbed.folder / "creds/dev-core.json"
    assert old.file.stat().st_mode & 0o777 == 0o600
    assert "Stop every copy" in await command(shell, "error", "restore", old.file, "--replace", "--creds", core, code=6)
    await old.testbed.core.stop()
    assert "already holds calls" in await command(shell, "error", "restore", old.file, "--creds", core, code=6)
    resuming = ("restore", old.file, "--replace", "--resume", "--creds", core)
    assert "could run them again" in await command(shell, "error", *resuming, code=6)
    said = await command(shell, "run", "restore", old.file, "--replace", "--creds", core)
    assert "now unknown: 3" in said.stdout
    assert "toolbus calls --state paused" in said.stdout

    # The executor's index and the worker are those from before the restore.
    await old.testbed.add_core()
    await check_restored(old.bus, old.bank, old)
    with pytest.raises(toolbus.AlreadyDecided):
        await old.bus.approve(old.ids["parked"], by="grace")
    await old.bus.resolve(old.ids["queued"], state="succeeded", output="queued", by="grace")
    assert (await pay(old.bus, "queued")).output == "queued"
    assert not (await pay(old.bus, "later")).replayed


async def test_resume_lets_unfinished_calls_go_on_in_a_new_development_folder(old, tmp_path):
    await command(Shell(tmp_path), "run", "restore", old.file, "--resume")
    # No executor has run since, so it may be done again.
    await command(Shell(tmp_path), "run", "restore", old.file, "--resume", "--replace")
    bank = Bank()
    async with toolbus.local(bank.worker, dir=tmp_path / ".toolbus", lease=1) as bus:
        assert (await bus.wait(old.ids["queued"], PATIENCE)).ok
        assert (await pay(bus, "parked")).state == "awaiting-approval"
        assert (await pay(bus, "running")).state == "unknown" and not bank.runs["running"]


async def test_a_restore_that_is_cut_short_lets_no_executor_start_and_can_be_run_again(old, testbed, monkeypatch):
    async def die(_journal):
        raise KeyError

    with open_backup(old.file) as backup:
        async with open_link(testbed.server.credentials("core"), "test") as link:
            with monkeypatch.context() as patch, pytest.raises(KeyError):
                patch.setattr(restoring, "end_unfinished", die)
                await restoring.restore(link, backup, testbed.settings)
            with pytest.raises(toolbus.ConfigError, match="restore"):
                await testbed.add_core()
            await restoring.restore(link, backup, testbed.settings)
    bank = Bank()
    await check_restored(await testbed.start(bank.worker), bank, old)


async def test_a_backup_moves_to_three_smaller_nodes_and_outlasts_the_loss_of_one(old, tmp_path):
    deployment = Deployment.create(tmp_path / "cluster", nodes=3, max_file_store=1 << 30)
    app, worker = add_app(deployment, "default"), add_worker(deployment, "bank", ["*"])
    shell, bank = Shell(tmp_path, TOOLBUS_CREDS=str(deployment.credentials_path("core"))), Bank()
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(NatsProcess(find_server(), config, config.with_name("log")))
            for config in deployment.config_paths
        ]
        await command(shell, "run", "restore", old.file)
        # By each node's own files, at the moment at which the restore ends.
        for config in deployment.config_paths:
            held = sum(
                path.stat().st_size for path in config.parent.glob(f"store/*/TOOLBUS/streams/{ARTIFACTS}/msgs/*.blk")
            )
            assert held >= len(RECEIPT)
        await command(shell, "run", "backup", "again.zip")
        await command(shell, "run", "restore", "again.zip", "--replace")
        assert "has 3 replicas, all up to date" in (await command(shell, "run", "doctor", code=1)).stdout
        nodes[0].kill()
        async with (
            Core(deployment.credentials("core"), toolbus.Settings(), tmp_path).serve(),
            bank.worker.serve(creds=worker),
            toolbus.connect(creds=app) as bus,
        ):
            await check_restored(bus, bank, old)


async def test_a_backup_that_does_not_fit_is_refused_before_anything_is_erased(old, tmp_path):
    with LocalServer(tmp_path, max_file_store=20 << 20) as server, open_backup(old.file) as backup:
        async with open_link(server.credentials("core"), "test") as link:
            await Journal(link, toolbus.Settings()).open()
            with pytest.raises(toolbus.ConfigError, match="needs room for"):
                await restoring.restore(link, backup, toolbus.Settings(), replace=True)
            assert await own_streams(link)


async def test_a_backup_that_the_server_cannot_load_erases_nothing_and_an_older_one_loads_on_both(
    old, tmp_path, monkeypatch
):
    bank, settings, current = Bank(), toolbus.Settings(), find_server()

    async def restore(file):
        with LocalServer(tmp_path) as server, open_backup(file) as backup:
            async with open_link(server.credentials("core"), "test") as link:
                await restoring.restore(link, backup, settings, replace=True)

    async def paid_before():
        async with toolbus.local(bank.worker, dir=tmp_path) as bus:
            replayed = (await pay(bus, "on 2.10")).replayed
        shutil.rmtree(tmp_path / "index")
        return replayed

    monkeypatch.setenv("TOOLBUS_NATS_SERVER", str(oldest_server().path))
    assert not await paid_before()
    with pytest.raises(toolbus.ToolbusError, match=r"Nothing was erased.*2\.10.*made on 2\.1[5-9]"):
        await restore(old.file)
    assert await paid_before()

    with LocalServer(tmp_path) as server:
        async with open_link(server.credentials("core"), "test") as link:
            await write_backup(link, tmp_path / "2.10.zip")
    for binary in (oldest_server(), current):
        monkeypatch.setenv("TOOLBUS_NATS_SERVER", str(binary.path))
        await restore(tmp_path / "2.10.zip")
        assert await paid_before()


async def test_a_snapshot_that_was_cut_short_erases_nothing_on_a_server_with_no_room_to_spare(old, tmp_path):
    with zipfile.ZipFile(old.file) as source, zipfile.ZipFile(tmp_path / "cut.zip", "w") as cut:
        for name in source.namelist():
            cut.writestr(name, source.read(name)[: 2_000_000 if ARTIFACTS in name else None])
    with LocalServer(tmp_path, max_file_store=100 << 20) as server, open_backup(old.file) as backup:
        async with open_link(server.credentials("core"), "test") as link:

            async def streams():
                return [(info["config"], info["state"]) for info in (await own_streams(link)).values()]

            await restoring.restore(link, backup, toolbus.Settings())
            before = await streams()
            with (
                open_backup(tmp_path / "cut.zip") as bad,
                pytest.raises(toolbus.ToolbusError, match="Nothing was erased"),
            ):
                await restoring.restore(link, bad, toolbus.Settings(), replace=True)
            assert await streams() == before
            await restoring.restore(link, backup, toolbus.Settings(), replace=True)


async def test_a_damaged_or_newer_backup_is_refused(old, tmp_path):
    data, path = old.file.read_bytes(), tmp_path / "bad.zip"
    middle = len(data) // 2
    for bad, said in [(data[:middle], "cut short"), (data[:middle] + bytes(8) + data[middle + 8 :], "checksum")]:
        path.write_bytes(bad)
        with pytest.raises(toolbus.ConfigError, match=said), open_backup(path):
            pass
    with zipfile.ZipFile(old.file) as source, zipfile.ZipFile(path, "w") as newer:
        for name in source.namelist():
            newer.writestr(name, source.read(name).replace(b'"format": ', b'"format": 9'))
    with pytest.raises(toolbus.ConfigError, match="reads up to"), open_backup(path):
        pass
