"""What the bus knows about a tool."""

import hashlib
import string
from typing import Any, Literal

import msgspec

from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.wire import Part, Seconds, encode

Effect = Literal["read", "write", "destructive"]

# The lane of a tool whose calls line up within their session.
SESSION = "@session"


class ToolSpec(Part, frozen=True, kw_only=True):
    """One version of a tool. `lane` and `once` are templates over the input, such as `order:{order_id}`."""

    name: str
    description: str
    effect: Effect
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    idempotent: bool = False
    timeout: Seconds | None = None
    lane: str | None = None
    once: str | None = None
    # Models get something other than the output, so `output_schema` does not describe what they see.
    projected: bool = False

    @property
    def repeatable(self) -> bool:
        return self.effect == "read" or self.idempotent


def version_of(spec: ToolSpec) -> str:
    return hashlib.sha256(msgspec.json.encode(spec, order="deterministic")).hexdigest()[:16]


def template_fields(template: str) -> list[str]:
    """The fields that a template names, as dotted paths. Raises ValueError if it is malformed."""
    parts = list(string.Formatter().parse(template))
    if any(field == "" or form or conversion for _, field, form, conversion in parts):
        raise ValueError("each pair of braces must hold just the name of an input field")
    return [field for _, field, _, _ in parts if field]


def fill_template(template: str, arguments: dict[str, Any]) -> str:
    """The template's parts as a JSON list, so that no value can pass for a separator."""
    parts: list[str] = []
    for literal, field, _, _ in string.Formatter().parse(template):
        parts.append(literal)
        if field:
            value: Any = arguments
            for step in field.split("."):
                value = value.get(step) if isinstance(value, dict) else None
            if not isinstance(value, str | int | float) or len(str(value)) > 512:
                raise InputProblem(f"$.{field}: must be a number or a text of at most 512 characters.")
            parts.append(str(value))
    return encode(parts).decode()


def lane_of(spec: ToolSpec, arguments: dict[str, Any]) -> str | None:
    return spec.lane if spec.lane is None or spec.lane == SESSION else fill_template(spec.lane, arguments)
