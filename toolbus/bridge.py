"""The bridge, which lets a model on the server drive the components of a page."""

from toolbus_bridge.actor import Bridge
from toolbus_bridge.catalog import Catalog
from toolbus_bridge.chat import Chat
from toolbus_bridge.client import BridgeClient, Update
from toolbus_bridge.errors import BridgeError, Incident, PageError
from toolbus_bridge.limits import Limits
from toolbus_bridge.messages import (
    Address,
    Call,
    Declined,
    Left,
    Manifest,
    ManifestComponent,
    ModelTool,
    Returned,
    Threw,
    TurnState,
    Waiting,
)
from toolbus_bridge.server import serve_http
from toolbus_bridge.tokens import Tokens
from toolbus_bridge.turn import Turn

__all__ = [
    "Address",
    "Bridge",
    "BridgeClient",
    "BridgeError",
    "Call",
    "Catalog",
    "Chat",
    "Declined",
    "Incident",
    "Left",
    "Limits",
    "Manifest",
    "ManifestComponent",
    "ModelTool",
    "PageError",
    "Returned",
    "Threw",
    "Tokens",
    "Turn",
    "TurnState",
    "Update",
    "Waiting",
    "serve_http",
]
