import os
import shlex

import pytest
from typer.testing import CliRunner

from toolbus.cli.init import app
from toolbus.deploy.binary import find_server
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.nodes import loopback_nodes
from toolbus.deploy.process import NatsProcess
from toolbus.deploy.tls import generate_certificates
from toolbus_contracts.errors import ConfigError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "toolbus-deployment"


def init(arguments=""):
    result = CliRunner().invoke(app, shlex.split(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_the_command_that_init_prints_starts_a_server(folder):
    said = init(f"--nodes 127.0.0.1:{loopback_nodes(1)[0].port} --tls --worker 'shop=lookup, refund'")
    deployment = Deployment.open(folder)
    assert {user.kind for user in deployment.plan.users} == {"app", "worker", "core", "bridge", "operator", "system"}
    assert deployment.users["shop"].tools == ("lookup", "refund")
    [config] = [shlex.split(line)[2] for line in said.splitlines() if line.startswith("  nats-server -c")]
    with NatsProcess(find_server(), config, folder / "log") as server:
        assert "TLS required" in server.log.read_text()
    assert not any(user.password in said for user in deployment.plan.users)


@pytest.mark.parametrize(
    ("nodes", "store_is_here", "stays"),
    [("nats.internal", False, True), ("nats.internal", True, False), ("127.0.0.1", False, False)],
)
def test_a_moved_folder_takes_the_stores_path_along_only_if_the_store_is_not_elsewhere(
    folder, nodes, store_is_here, stays
):
    old, new = folder / 'bü "s', folder / "new"
    init(f"--dir '{old}' --nodes {nodes}")
    if store_is_here:
        (old / "node1/store").mkdir()
    old.rename(new)
    for app_name in ("web", "admin"):
        assert "SIGHUP" in init(f"--dir {new} --app {app_name}")
        home = f"{folder}/b\\xc3\\xbc \\x22s" if stays else new
        assert f'store_dir: "{home}/node1/store"' in (new / "node1/nats.conf").read_text()


@pytest.mark.parametrize("nodes", ["a", "a,b,c"])
def test_the_certificates_paths_can_be_set_anew_if_the_store_does_not_depend_on_them(folder, nodes):
    old, new = folder / "old", folder / "new"
    init(f"--dir {old} --nodes {nodes} --store-dir /data")
    old.rename(new)
    assert "restart each" in init(f"--dir {new} --server-dir /etc/bus")
    with pytest.raises(ConfigError, match="absolute"):
        init(f"--dir {new} --server-dir here")
    init(f"--dir {new} --app web")
    config = (new / "node1/nats.conf").read_text()
    assert ('cert_file: "/etc/bus/node1/cert.pem"' in config, 'store_dir: "/data/node1"' in config) == (True, True)


def test_the_same_command_again_touches_no_file(folder):
    command = "--nodes a,b,c --listen 0.0.0.0 --server-dir /etc/bus --store-dir /data --max-store 2gb --worker w=t"
    init(command)
    before = files(folder)
    assert "unchanged" in init(command)
    assert files(folder) == before
    config = (folder / "node2/nats.conf").read_text()
    for line in ('"0.0.0.0:4222"', 'advertise: "b:6222"', '"/data/node2"', '"/etc/bus/node2/key.pem"', str(2 * 2**30)):
        assert line in config
    assert Deployment.open(folder).urls == ["tls://a:4222", "tls://b:4222", "tls://c:4222"]


def test_users_are_added_extended_and_removed_without_touching_the_others_credentials(folder):
    init("--app web --app old --worker shop=lookup")
    before = files(folder / "creds")
    said = init("--worker shop=refund --events shop=mail --approver admin --bridge gate@web=show_map --remove old")
    assert "SIGHUP" in said
    del before[folder / "creds/old.json"]
    assert before.items() <= files(folder / "creds").items()
    users = Deployment.open(folder).users
    assert (users["shop"].tools, users["shop"].events) == (("lookup", "refund"), ("mail",))
    assert (users["admin"].approver, users["gate"].app, "old" in users) == (True, "web", False)
    assert "restart" in init("--max-store 1GiB")


@pytest.mark.parametrize(("before", "after"), [(0o640, 0o640), (0o644, 0o600)])
def test_a_config_that_is_written_again_can_still_be_read_by_its_server(folder, before, after):
    init()
    config = folder / "node1/nats.conf"
    owner = (1234, 1235) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(config, *owner)
    config.chmod(before)
    assert "SIGHUP" in init("--remove operator")
    now = config.stat()
    assert (now.st_uid, now.st_gid, now.st_mode & 0o777) == (*owner, after)


def test_a_later_run_opens_no_unencrypted_port_unasked_and_revives_no_removed_worker(folder):
    init("--worker shop=pay")
    before = files(folder)
    for mistake, said in [("--listen 0.0.0.0", "unencrypted"), ("--remove shop --calls shop=pay", "not a worker")]:
        with pytest.raises(ConfigError, match=said):
            init(mistake)
    assert files(folder) == before
    assert "restart" in init("--listen 0.0.0.0 --no-tls")


def test_a_worker_is_granted_calls_and_an_approver_one_app(folder):
    init("--app web --worker shop=order --calls shop=charge --approver bot@web")
    said = init("--calls shop=ship")
    assert "calls: charge, ship" in said and "answers the approvals of web" in said
    assert '"toolbus.worker.shop.call.ship"' in (folder / "node1/nats.conf").read_text()
    bot = Deployment.open(folder).credentials("bot")
    assert (bot.app, bot.approves) == (None, "web")
    for mistake, said in [("--calls web=ship", "not a worker"), ("--approver bot@other", "answers for the app 'web'")]:
        with pytest.raises(ConfigError, match=said):
            init(mistake)


@pytest.mark.parametrize(
    ("arguments", "urls"),
    [
        ("", ["nats://127.0.0.1:4222"]),
        ("--nodes ::1", ["nats://[::1]:4222"]),
        (
            "--nodes localhost,LOCALHOST,[::1]:5000",
            ["nats://localhost:4222", "nats://localhost:4223", "nats://[::1]:5000"],
        ),
        ("--listen 0.0.0.0", ["tls://127.0.0.1:4222"]),
        ("--nodes bus.example", ["tls://bus.example:4222"]),
        ("--nodes bus.example --no-tls", ["nats://bus.example:4222"]),
    ],
)
def test_passwords_leave_the_machine_in_the_clear_only_on_request(folder, arguments, urls):
    init(arguments)
    assert Deployment.open(folder).urls == urls


def test_an_own_certificate_can_be_renewed_under_the_same_authority_only(folder, tmp_path):
    def use(ca, node):
        for name, content in (("ca", ca.encode()), ("cert", node.cert), ("key", node.key)):
            (tmp_path / name).write_bytes(content)
        return init("--tls-cert cert --tls-key key --tls-ca ca")

    ours, other = generate_certificates(["localhost"] * 2), generate_certificates(["localhost"])
    use(ours.ca, ours.nodes[0])
    assert "SIGHUP" in use(ours.ca, ours.nodes[1])
    with pytest.raises(ConfigError, match="do not trust"):
        use(other.ca, other.nodes[0])
    assert (folder / "node1/cert.pem").read_bytes() == ours.nodes[1].cert


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--worker shop", "lists no tools"),
        ("--worker shop=a.b", "name of a tool"),
        ("--app x --operator x", "is taken"),
        ("--events nobody=refund", "not a worker"),
        ("--nodes a,b", "odd number"),
        ("--nodes a:1,a:1,b", "used twice"),
        ("--nodes nats://a", "is not HOST"),
        ("--nodes 'a\"b'", "not a host name"),
        ("--nodes a:70000", "not a port"),
        ("--nodes 0.0.0.0", "listen address"),
        ("--max-store lots", "whole number"),
        ("--server-dir here", "absolute"),
        ("--tls-cert cert.pem", "together"),
        ("--remove web", "no deployment"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(folder, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        init(arguments)
    assert not folder.exists()


@pytest.mark.parametrize("arguments", ["--nodes b", "--tls", "--store-dir /data", "--max-store 1G --app core"])
def test_a_change_that_cannot_be_made_changes_nothing(folder, arguments):
    init()
    before = files(folder)
    with pytest.raises(ConfigError):
        init(f"--app new {arguments}")
    assert files(folder) == before


def test_passwords_are_not_written_among_other_files(folder, tmp_path):
    (tmp_path / "main.py").touch()
    with pytest.raises(ConfigError, match="holds other files"):
        init("--dir .")
