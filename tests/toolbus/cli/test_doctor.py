"""`serve` and `doctor`, on deployments that `init` writes."""

import tempfile
import time
from pathlib import Path

import pytest

from tests.deployments import add_app, add_operator, add_worker
from tests.toolbus.cli.processes import Shell
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.process import NatsProcess
from toolbus.deploy.replicas import Replication, lacking_nodes
from toolbus.doctor import access, actors, servers
from toolbus.presence import skew


@pytest.fixture
def deployment(tmp_path):
    deployment = Deployment.create(tmp_path / "deployment")
    add_app(deployment, "web")
    add_operator(deployment, "ops")
    add_worker(deployment, "shop", ["*"])
    return deployment


@pytest.fixture
def shell(tmp_path, deployment):
    with Shell(tmp_path, TOOLBUS_CREDS=str(deployment.credentials_path("core"))) as shell:
        yield shell


def server(deployment):
    return NatsProcess(find_server(), deployment.config_paths[0], deployment.folder / "nats.log")


def problems(report):
    found = [each for each in report["findings"] if each["level"] == "problem"]
    assert all(each["advice"] for each in found) and report["healthy"] == (not found)
    return " ".join(each["found"] for each in found)


def test_doctor_passes_a_bus_only_while_every_actor_and_worker_is_up(shell, deployment):
    web = deployment.credentials_path("web")
    with server(deployment):
        assert shell.start("serve", "router", "executor").ready.startswith("ready: router, executor")
        assert "No authorizer actor" in problems(shell.json("doctor", code=1))
        shell.start("serve")
        worker = shell.start("worker", "shop.py", "--creds", deployment.credentials_path("shop"))
        said = shell.run("doctor").stdout
        assert "can serve calls safely" in said and "router x2" in said and "warning" not in said

        shell.run("call", "echo", "--creds", web)
        assert "--no-records" in shell.error("calls", "--json", "--creds", web, code=6)
        assert "the core's credentials" in shell.error("doctor", "--creds", web)

        shell.stop(worker)
        assert "No worker serves" in problems(shell.json("doctor", code=1))
        as_operator = ("--creds", deployment.credentials_path("ops"))
        assert "no tool named 'eco'" in shell.error("retire", "pay", "eco", *as_operator, code=6)
        shell.run("retire", "echo", "pay", "erase", "crash", "lose", "block", *as_operator)
        assert "toolbus retire --handler shop:audit" in shell.run("doctor").stdout
        assert "Retired the handler" in shell.run("retire", "--handler", "shop:audit", *as_operator).stderr


def test_a_server_that_does_not_flush_or_confine_its_users_is_found_out(shell, deployment):
    config = deployment.config_paths[0]
    text = config.read_text().replace('sync_interval: "always"', "")
    config.write_text(text.replace('"toolbus.app.web.>"', '">"'))
    deployment.credentials_path("ops").write_text("{")
    with server(deployment):
        assert "does not flush" in shell.error("serve")
        found = problems(report := shell.json("doctor", code=1))
    assert "ops.json is not a toolbus credentials file" in str(report)
    assert "power cut" in found and "web can use JetStream" in found and "shop can" not in found


def test_an_open_file_with_every_password_or_a_servers_key_is_found():
    # Not tmp_path, whose parents keep other users out.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        deployment = Deployment.create(folder, tls=True)
        opened = [Path(folder, name) for name in ("deployment.json", "node1/nats.conf", "node1/key.pem")]
        for path in (Path(folder), Path(folder, "node1"), *opened):
            path.chmod(0o755)
        [finding] = access.check_doors(deployment.credentials("core"), [], [deployment.credentials_path("core")])
    assert finding.found == f"Every user of this machine can read {', '.join(map(str, opened))}."


def test_a_slow_answer_is_not_taken_for_a_wrong_clock():
    now = time.time()
    assert skew(now + 8, now, now + 9) == 0
    assert actors.check_clocks({"a": skew(now + 3, now, now + 1)}).level == "warning"
    apart = actors.check_clocks({"a": skew(now - 3, now, now + 1), "b": 3})
    assert apart.level == "problem" and "b is 6.0 s ahead of that of a" in apart.found


@pytest.mark.parametrize(
    ("version", "alone", "in_a_cluster"),
    [
        ("2.9.10", "problem", "problem"),
        ("2.10.27", "warning", "problem"),
        ("2.11.14", "problem", "problem"),
        ("2.11.15", "warning", "problem"),
        ("2.12.5-RC.1", "problem", "problem"),
        ("2.12.6", "warning", "warning"),
        ("2.15.1", "ok", "ok"),
    ],
)
def test_a_server_version_is_judged(version, alone, in_a_cluster):
    levels = [
        each.level for clustered in (False, True) for each in servers.check_versions({version}, clustered=clustered)
    ]
    assert levels == [alone, in_a_cluster]


@pytest.mark.parametrize(
    ("replicas", "cluster", "replication", "used", "levels"),
    [
        (1, {"leader": "a"}, Replication([]), 1, ["problem", "ok"]),
        (3, {}, Replication([]), 1, ["problem", "ok"]),
        (3, {"leader": "a"}, Replication(["b"]), 75, ["warning", "warning"]),
        (3, {"leader": "a"}, Replication([], proven=False), 1, ["warning", "ok"]),
    ],
)
def test_a_stream_with_too_few_copies_or_little_room_is_found(replicas, cluster, replication, used, levels):
    config = {"num_replicas": replicas, "max_bytes": 100, "subjects": ["toolbus.core.journal"]}
    streams = {"TOOLBUS_JOURNAL": {"config": config, "cluster": cluster, "state": {"bytes": used}}}
    found = servers.check_streams(streams, {"TOOLBUS_JOURNAL": replication}, clustered=True)
    assert [each.level for each in found] == levels


def test_a_node_that_the_leader_calls_current_is_behind_if_it_holds_less():
    whole = {"last_seq": 9, "messages": 5}
    own = {"b": whole, "c": {"last_seq": 0, "messages": 0}, "d": whole | {"messages": 0}, "e": whole | {"last_seq": 10}}
    info = {"state": whole, "cluster": {"replicas": [{"name": name, "current": True} for name in "bcdef"]}}
    assert lacking_nodes(info, own) == ["c", "d", "f"]
