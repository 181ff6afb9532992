"""An MCP server such as users already have. It keeps what it did in the file NOTES."""

import os
import sys
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

server = MCPServer("notes")
reads = ToolAnnotations(read_only_hint=True)


def note(text):
    with Path(os.environ["NOTES"]).open("a") as file:
        print(text, file=file)


@server.tool(annotations=reads)
async def pid(ctx: Context) -> int:
    """The process id."""
    await ctx.report_progress(1, 2, "half")
    await anyio.sleep(0.05)
    return os.getpid()


@server.tool(name="add.note", annotations=ToolAnnotations(destructive_hint=False))
def add(text: str, then_crash: bool = False) -> str:
    """Add a note."""
    note(text)
    if then_crash:
        os._exit(1)
    return "added"


@server.tool(annotations=ToolAnnotations(title="No hints"))
def wipe() -> None:
    note("wipe")


@server.tool(annotations=reads)
def query(fail: bool) -> str:
    """Ask the database."""
    print("connecting to", sys.argv[1:], file=sys.stderr, flush=True)
    if fail:
        raise ToolError(f"cannot reach {sys.argv[1]}")
    return f"connected to {sys.argv[1]}"


@server.tool(annotations=reads)
def picture() -> Image:
    """A picture."""
    return Image(data=b"\x89PNG\r\n\x1a\n" + bytes(100_000), format="png")


if __name__ == "__main__":
    server.run()
