import json
import logging
import signal

import psutil
import pytest

from tests.kit import block_until
from tests.toolbus.cli.processes import PATIENCE, Shell, is_gone
from toolbus.cli.logs import TextFormatter


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path, TOOLBUS_LEASE="3") as shell:
        yield shell


def test_a_killed_dev_leaves_no_process_and_a_restart_keeps_its_port_and_keys(shell):
    dev = shell.start("dev")
    shell.start("worker", "shop.py")
    shell.run("call", "pay", '{"name": "ada"}', "--key", "k")
    children = psutil.Process(dev.pid).children(recursive=True)
    assert any("nats" in child.name() for child in children)
    dev.kill()
    block_until(lambda: all(map(is_gone, children)))
    again = shell.start("dev")
    assert again.ready.split()[1] == dev.ready.split()[1]
    assert shell.json("call", "pay", '{"name": "ada"}', "--key", "k")["replayed"] and shell.runs("ada") == 1
    children = psutil.Process(again.pid).children(recursive=True)
    again.send_signal(signal.SIGINT)
    assert again.wait(PATIENCE) == 0 and all(map(is_gone, children))


def test_dev_does_not_stay_up_without_its_server(shell):
    dev = shell.start("dev")
    next(child for child in psutil.Process(dev.pid).children() if "nats" in child.name()).kill()
    assert dev.wait(PATIENCE) == 1
    assert "nats-server has stopped" in dev.log.read_text().splitlines()[-1]
    assert "Is the bus running?" in shell.error("tools", code=3, TOOLBUS_UNAVAILABLE_AFTER="0.2")


def test_sigterm_finishes_running_calls_and_a_second_signal_does_not_wait(shell):
    shell.start("dev")
    worker = shell.start("worker", "shop.py")
    call = shell.spawn("call", "block", '{"name": "first"}', "--json")
    block_until(lambda: shell.runs("first"))
    worker.terminate()
    assert "first" in shell.run("calls", "--state", "running", "--json").stdout and worker.poll() is None
    (shell.folder / "first").touch()
    assert worker.wait(PATIENCE) == 0 and json.load(call.stdout)["state"] == "succeeded"

    worker = shell.start("worker", "shop:worker")
    call = shell.spawn("call", "block", '{"name": "second"}')
    block_until(lambda: shell.runs("second"))
    block_until(lambda: worker.terminate() or worker.poll() is not None)
    assert worker.returncode == 128 + signal.SIGTERM
    assert call.wait(PATIENCE) == 5


def test_a_worker_that_still_waits_for_the_bus_stops_at_the_first_signal(shell):
    shell.stop(shell.start("dev"))
    worker = shell.spawn("worker", "shop.py")
    block_until(lambda: "Still trying" in worker.log.read_text())
    shell.stop(worker)
    assert not worker.stdout.read()


def test_a_log_line_carries_no_control_code_and_cannot_forge_another():
    record = logging.makeLogRecord({"msg": "%s", "args": ("\x1b[2J\n2030-01-01 ERROR forged",)})
    first, second = TextFormatter().format(record).split("\n")
    assert first.isprintable() and second.startswith(" ")
