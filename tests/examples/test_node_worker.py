"""The worker in examples/node-worker, on a real bus. All that it says and hears must be as the AsyncAPI file has it."""

import json
import os
import re
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import jsonschema
import pytest
import yaml

from tests.actors.shop import outcome
from tests.kit import together, until
from tests.toolbus.deploy.plain_nats import connect, settle

ROOT = Path(__file__).parents[2]
CHANNELS = yaml.safe_load((ROOT / "contracts/asyncapi.yaml").read_text())["channels"]
KETTLE = {"item": "kettle"}

pytestmark = pytest.mark.skipif(not shutil.which("npm"), reason="Node and npm are not installed.")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node") / "example"
    shutil.copytree(ROOT / "examples/node-worker", folder, ignore=shutil.ignore_patterns("node_modules", ".toolbus"))
    subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder


@asynccontextmanager
async def running(example, testbed):
    env = os.environ | testbed.env
    async with await anyio.open_process(["node", "warehouse.js"], cwd=example, env=env, stderr=None) as process:
        try:
            assert await process.stdout.receive() == b"ready\n"
            yield process
        finally:
            if process.returncode is None:
                process.kill()


def session_of(bus):
    return bus.session("chat", principal="ann", tools=["await_stock", "move_stock"])


async def started(bus, at_least):
    pending = await session_of(bus).submit("await_stock", KETTLE | {"at_least": at_least})
    # Orders are obeyed in order, so the worker has that call once it has answered a later one.
    assert (await session_of(bus).call("await_stock", KETTLE | {"at_least": 0})).ok
    return pending.call_id


def described(subject, data):
    """The type of a message, once it has been checked against its channel and schema."""
    message = json.loads(data)
    channels = [
        channel
        for channel in CHANNELS.values()
        if re.fullmatch(re.sub(r"\\{\w+\\}", ".+", re.escape(channel["address"])), subject)
    ]
    assert any(message["type"] in channel["messages"] for channel in channels), (subject, message)
    schema = json.loads((ROOT / f"contracts/schemas/{message['type']}.json").read_text())
    jsonschema.Draft7Validator(schema).validate(message)
    return message["type"]


async def test_it_serves_calls_in_the_messages_that_the_asyncapi_file_describes(example, testbed):
    bus, heard = await testbed.start(), []
    session = session_of(bus)

    async def note(message):
        if message.data and not message.subject.startswith(("toolbus.core.", "toolbus.inbox.core.")):
            heard.append((message.subject, message.data))

    async with connect(testbed.server.credentials("core")) as listener:
        await listener.subscribe("toolbus.>", cb=note)
        await settle(listener)
        async with running(example, testbed) as process:
            taken = await together(*(session.call("move_stock", KETTLE | {"count": -3}, key="k") for _ in range(3)))
            assert [result.output for result in taken] == [{"left": 7}] * 3
            too_many = await session.call("move_stock", KETTLE | {"count": -8})
            assert outcome(too_many) == ("failed", "out-of-stock", "yes", False)
            assert (await session.call("move_stock", KETTLE | {"count": "all"})).error.code == "invalid-input"
            over = await session.call("move_stock", KETTLE | {"count": 0}, max_output_bytes=4)
            assert over.error.code == "output-too-large"
            await bus.cancel(await started(bus, 100))
            process.terminate()
            # It stops only once the cancelled read has ended.
            with anyio.fail_after(30):
                assert await process.wait() == 0
        assert (await bus.status()).workers == []
        await until(lambda: any(b'"Goodbye"' in data for _, data in heard))
    types = {described(*message) for message in heard}
    assert types >= {"Hello", "Welcome", "Register", "Report", "Orders", "CallRequest", "CallResult", "Event"}


async def test_it_keeps_a_running_call_through_a_change_of_executor(example, testbed):
    bus = await testbed.start()
    async with running(example, testbed):
        call_id = await started(bus, 11)
        await testbed.core.stop()
        await testbed.add_core()
        assert (await session_of(bus).call("move_stock", KETTLE | {"count": 1})).output == {"left": 11}
        result = await bus.wait(call_id)
    assert (result.output, result.attempts) == (11, 1)
