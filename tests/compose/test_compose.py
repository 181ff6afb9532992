import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import anyio
import anyio.to_thread
import httpx
import pytest

import toolbus
from tests.compose.stack import COMPOSE, NODES, ROOT, SERVICES, Stack, mounts
from toolbus.bridge import BridgeClient, Tokens


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with ExitStack() as cleanup:
        started = Stack(tmp_path_factory.mktemp("compose"), cleanup)
        started.up(worker=2)
        yield started


@pytest.fixture
async def backend(stack):
    creds = stack.volume("deployment") / "creds" / "backend.json"
    async with toolbus.connect(",".join(json.loads(creds.read_text())["urls"]), creds) as bus:
        yield bus


def test_ports_are_on_loopback_and_every_service_is_checked_and_not_root():
    for name, service in SERVICES.items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ())), name
        assert service["user"] == "10001:10001", name
        assert name == "init" or service["healthcheck"]["test"][0] == "CMD", name
    assert not {"ports", "container_name"} & SERVICES["worker"].keys()


def test_the_image_makes_every_mount_point_so_that_its_user_owns_the_volume():
    made = set(re.findall(r"(?<= )/[\w/]+", (ROOT / "Dockerfile").read_text().partition("install -d")[2]))
    used = {target for name in SERVICES for target, source in mounts(name).items() if source in COMPOSE["volumes"]}
    assert used == made


def test_each_service_can_read_only_its_own_password(stack):
    users = json.loads((stack.volume("deployment") / "deployment.json").read_text())["users"]
    expected = dict.fromkeys(["router", "authorizer", "executor", "artifacts"], "core")
    expected |= {"worker": "shop", "bridge": "bridge", "console": "operator"}
    assert expected.keys() == SERVICES.keys() - {"init", *NODES}
    for service, own in expected.items():
        files = [path for source in mounts(service).values() for path in stack.volume(source).rglob("*")]
        readable = b"".join(path.read_bytes() for path in files if path.is_file())
        assert [user["name"] for user in users if user["password"].encode() in readable] == [own]


def test_a_second_start_keeps_the_credentials(stack):
    def secrets():
        return {path: path.read_bytes() for path in (stack.folder / "volumes").glob("*-creds/*")}

    before = secrets()
    assert stack.run("init").returncode == 0
    assert len(before) == 5 and secrets() == before


@pytest.mark.parametrize("service", ["nats1", "router"])
def test_a_health_check_passes_when_docker_gives_the_container_a_proxy(stack, service):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {"PATH": path, "http_proxy": f"http://127.0.0.1:{refusing.getsockname()[1]}"}
        assert subprocess.run(stack.containers[service][0].health_check, env=env, timeout=60).returncode == 0


def test_the_documented_call_works_and_no_service_writes_outside_its_volumes(stack):
    called = stack.run("console", "toolbus", "call", "lookup_order", '{"order_id": "A-1"}')
    assert called.returncode == 0, called.stdout + called.stderr
    for service in SERVICES:
        root = stack.folder / "containers" / service
        # Mount points are links, which os.walk does not enter.
        found = {Path(folder, name) for folder, folders, files in os.walk(root) for name in folders + files}
        points = [root / target[1:] for target in mounts(service)]
        assert found <= {path for point in points for path in (point, *point.parents)}, service


def test_the_doctor_finds_the_deployment_safe(stack):
    checked = stack.run("router", "toolbus", "doctor")
    assert checked.returncode == 0, checked.stdout + checked.stderr


async def test_an_operator_who_is_added_as_the_docs_say_can_sign_in_without_a_restart(stack):
    *shell, script = SERVICES["init"]["command"]
    assert stack.run("init", *shell, script.replace("--app backend", "--app backend --operator grace")).returncode == 0
    for node in NODES:
        stack.containers[node][0].process.send_signal(signal.SIGHUP)
    grace = json.loads((stack.volume("deployment") / "creds" / "grace.json").read_text())
    form = {"name": "grace", "password": grace["password"]}
    async with httpx.AsyncClient(timeout=30, trust_env=False) as browser:
        with anyio.fail_after(60):
            while not (await browser.post(f"http://127.0.0.1:{stack.ports['8700']}/sign-in", data=form)).is_redirect:
                await anyio.sleep(0.1)
    # Each sign-in opens and closes a connection with TLS.
    assert "eof_received" not in stack.containers["console"][0].log.read_text()


async def test_a_refund_from_a_page_is_approved_in_the_console_and_read_by_the_backend(stack, backend):
    secret = (stack.volume("deployment") / "bridge-secret").read_text().strip()
    token = Tokens(secret).mint(principal="ada", chat="chat-1", may_call=True)
    manifest = {"version": "1", "components": [{"id": "orders", "tools": ["refund"]}]}
    async with BridgeClient(f"http://127.0.0.1:{stack.ports['8780']}", token) as page:
        (tool,) = await page.tools(manifest)
        call = await page.call(
            tool.name, {"order_id": "A-2", "amount_cents": 20_000}, turn="t", step=0, manifest=manifest
        )
    assert call.state == "awaiting-approval"

    operator = json.loads((stack.volume("console-creds") / "creds.json").read_text())
    address = f"http://127.0.0.1:{stack.ports['8700']}"
    async with httpx.AsyncClient(base_url=address, timeout=30, trust_env=False) as browser:
        welcome = await browser.post("/sign-in", data={"name": operator["user"], "password": operator["password"]})
        browser.base_url = address + welcome.headers["location"]
        form_token = re.search(r'name="token" value="([^"]+)"', (await browser.get("/approvals")).text)[1]
        await browser.post(f"/calls/{call.id}/approve", data={"token": form_token})
        assert (await backend.wait(call.id, 60)).output["amount_cents"] == 20_000
        assert (await browser.get("/workers")).text.count('<td class="name">shop</td>') == 2


async def test_an_artifact_comes_back_as_it_was_stored(backend):
    artifacts = backend.session("chat-2", principal="ada", tools=[]).artifacts
    assert await artifacts.get(await artifacts.put(b"receipt", "text/plain")) == b"receipt"


async def test_a_key_still_replays_after_a_node_a_worker_and_the_leading_executor_are_killed(stack, backend):
    session = backend.session("chat-3", principal="ada", tools=["refund_order", "lookup_order"])
    refund = {"order_id": "A-1", "amount_cents": 500}
    first = await session.call("refund_order", refund, key="once")
    async with httpx.AsyncClient(timeout=30, trust_env=False) as prometheus:
        pages = [(await prometheus.get(f"{each.monitor}/metrics")).text for each in stack.containers["executor"]]
    # Only the leader reports the bus, so a sum over both counts nothing twice.
    assert sorted(("toolbus_executor_leading 1.0" in page, "toolbus_queue_depth" in page) for page in pages) == [
        (False, False),
        (True, True),
    ]
    leader = stack.containers["executor"]["toolbus_queue_depth" in pages[1]]
    for container in (stack.containers["nats1"][0], stack.containers["worker"][0], leader):
        container.process.kill()
        await anyio.to_thread.run_sync(container.process.wait)

    again = await session.call("refund_order", refund, key="once")
    assert (again.replayed, again.output) == (True, first.unwrap())
    assert (await session.call("lookup_order", {"order_id": "A-1"})).output["refunded_cents"] == 500
