"""toolbus and the Model Context Protocol, in both directions."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

for module in ("mcp", "jsonc", "dotenv"):
    require(module, extra="mcp", package="mcp json-with-comments python-dotenv")

from toolbus.adapters.mcp.http import mcp_app, mcp_app_for_users
from toolbus.adapters.mcp.imported import mcp_worker
from toolbus.adapters.mcp.server import mcp_server
from toolbus.adapters.mcp.users import BridgeUsers, IssuerUsers, User, Users

__all__ = ["BridgeUsers", "IssuerUsers", "User", "Users", "mcp_app", "mcp_app_for_users", "mcp_server", "mcp_worker"]
