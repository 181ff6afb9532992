"""toolbus for pydantic-ai."""

# ruff: noqa: E402
from toolbus.adapters.extras import require

require("pydantic_ai", extra="pydantic-ai", package="pydantic-ai-slim")

from toolbus.adapters.pydantic_ai.agent_model import ToolbusModel
from toolbus.adapters.pydantic_ai.flow_tools import FlowToolset
from toolbus.adapters.pydantic_ai.models import language_model, vision_model
from toolbus.adapters.pydantic_ai.tools import ToolbusToolset

__all__ = ["FlowToolset", "ToolbusModel", "ToolbusToolset", "language_model", "vision_model"]
