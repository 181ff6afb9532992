"""What the bus knows about a tool."""

import hashlib
import string
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from toolbus_contracts.inputs import InputProblem
from toolbus_contracts.wire import Part, Seconds, encode

Effect = Literal["read", "write", "destructive"]

# The lane of a tool whose calls line up within their session.
SESSION = "@session"


MAX_RETRY_ATTEMPTS = 100


class RetrySpec(Part, frozen=True, kw_only=True):
    """A call runs up to `attempts` times. The pause between runs starts at `backoff`, and doubles to `max_backoff`."""

    attempts: Annotated[int, Meta(ge=1, le=MAX_RETRY_ATTEMPTS)]
    backoff: Annotated[float, Meta(ge=0)]
    max_backoff: Annotated[float, Meta(ge=0)]


class ToolSpec(Part, frozen=True, kw_only=True):
    """One version of a tool. `lane` and `once` are templates, such as `order:{order_id}` or `{ctx.principal}`."""

    name: str
    description: str
    effect: Effect
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    idempotent: bool = False
    timeout: Seconds | None = None
    lane: str | None = None
    once: str | None = None
    retry: RetrySpec | None = None
    # Models get something other than the output, so `output_schema` does not describe what they see.
    projected: bool = False
    # For a flow: the tools that it may call.
    calls: list[str] | None = None

    @property
    def repeatable(self) -> bool:
        """Whether running it twice is harmless: it is a read, or marked idempotent."""
        return self.effect == "read" or self.idempotent


class Sender(NamedTuple):
    """Whose call it is. A template names these as `ctx.principal`, `ctx.session` and `ctx.claims.NAME`."""

    principal: str
    session: str
    claims: dict[str, Any]


def version_of(spec: ToolSpec) -> str:
    return hashlib.sha256(msgspec.json.encode(spec, order="deterministic")).hexdigest()[:16]


def template_fields(template: str) -> list[str]:
    """The fields that a template names, as dotted paths. Raises ValueError if it is malformed."""
    parts = list(string.Formatter().parse(template))
    if any(field == "" or form or conversion for _, field, form, conversion in parts):
        raise ValueError("each pair of braces must hold just the name of an input field")
    return [field for _, field, _, _ in parts if field]


def names_sender(field: str) -> bool:
    """Whether a template's field comes from the sender, and not from the input."""
    return field in ("ctx.principal", "ctx.session") or field.startswith("ctx.claims.")


def fill_template(template: str, arguments: dict[str, Any], sender: Sender) -> str:
    """The template's parts as a JSON list, so that no value can pass for a separator. Raises InputProblem."""
    parts: list[str | list[str]] = []
    for literal, field, _, _ in string.Formatter().parse(template):
        parts.append(literal)
        if field == "ctx.session":
            # Two principals may each have a session of this name.
            parts.append([sender.principal, sender.session])
        elif field:
            parts.append(_text_of(field, arguments, sender))
    return encode(parts).decode()


def as_text(filled: str) -> str:
    """What `fill_template` gave, as a person writes it: `refund:A-2`. It is for lists, and may be ambiguous."""
    if not filled.startswith("["):
        return filled
    return "".join(part if isinstance(part, str) else part[-1] for part in msgspec.json.decode(filled))


def _text_of(field: str, arguments: dict[str, Any], sender: Sender) -> str:
    value: Any = {"ctx": sender._asdict()} if names_sender(field) else arguments
    for step in field.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    if not isinstance(value, str | int | float) or len(str(value)) > 512:
        what = f"The session's claim {field.removeprefix('ctx.claims.')!r}" if names_sender(field) else f"$.{field}:"
        raise InputProblem(f"{what} must be a number or a text of at most 512 characters.")
    # An input's numbers have one spelling by now. A claim's do not.
    return str(int(value) if names_sender(field) and isinstance(value, float) and value.is_integer() else value)


def lane_and_business_id(spec: ToolSpec, arguments: dict[str, Any], sender: Sender) -> tuple[str | None, str | None]:
    """The tool's `lane` and `once`, filled in for one call. Raises InputProblem."""
    lane = spec.lane if spec.lane is None or spec.lane == SESSION else fill_template(spec.lane, arguments, sender)
    return lane, fill_template(spec.once, arguments, sender) if spec.once else None
