import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import toolbus
from tests.kit import block_until
from tests.servers import oldest_server
from tests.toolbus.deploy.plain_nats import allowed, connect
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.local import LocalServer
from toolbus.deploy.process import NatsProcess
from toolbus_actors.runtime.credentials import load_credentials
from toolbus_contracts.errors import ConfigError

pytestmark = pytest.mark.anyio

OWNER = """
import os, signal, sys
from toolbus.deploy.local import LocalServer

with LocalServer(sys.argv[1]) as server:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A forked child that outlives the owner, as multiprocessing leaves them.
    if os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print(server.process.pid, flush=True)
    sys.stdin.read()
"""


@contextmanager
def owner(folder):
    command = [sys.executable, "-c", OWNER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        yield process, int(process.stdout.readline())


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


async def append(credentials):
    async with connect(credentials) as nc:
        await nc.jetstream(timeout=20).add_stream(name="s", subjects=["s"])
        return (await nc.jetstream(timeout=20).publish("s", b"x")).seq


@pytest.mark.parametrize("frozen", [False, True])
def test_no_process_is_left_when_the_owner_is_killed(tmp_path, frozen):
    with owner(tmp_path) as (process, server):
        watchdog = os.getpgid(server)
        assert is_alive(server) and is_alive(watchdog)
        if frozen:
            os.kill(server, signal.SIGSTOP)
        process.kill()
        block_until(lambda: not is_alive(server) and not is_alive(watchdog))


async def test_ctrl_c_leaves_the_server_up_for_the_owner_to_drain(tmp_path):
    with owner(tmp_path) as (process, server):
        assert os.getpgid(server) != process.pid
        os.killpg(process.pid, signal.SIGINT)
        assert await append(Deployment.open(tmp_path).credentials("dev-core")) == 1
    assert not is_alive(server)


async def test_a_restart_right_after_a_kill_keeps_data_port_and_credentials(tmp_path):
    with owner(tmp_path) as (process, _):
        before = load_credentials("core", creds=tmp_path / "creds/dev-core.json")
        assert await append(before) == 1
        process.kill()
        with LocalServer(tmp_path) as server:
            assert server.credentials("core") == before
            assert await append(before) == 2


async def test_a_moved_folder_whose_port_is_taken_keeps_its_data_on_a_new_port(tmp_path):
    with LocalServer(tmp_path / "a") as first:
        await append(first.credentials("core"))
    (tmp_path / "a").rename(tmp_path / "b")
    with (
        socket.create_server(("127.0.0.1", first.deployment.plan.nodes[0].port)),
        LocalServer(tmp_path / "b") as second,
    ):
        assert second.url != first.url
        assert await append(load_credentials("core", creds=tmp_path / "b/creds/dev-core.json")) == 2
    assert not (tmp_path / "a").exists()


def test_a_folder_has_one_owner(tmp_path, monkeypatch):
    monkeypatch.setattr("toolbus.deploy.local._LOCK_PATIENCE", 0.1)
    with LocalServer(tmp_path) as first:
        with pytest.raises(ConfigError, match="already running"), LocalServer(tmp_path):
            pass
        assert first.process.running


def test_development_never_takes_over_a_real_deployment(tmp_path):
    Deployment.create(tmp_path)
    with pytest.raises(ConfigError, match="toolbus init"), LocalServer(tmp_path):
        pass


async def test_development_credentials_are_found_by_role_and_kept_out_of_git(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLBUS_DIR", str(tmp_path))
    with LocalServer(tmp_path):
        async with connect(load_credentials("app")) as app, connect(load_credentials("worker")) as worker:
            for subject in ("app.default.call", "approver.default.request", "operator.dev.request"):
                assert await allowed(app, "publish", f"toolbus.{subject}")
            for subject in ("a.work", "b.register.refund", "c.listen.@all", "d.call.refund"):
                assert await allowed(worker, "publish", f"toolbus.worker.{subject}")
            assert await allowed(worker, "subscribe", "toolbus.inbox.worker.a.>")
            for nc in (app, worker):
                assert not await allowed(nc, "publish", "$JS.API.INFO")
    assert (tmp_path / ".gitignore").read_text() == "*\n"


async def test_the_server_outlives_the_thread_that_started_it_and_can_be_restarted(tmp_path, binary):
    deployment = Deployment.create(tmp_path)
    process = NatsProcess(binary, deployment.config_paths[0], tmp_path / "log")
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(process.start).result()
        assert await append(deployment.credentials("core")) == 1
        os.kill(process.pid, signal.SIGKILL)
        process.start()
        assert await append(deployment.credentials("core")) == 2
        watchdog = os.getpgid(process.pid)
        os.kill(process.pid, signal.SIGSTOP)
    finally:
        process.stop()
    assert not process.running and not is_alive(watchdog)


@pytest.mark.parametrize("port", ["port", "cluster_port"])
def test_a_port_in_use_is_named(tmp_path, run, port):
    deployment = Deployment.create(tmp_path, nodes=3)
    number = getattr(deployment.plan.nodes[0], port)
    with socket.create_server(("127.0.0.1", number)), pytest.raises(ConfigError, match=f"{number}.*already in use"):
        run(deployment)


def test_a_broken_config_is_named_at_start(tmp_path):
    with LocalServer(tmp_path) as server:
        server.process.config.write_text("no_such_option: 1\n")
        server.process.stop()
        with pytest.raises(ConfigError, match=r"did not start.*no_such_option"):
            server.process.start()


async def test_a_folder_made_with_2_10_keeps_its_calls_on_the_current_server(tmp_path, monkeypatch):
    worker, runs = toolbus.Worker("bank"), []

    @worker.tool(effect="write")
    async def pay() -> int:
        """Pay."""
        runs.append(1)
        return len(runs)

    for server, replayed in ((oldest_server(), False), (find_server(), True)):
        monkeypatch.setenv("TOOLBUS_NATS_SERVER", str(server.path))
        async with toolbus.local(worker, dir=tmp_path) as bus:
            result = await bus.session("chat", principal="ada", tools=["pay"]).call("pay", {}, key="once")
        assert (result.output, result.replayed) == (1, replayed)
        assert "Version:  {}.{}.{}".format(*server.version) in (tmp_path / "nats.log").read_text()
        shutil.rmtree(tmp_path / "index")
