"""toolbus and the Model Context Protocol, in both directions."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

require("mcp", extra="mcp")

from toolbus.adapters.mcp.http import mcp_app
from toolbus.adapters.mcp.imported import mcp_worker
from toolbus.adapters.mcp.server import mcp_server

__all__ = ["mcp_app", "mcp_server", "mcp_worker"]
