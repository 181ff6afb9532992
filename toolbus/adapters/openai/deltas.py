"""Adding up the pieces of a streamed chat completion, fields that we do not know included.

The SDK's own accumulator raises on a list whose entries have no `index`, joins labels that a server repeats in each
piece, and makes one tool call out of two that share an index.
"""

import json
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

# Repeated in each piece. Any other text comes a bit at a time.
_LABELS = frozenset(("role", "type", "id", "format", "name", "model", "provider", "channel", "status", "phase"))
_IDENTITY = ("type", "index", "id")
_RUNNING_TEXTS = ("text", "thinking", "summary")


class _Pieces(list[str]):
    """A text that is still growing. Joining it at each piece would take quadratic time."""


def _merge(whole: Json, delta: Json) -> None:
    for name, value in delta.items():
        so_far = whole.get(name)
        if isinstance(value, str) and name not in _LABELS:
            whole[name] = pieces = so_far if isinstance(so_far, _Pieces) else _Pieces()
            pieces.append(value)
        elif isinstance(value, dict):
            whole[name] = inner = so_far if isinstance(so_far, dict) else {}
            _merge(inner, value)
        elif isinstance(value, list):
            whole[name] = entries = so_far if type(so_far) is list else []
            for entry in value:
                _merge_entry(entries, entry)
        elif value is not None and value != "":
            whole[name] = value


def _merge_entry(entries: list[Any], entry: Any) -> None:
    if not isinstance(entry, dict):
        entries.append(entry)
        return
    if not (entries and isinstance(entries[-1], dict) and _continues(entries[-1], entry)):
        entries.append({})
    _merge(entries[-1], entry)


def _continues(block: Json, entry: Json) -> bool:
    """Reasoning comes in pieces, and its signature last. An encrypted block or a citation comes whole."""
    if any(entry.get(label) is not None and block.get(label, entry[label]) != entry[label] for label in _IDENTITY):
        return False
    if any(entry.get(name) for name in _RUNNING_TEXTS):
        return not any(block.get("signature") or ())
    return "data" not in entry and any(name in block for name in _RUNNING_TEXTS)


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        # A character outside the basic plane may have been cut in two.
        return "".join(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {name: _joined(inner) for name, inner in value.items()}
    return [_joined(inner) for inner in value] if isinstance(value, list) else value


def _value(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None


@dataclass
class _StreamedCall:
    index: int | None
    id: str = ""
    name: str = ""
    pieces: _Pieces = field(default_factory=_Pieces)
    # Some providers attach a signature that the next request must carry.
    extra: Json = field(default_factory=dict)

    @property
    def arguments(self) -> str:
        return str(_joined(self.pieces))

    @property
    def is_whole(self) -> bool:
        last = next((piece for piece in reversed(self.pieces) if piece.strip()), "")
        return last.rstrip().endswith("}") and _value(self.arguments) is not None

    def goes_on_with(self, id: str, name: str, arguments: str) -> bool:
        if (id and self.id and id != self.id) or (name and self.name and name != self.name):
            return False
        starts_anew = arguments.lstrip().startswith("{") or bool(name and not arguments)
        return not (starts_anew and self.is_whole)

    def repeats(self, earlier: "_StreamedCall") -> bool:
        """Some servers send a call in pieces and then again whole, or close it with its name alone."""
        same_call = self.id == earlier.id if self.id else self.index == earlier.index
        if not same_call or self.name not in ("", earlier.name):
            return False
        if not self.name and _value(self.arguments) == {}:
            return True
        return not self.arguments or _value(self.arguments) == (_value(earlier.arguments) or {})

    def whole(self) -> Json:
        extra: Json = _joined(self.extra)
        if "custom" in extra:
            return extra | {"id": self.id, "type": "custom"}
        return extra | {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class StreamedChoice:
    """One choice of a completion, as far as it has come."""

    def __init__(self) -> None:
        self._fields: Json = {}
        self._logprobs: Json = {}
        self._message: Json = {}
        self._parts: list[Any] = []
        self._calls: list[_StreamedCall] = []

    def add(self, choice: Json) -> str:
        """Take in the next piece, and return the text that it adds."""
        # Some servers send a whole message where a delta belongs. Others repeat there what has come so far.
        message = choice.pop("message", None)
        delta = choice.pop("delta", None)
        if delta is None and not (self._parts or self._calls):
            delta = message
        _merge(self._logprobs, {"logprobs": choice.pop("logprobs", None)})
        self._fields |= {name: value for name, value in choice.items() if value}
        if not isinstance(delta, dict):
            return ""
        for position, piece in enumerate(_listed(delta.pop("tool_calls", None))):
            if isinstance(piece, dict):
                self._add_call(piece, position)
        content = _listed(delta.pop("content", None))
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        for part in parts:
            _merge_entry(self._parts, part)
        _merge(self._message, delta)
        return _text_of(parts)

    def _add_call(self, delta: Json, position: int) -> None:
        function = delta.pop("function", None) or {}
        index, id = delta.pop("index", None), str(delta.pop("id", None) or "")
        name, arguments = function.get("name") or "", function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments)
        # Two calls in one piece are two calls, even if nothing else tells them apart.
        index = position or None if index is None else index
        call = next((call for call in reversed(self._calls) if call.index == index), None)
        goes_on = call and not name and id in ("", call.id) and arguments.strip()
        if call and goes_on and len(call.pieces) <= 2 and _value(call.arguments) == {}:
            # Some servers open a call with an empty object, and send its real arguments after that.
            call.pieces.clear()
        if call is None or not call.goes_on_with(id, name, arguments):
            self._calls.append(call := _StreamedCall(index))
        call.id, call.name = call.id or id, call.name or name
        call.pieces += [arguments] if arguments else []
        _merge(call.extra, {"custom": delta.pop("custom", None)})
        call.extra |= {name: value for name, value in delta.items() if value is not None}

    def whole(self) -> Json:
        """Its message's `content` is the text. If other parts came too, all of them are in `content_parts`."""
        parts, calls = _joined(self._parts), self._calls
        message = {name: value for name, value in _joined(self._message).items() if value != ""} | {"role": "assistant"}
        if text := _text_of(parts):
            message["content"] = text
        if calls:
            distinct = [call for at, call in enumerate(calls) if not any(map(call.repeats, calls[:at]))]
            message["tool_calls"] = [call.whole() for call in distinct]
        others = {} if all(map(_is_text, parts)) else {"content_parts": parts}
        return {"index": 0, **self._fields, **_joined(self._logprobs), **others, "message": message}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type", "text") in ("text", "output_text")


def _text_of(parts: list[Any]) -> str:
    return "".join(text for part in parts if _is_text(part) and isinstance(text := part.get("text"), str))
