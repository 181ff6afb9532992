"""The MCP server keeps definitions for a moment, and follows a deploy all the same."""

import toolbus
from tests.kit import until
from tests.toolbus.adapters.test_mcp_server import client_of


def version(description):
    worker = toolbus.Worker("shop")
    worker.add_tool(lambda *_: 1, name="count", description=description, effect="read", input_schema={"type": "object"})
    return worker


async def test_a_client_comes_to_see_a_new_version_of_a_tool(testbed):
    bus = await testbed.start()
    old = await testbed.add_worker(version("Old."))
    async with client_of(bus.session("chat", principal="ann", tools=["count"])) as client:

        async def is_described_as(text):
            return [tool.description for tool in (await client.list_tools()).tools] == [text]

        assert await is_described_as("Old.")
        await old.stop()
        await testbed.add_worker(version("New."))
        await until(lambda: is_described_as("New."))
