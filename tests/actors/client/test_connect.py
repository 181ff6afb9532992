import asyncio
import os
import socket

import anyio
import pytest
from anyio.to_thread import run_sync

import toolbus
from toolbus.deploy.local import LocalServer
from toolbus.testing import open_testbed
from toolbus_actors.runtime.credentials import Credentials


@pytest.fixture
def dead_url():
    """Bound, so that nothing else takes the port, but refusing."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"nats://127.0.0.1:{bound.getsockname()[1]}"


async def test_even_a_hurried_client_tries_every_node_before_it_gives_up(testbed, dead_url):
    credentials = testbed.server.credentials("app")
    # The order of the nodes is random.
    for _ in range(12):
        async with toolbus.connect(f"{dead_url},{testbed.server.url}", credentials, connect_within=0):
            pass
    with anyio.fail_after(8), pytest.raises(toolbus.BusUnavailable, match="Is the bus running"):
        async with toolbus.connect(dead_url, credentials, connect_within=0):
            pass


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"app": " default "}, "the app ' default '"),
        ({"app": "de.fault"}, "the app 'de.fault'"),
        ({"operator": "dev\n"}, "the operator 'dev"),
        ({"urls": []}, "list no URL"),
    ],
)
async def test_credentials_that_cannot_work_are_refused_before_connecting(dead_url, change, cause):
    credentials = Credentials(**{"urls": [dead_url], "user": "web", "password": "secret", "app": "default"} | change)
    with pytest.raises(toolbus.ConfigError, match=cause):
        async with toolbus.connect(creds=credentials):
            pass


async def test_a_bus_whose_block_or_loop_has_ended_says_so(testbed):
    async def enter():
        return await toolbus.connect().__aenter__()

    async with toolbus.connect() as bus:
        # No core runs, so this waits until the block ends.
        under_way = asyncio.create_task(bus.tools())
        with pytest.raises(toolbus.ConfigError, match="another event loop"):
            await run_sync(asyncio.run, bus.tools())
    with pytest.raises(toolbus.BusUnavailable, match="was closed"):
        await under_way
    for ended in bus, await run_sync(asyncio.run, enter()):
        session = ended.session("chat", principal="ann", tools=["pay"])
        for use in ended.status(), session.call("pay"), session.artifacts.put(b"x"):
            with pytest.raises(toolbus.ConfigError, match="This bus is closed"):
                await use


async def test_inside_a_testbed_connect_reaches_only_the_testbed(tmp_path, monkeypatch):
    worker = toolbus.Worker("nested")

    @worker.tool(effect="read")
    async def catalog() -> list[str]:
        """List the tools of the bus that `connect()` finds."""
        async with toolbus.connect() as found:
            return [tool.spec.name for tool in await found.tools()]

    monkeypatch.chdir(tmp_path)
    with LocalServer(".toolbus") as development:
        monkeypatch.setenv("TOOLBUS_URL", development.url)
        monkeypatch.setenv("TOOLBUS_CREDS", str(development.deployment.credentials_path("dev-app")))
        before = dict(os.environ)
        async with open_testbed(tmp_path / "testbed") as testbed:
            session = (await testbed.start(worker)).session("chat", principal="ann", tools=["catalog"])
            assert (await session.call("catalog")).unwrap() == ["catalog"]
        assert dict(os.environ) == before
