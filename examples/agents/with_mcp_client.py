"""An MCP client that sends one refund twice under one key. Start shop.py, then: python with_mcp_client.py"""

import os

import anyio
from mcp import Client, StdioServerParameters


async def main() -> None:
    where = {name: value for name, value in os.environ.items() if name.startswith("TOOLBUS_")}
    server = StdioServerParameters(command="toolbus", args=["mcp", "--tools", "look_up_order,refund_order"], env=where)
    async with Client(server) as client:
        for _ in range(2):
            result = await client.call_tool(
                "refund_order", {"order_id": "A-1", "amount_cents": 500}, meta={"toolbus/key": "ticket-42"}
            )
            print(result.content[0].text, result.meta["toolbus/call"])


anyio.run(main)
