"""A NATS that toolbus did not configure, set up from what `toolbus permissions` prints."""

import json
import shutil

import pytest
from anyio.to_thread import run_sync
from msgspec.structs import replace
from typer.testing import CliRunner

import toolbus
from tests.kit import until
from tests.toolbus.cli.processes import Shell
from tests.toolbus.deploy import company
from toolbus.backups.archive import open_backup, write_backup
from toolbus.backups.restore import restore
from toolbus.cli.permissions import app
from toolbus.core import Core
from toolbus.deploy.process import NatsProcess
from toolbus_actors.runtime.credentials import load_credentials
from toolbus_actors.runtime.link import open_link

USERS = "--app web --approver desk --approver bot@web --operator ops --worker shop=refund --bridge gate@web=show_map"


def printed(*options):
    return CliRunner().invoke(app, [*USERS.split(), *options], catch_exceptions=False).stdout


def shop(runs):
    worker = toolbus.Worker("shop")

    @worker.tool(effect="destructive")
    async def refund(order: str) -> str:
        """Refund an order."""
        runs.append(order)
        return order

    return worker


async def make_a_refund(url, file, runs):
    """Uses an app's, an operator's and a worker's rights. `file` gives a user's credentials."""
    async with (
        shop(runs).serve(url, file("shop")),
        toolbus.connect(url, file("web")) as web,
        toolbus.connect(url, file("ops")) as ops,
    ):
        session = web.session("chat", principal="ada", tools=["refund"])
        result = await session.call("refund", {"order": "A-1"}, key="k")
        if not result.finished:
            await ops.approve(result.call_id, by="grace")
        assert (await web.wait(result.call_id)).output == "A-1"
        receipt = await session.artifacts.put(b"receipt", media_type="text/plain")
        assert await session.artifacts.get(receipt.id) == b"receipt"


@pytest.mark.logs_error("Permissions Violation for Subscription")
async def test_a_bus_runs_in_operator_mode_on_plain_creds_files(tmp_path, binary):
    config, url = company.operator_mode(tmp_path, json.loads(printed("--format", "json")))
    with NatsProcess(binary, config, tmp_path / "log") as server:
        credentials, runs = load_credentials("core", url, tmp_path / "core.creds"), []
        async with Core(credentials, toolbus.Settings(), tmp_path, must_flush=True).serve():
            await make_a_refund(url, lambda name: tmp_path / f"{name}.creds", runs)
            # Each new connection signs a new nonce.
            server.kill()
            await run_sync(server.start)
            await make_a_refund(url, lambda name: tmp_path / f"{name}.creds", runs)
            posing = replace(load_credentials("app", url, tmp_path / "web.creds"), operator="ops")
            with pytest.raises(toolbus.Forbidden):
                async with toolbus.connect(creds=posing) as bus:
                    await bus.calls()
        assert runs == ["A-1"]


async def test_a_bus_runs_on_nkeys_in_an_account_with_no_system_rights_once_told_that_it_flushes(tmp_path, binary):
    config, url = company.with_nkeys(tmp_path, printed())
    credentials, runs = load_credentials("core", creds=tmp_path / "core.json"), []
    trusting = toolbus.Settings(trust_flushing=True)
    with NatsProcess(binary, config, tmp_path / "log"):
        with pytest.raises(toolbus.ConfigError, match="TOOLBUS_TRUST_FLUSHING"):
            await Core(credentials, toolbus.Settings(), tmp_path, must_flush=True).run()
        async with open_link(credentials, "test") as link:
            async with Core(credentials, trusting, tmp_path, must_flush=True).serve():
                await make_a_refund(url, lambda name: tmp_path / f"{name}.json", runs)
                async with shop(runs).serve(creds=tmp_path / "shop.json"):
                    shell = Shell(tmp_path, TOOLBUS_TRUST_FLUSHING="true")
                    said = await run_sync(shell.run, "doctor", "--creds", "core.json", "--user", "web.json")
                assert "taken on trust" in said.stdout and "web cannot reach JetStream" in said.stdout
                await write_backup(link, tmp_path / "backup.zip")
            with open_backup(tmp_path / "backup.zip") as backup:
                await restore(link, backup, trusting, replace=True)
        async with Core(credentials, trusting, tmp_path, must_flush=True).serve():
            await make_a_refund(url, lambda name: tmp_path / f"{name}.json", runs)
    assert runs == ["A-1"]


def test_a_creds_file_has_the_role_that_its_permissions_give(tmp_path):
    listed = json.loads(printed("--format", "json"))
    company.operator_mode(tmp_path, listed)
    for user in listed:
        path = tmp_path / f"{user['name']}.creds"
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        found = load_credentials("app", "nats://127.0.0.1", path)
        assert found == type(found)(urls=["nats://127.0.0.1"], user=user["name"], key_file=str(path), **user["role"])


async def test_a_key_is_read_anew_for_each_connection_and_never_stands_in_for_a_password(tmp_path, binary):
    config, url = company.operator_mode(tmp_path, json.loads(printed("--format", "json")))
    (other := tmp_path / "other").mkdir()
    company.operator_mode(other, [{"name": "core", "publish": [">"], "subscribe": [">"]}])
    credentials = load_credentials("core", url, other / "core.creds")

    async def connect(credentials):
        async with open_link(credentials, "test", patience=0) as link:
            await until(lambda: link.connected)

    with NatsProcess(binary, config, tmp_path / "log"):
        with pytest.raises(toolbus.ConfigError, match=r"(?i)authorization"):
            await connect(credentials)
        shutil.copy(tmp_path / "core.creds", other)
        await connect(credentials)
        # The console checks what a visitor types in this way.
        with pytest.raises(toolbus.ConfigError, match=r"(?i)authorization"):
            await connect(replace(credentials, password="guess"))


@pytest.mark.parametrize(
    ("name", "url", "said"),
    [
        ("core.creds", None, "Set TOOLBUS_URL"),
        ("free.creds", "nats://127.0.0.1", "does not show its role"),
        ("seed.nk", "nats://127.0.0.1", "does not show its role"),
        ("missing.json", None, "Cannot read the key"),
        ("no-seed.json", None, "holds no NKey seed"),
        ("both.json", None, "either a password or a key_file"),
        ("neither.json", None, "either a password or a key_file"),
    ],
)
def test_a_file_that_cannot_be_used_to_log_in_says_why(tmp_path, name, url, said):
    company.operator_mode(
        tmp_path,
        [{"name": name, "publish": allow, "subscribe": allow} for name, allow in [("free", []), ("core", [">"])]],
    )
    (tmp_path / "seed.nk").write_text(company.Identity(company.nkeys.PREFIX_BYTE_USER).seed)
    logins = {
        "missing": {"key_file": "gone.nk"},
        "no-seed": {"key_file": "nats.conf"},
        "both": {"key_file": "seed.nk", "password": "x"},
        "neither": {},
    }
    for file, login in logins.items():
        (tmp_path / f"{file}.json").write_text(
            json.dumps({"urls": ["nats://127.0.0.1"], "user": "u", "app": "u"} | login)
        )
    with pytest.raises(toolbus.ConfigError, match=said):
        load_credentials("app", url, tmp_path / name)
