import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import anyio
import nats.errors
import nats.js.errors
import pytest
from msgspec.structs import replace

import toolbus
from tests.deployments import add_app, add_bridge, add_operator, add_worker, reload_server
from tests.kit import until
from tests.servers import oldest_server
from tests.toolbus.deploy.plain_nats import allowed, checked, connect, retrying, settle
from toolbus.core import Core
from toolbus.deploy.checks import server_problem
from toolbus.deploy.deployment import Deployment
from toolbus.deploy.process import NatsProcess
from toolbus.deploy.tls import OwnCertificate, generate_certificates
from toolbus_actors.runtime.credentials import load_credentials
from toolbus_actors.runtime.link import open_link
from toolbus_actors.runtime.servers import server_reports
from toolbus_contracts.errors import ConfigError

pytestmark = pytest.mark.anyio

NOT_YET = (nats.errors.TimeoutError, nats.js.errors.APIError, nats.js.errors.NoStreamResponseError, AssertionError)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def own_certificate(folder, host="127.0.0.1"):
    folder.mkdir()
    made = generate_certificates([host])
    own = OwnCertificate(folder / "cert.pem", folder / "key.pem", folder / "ca.pem")
    for path, content in zip(own, (*made.nodes[0], made.ca.encode()), strict=True):
        path.write_bytes(content)
    return own


def test_only_the_owner_can_read_a_deployment(tmp_path):
    deployment = Deployment.create(tmp_path / "d", tls=True)
    credentials = add_app(deployment, "web")
    for path in (deployment.folder, *deployment.folder.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path
    assert load_credentials("app", creds=deployment.credentials_path("web")) == credentials
    assert credentials.password not in repr(deployment.plan) + repr(deployment.users)


async def test_the_server_runs_with_the_promised_settings_in_a_folder_of_any_name(tmp_path, run):
    deployment = Deployment.create(tmp_path / "a \"b\" '$HOME' \\n #é\n}", max_file_store=10**8)
    run(deployment)
    async with open_link(deployment.credentials("core"), "test") as link:
        assert await server_problem(link) is None
        [report] = await server_reports(link)
    assert report["jetstream"]["config"]["store_dir"] == str(deployment.folder / "node1/store/jetstream")
    assert report["jetstream"]["config"]["max_storage"] == 10**8
    assert (report["ping_interval"], report["ping_max"]) == (5 * 10**9, 3)
    assert (report["host"], report["http_port"]) == ("127.0.0.1", 0)


async def test_a_server_that_does_not_flush_each_write_is_found_out(tmp_path, run):
    deployment = Deployment.create(tmp_path, flush=False)
    run(deployment)
    async with open_link(deployment.credentials("core"), "test") as link:
        assert "sync_interval: always" in await server_problem(link, trust_unknown=True)


async def test_a_server_that_hides_its_settings_passes_only_on_trust(tmp_path, run):
    deployment = Deployment.create(tmp_path)
    edit(deployment.config_paths[0], "PING.VARZ", "PING.IDZ")
    run(deployment)
    async with open_link(deployment.credentials("core"), "test") as link:
        assert "Cannot tell" in await server_problem(link)
        assert await server_problem(link, trust_unknown=True) is None


async def test_a_cluster_of_2_10_is_refused_and_a_single_server_is_not(tmp_path):
    for nodes in (1, 3):
        deployment = Deployment.create(tmp_path / str(nodes), nodes=nodes)
        core = Core(deployment.credentials("core"), toolbus.Settings(), tmp_path, ["router"], must_flush=True)
        with NatsProcess(oldest_server(), deployment.config_paths[0], tmp_path / "log"):
            refusal = pytest.raises(ConfigError, match="can lose acknowledged writes")
            with refusal if nodes > 1 else nullcontext():
                async with core.serve():
                    pass


async def test_one_old_node_among_current_ones_is_found(tmp_path, binary):
    deployment = Deployment.create(tmp_path, nodes=3)
    core = deployment.credentials("core")
    with ExitStack() as stack:
        for server, config in zip((binary, binary, oldest_server()), deployment.config_paths, strict=True):
            stack.enter_context(NatsProcess(server, config, config.with_name("log")))
        assert "2.10" in await until(lambda: checked(server_problem, replace(core, urls=core.urls[:1])))


async def test_a_reload_adds_extends_and_removes_users_and_keeps_the_rest_connected(tmp_path, run):
    deployment = Deployment.create(tmp_path)
    shop, old = add_worker(deployment, "shop", ["lookup"]), add_app(deployment, "old")
    [server] = run(deployment)
    async with connect(shop) as worker, connect(old) as removed, connect(deployment.credentials("core")) as core:
        assert not await allowed(worker, "publish", "toolbus.worker.shop.register.refund")
        later = Deployment.open(tmp_path)
        assert add_worker(later, "shop", ["refund"]) == shop
        new = add_app(later, "new")
        later.change_users(remove=["old"])
        reload_server(server)
        assert await allowed(worker, "publish", "toolbus.worker.shop.register.refund")
        assert await allowed(worker, "publish", "toolbus.worker.shop.register.lookup")
        async with connect(new) as nc:
            assert await allowed(nc, "publish", "toolbus.app.new.call")
        with anyio.fail_after(30):
            while removed.is_connected:
                await anyio.sleep(0.01)
        await settle(core)
        assert core.is_connected
    assert not later.credentials_path("old").exists()


async def test_three_nodes_with_tls_keep_a_stream_through_the_loss_of_one(tmp_path, run):
    deployment = Deployment.create(tmp_path, nodes=3, tls=True)
    servers = run(deployment)
    core = deployment.credentials("core")
    async with connect(replace(core, urls=core.urls[1:])) as nc:
        js = nc.jetstream(timeout=1)
        await retrying(lambda: js.add_stream(name="s", subjects=["s"], num_replicas=3), *NOT_YET)
        first = await retrying(lambda: js.publish("s", b"kept"), *NOT_YET)

        async def all_report():
            reports = await checked(server_reports, core)
            assert [report["cluster"]["tls_verify"] for report in reports] == [True] * 3

        await retrying(all_report, AssertionError)
        servers[0].kill()
        assert (await retrying(lambda: js.publish("s", b"later"), *NOT_YET)).seq > first.seq
        assert (await retrying(lambda: js.get_msg("s", first.seq), *NOT_YET)).data == b"kept"
        assert await checked(server_problem, core) is None


async def test_a_node_with_the_wrong_route_password_cannot_join(tmp_path, run):
    deployment = Deployment.create(tmp_path, nodes=3)
    edit(deployment.config_paths[2], deployment.plan.route_password, "wrong")
    servers = run(deployment)
    with anyio.fail_after(30):
        while "authentication error" not in servers[0].log.read_text():
            await anyio.sleep(0.02)
    system = deployment.credentials("system")
    reports = await checked(server_reports, replace(system, urls=system.urls[:1]))
    assert reports and "node3" not in [report["server_name"] for report in reports]


async def test_a_client_talks_only_to_a_server_that_its_authority_signed(tmp_path, run):
    deployment = Deployment.create(tmp_path / "d", tls=own_certificate(tmp_path / "own"))
    run(deployment)
    core = deployment.credentials("core")
    assert (await checked(server_reports, core))[0]["tls_required"]
    with pytest.raises(ssl.SSLCertVerificationError):
        async with connect(replace(core, tls_ca=generate_certificates([]).ca)):
            pass


def test_certificates_that_clients_would_refuse_are_refused_at_once(tmp_path):
    own, other = own_certificate(tmp_path / "own", "bus.example"), own_certificate(tmp_path / "other")
    for files, host, cause in [
        (own, "elsewhere.example", "Hostname mismatch"),
        (own._replace(key=other.key), "bus.example", "is not the key of"),
        (own._replace(ca=other.ca), "bus.example", "fails a check"),
        (own._replace(key=own.cert), "bus.example", "holds no private key"),
        (own._replace(ca=tmp_path / "missing"), "bus.example", "No such file"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Deployment.create(tmp_path / "d", nodes=[(host, 4222, 6222)], tls=files)
    assert not (tmp_path / "d").exists()


def test_an_authority_file_from_windows_that_also_holds_a_key_gives_only_its_certificate(tmp_path):
    own = own_certificate(tmp_path / "own")
    ca = own.ca.read_text()
    own.ca.write_text(ca + own.key.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Deployment.create(tmp_path / "d", nodes=3, tls=own).credentials("core").tls_ca == ca


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: add_app(d, "a.b"), "cannot be the name of an app"),
        (lambda d: add_app(d, "../x"), "cannot be the name of an app"),
        (lambda d: add_worker(d, "*", ["x"]), "cannot be the name of a worker"),
        (lambda d: add_worker(d, "w", [">"]), "cannot be the name of a tool"),
        (lambda d: add_worker(d, "w", "refund"), "as a list"),
        (lambda d: add_operator(d, "web"), "is taken by the app"),
        (lambda d: add_app(d, "WEB"), "is taken by the app"),
        (lambda d: add_app(d, "core"), "is taken by the core"),
        (lambda d: add_bridge(d, "gate", app="ops"), "an operator's name"),
        (lambda d: d.change_users(remove=["core"]), "cannot be removed"),
        (lambda d: d.change_users(remove=["nobody"]), "no user 'nobody'"),
        (lambda d: Deployment.create(d.folder), "already holds"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, change, cause):
    deployment = Deployment.create(tmp_path)
    add_app(deployment, "web")
    add_operator(deployment, "ops")
    before = deployment.plan
    with pytest.raises(ConfigError, match=cause):
        change(deployment)
    assert Deployment.open(tmp_path).plan == before


def test_users_added_at_the_same_time_are_all_kept(tmp_path):
    Deployment.create(tmp_path)
    names = [f"app{number}" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: add_app(Deployment.open(tmp_path), name), names))
    assert set(Deployment.open(tmp_path).users) == {"core", "system", *names}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "deployment.json").write_text(json.dumps({"format": 2, "novelty": True}))
    with pytest.raises(ConfigError, match="Upgrade toolbus"):
        Deployment.open(tmp_path)
