"""A message bus for the tool calls and model calls of AI agents."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolbus.embedded import local as local
    from toolbus_actors.authorizer.function_policy import Ask as Ask
    from toolbus_actors.authorizer.function_policy import PolicyRequest as PolicyRequest
    from toolbus_actors.client.artifacts.store import Artifacts as Artifacts
    from toolbus_actors.client.bus import Bus as Bus
    from toolbus_actors.client.bus import connect as connect
    from toolbus_actors.client.caller import ProgressUpdate as ProgressUpdate
    from toolbus_actors.client.event import Event as Event
    from toolbus_actors.client.result import CallFailed as CallFailed
    from toolbus_actors.client.result import Result as Result
    from toolbus_actors.client.scope import ToolCall as ToolCall
    from toolbus_actors.client.scope import ToolRoute as ToolRoute
    from toolbus_actors.client.scope import ToolScope as ToolScope
    from toolbus_actors.client.session import Session as Session
    from toolbus_actors.worker.context import Context as Context
    from toolbus_actors.worker.models.model import Media as Media
    from toolbus_actors.worker.models.model import Model as Model
    from toolbus_actors.worker.models.model import ModelError as ModelError
    from toolbus_actors.worker.models.model import ModelOptions as ModelOptions
    from toolbus_actors.worker.models.model import ModelReply as ModelReply
    from toolbus_actors.worker.models.model import ModelRequest as ModelRequest
    from toolbus_actors.worker.models.model import Price as Price
    from toolbus_actors.worker.models.model import Span as Span
    from toolbus_actors.worker.tools.options import ToolOptions as ToolOptions
    from toolbus_actors.worker.worker import Worker as Worker
    from toolbus_contracts.artifacts import Artifact as Artifact
    from toolbus_contracts.artifacts import ArtifactDamaged as ArtifactDamaged
    from toolbus_contracts.artifacts import ArtifactId as ArtifactId
    from toolbus_contracts.artifacts import ArtifactInUse as ArtifactInUse
    from toolbus_contracts.artifacts import ArtifactNotFound as ArtifactNotFound
    from toolbus_contracts.artifacts import ArtifactQuotaExceeded as ArtifactQuotaExceeded
    from toolbus_contracts.artifacts import ArtifactTooLarge as ArtifactTooLarge
    from toolbus_contracts.artifacts import ImportFailed as ImportFailed
    from toolbus_contracts.artifacts import UploadExpired as UploadExpired
    from toolbus_contracts.calls import Provenance as Provenance
    from toolbus_contracts.errors import AlreadyDecided as AlreadyDecided
    from toolbus_contracts.errors import BusUnavailable as BusUnavailable
    from toolbus_contracts.errors import CallNotFound as CallNotFound
    from toolbus_contracts.errors import ConfigError as ConfigError
    from toolbus_contracts.errors import Failure as Failure
    from toolbus_contracts.errors import Forbidden as Forbidden
    from toolbus_contracts.errors import ModelSpecUnsupported as ModelSpecUnsupported
    from toolbus_contracts.errors import OutcomeUnknown as OutcomeUnknown
    from toolbus_contracts.errors import RequestRejected as RequestRejected
    from toolbus_contracts.errors import ToolbusError as ToolbusError
    from toolbus_contracts.errors import ToolError as ToolError
    from toolbus_contracts.errors import WrongState as WrongState
    from toolbus_contracts.settings import Settings as Settings
    from toolbus_contracts.tools import SESSION as SESSION
    from toolbus_contracts.tools import ToolSpec as ToolSpec

# Loaded on first use, so that the command line starts quickly.
_HOMES = {
    "toolbus.embedded": "local",
    "toolbus_actors.authorizer.function_policy": "Ask PolicyRequest",
    "toolbus_actors.client.artifacts.store": "Artifacts",
    "toolbus_actors.client.bus": "Bus connect",
    "toolbus_actors.client.caller": "ProgressUpdate",
    "toolbus_actors.client.event": "Event",
    "toolbus_actors.client.result": "CallFailed Result",
    "toolbus_actors.client.scope": "ToolCall ToolRoute ToolScope",
    "toolbus_actors.client.session": "Session",
    "toolbus_actors.worker.context": "Context",
    "toolbus_actors.worker.models.model": "Media Model ModelError ModelOptions ModelReply ModelRequest Price Span",
    "toolbus_actors.worker.tools.options": "ToolOptions",
    "toolbus_actors.worker.worker": "Worker",
    "toolbus_contracts.artifacts": "Artifact ArtifactDamaged ArtifactId ArtifactInUse ArtifactNotFound "
    "ArtifactQuotaExceeded ArtifactTooLarge ImportFailed UploadExpired",
    "toolbus_contracts.calls": "Provenance",
    "toolbus_contracts.errors": "AlreadyDecided BusUnavailable CallNotFound ConfigError Failure Forbidden "
    "ModelSpecUnsupported OutcomeUnknown RequestRejected ToolError ToolbusError "
    "WrongState",
    "toolbus_contracts.settings": "Settings",
    "toolbus_contracts.tools": "SESSION ToolSpec",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'toolbus' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})
