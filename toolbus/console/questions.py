"""A form for a flow's question, made from the JSON Schema of its answer. The bus checks the answer against that."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.inputs import InputProblem, parse_json

_MAX_FIELDS = 40
_MAX_CHOICES = 200
# References may go round in a circle.
_MAX_HOPS = 8

Kind = Literal["text", "integer", "number", "choice", "json"]
_KINDS: dict[str, Kind] = {"string": "text", "integer": "integer", "number": "number"}
_FORMATS = {"date": "As 2030-01-31.", "date-time": "As 2030-01-31T09:30:00Z.", "decimal": "As 12.50."}


@dataclass
class Field:
    """One control. `key` is the answer's property, or None if the control holds the whole answer."""

    name: str
    key: str | None
    label: str
    kind: Kind
    hint: str
    # For a choice: each value as JSON, and what it is shown as.
    choices: dict[str, str]
    # Left empty, it is null if `nullable`, but left out if `optional`.
    optional: bool
    nullable: bool

    def read(self, text: str) -> Any:
        """The value of what was typed."""
        if not text and self.nullable:
            return None
        if self.kind == "text":
            return text
        try:
            return parse_json(text.removeprefix("\ufeff").encode(), 100)
        except InputProblem as problem:
            cause = "write a number, such as 1250 or 12.5." if self.kind in ("integer", "number") else problem
            raise InputProblem(f"{self.label}: {cause}") from None


class Question:
    """An object gets a field for each property, and any other value one field. What has no control is typed as JSON."""

    def __init__(self, wait: WaitingFor) -> None:
        self.wait = wait
        self._schema = wait.schema or {}
        top, _ = self._plain(self._schema)
        properties = top.get("properties")
        if isinstance(properties, dict) and 0 < len(properties) <= _MAX_FIELDS:
            self.fields = [
                self._field(f"field-{number}", key, schema, optional=key not in top.get("required", ()))
                for number, (key, schema) in enumerate(properties.items())
            ]
        else:
            self.fields = [self._field("field-0", None, self._schema, optional=False)]

    def read(self, form: dict[str, str]) -> Any:
        """The answer that a filled form holds. Raises InputProblem."""
        given = [each for each in self.fields if each.name in form or not each.optional]
        values = {each.key: each.read(form.get(each.name, "")) for each in given}
        return values.get(None, values)

    def _field(self, name: str, key: str | None, schema: Any, *, optional: bool) -> Field:
        schema, nullable = self._plain(schema)
        values = [True, False] if schema.get("type") == "boolean" else schema.get("enum", [])
        choices = {json.dumps(each): _word_for(each) for each in values} if len(values) <= _MAX_CHOICES else {}
        kind = "choice" if choices else _KINDS.get(str(schema.get("type")), "json")
        # As a JSON number, a Decimal would be rounded to a double.
        if kind == "json" and schema.get("format") == "decimal" and "string" in schema.get("type", ()):
            kind = "text"
        hints = [
            str(schema.get("description", "")),
            {"integer": "A whole number.", "number": "A number."}.get(kind, ""),
            _FORMATS.get(str(schema.get("format")), ""),
            'As JSON, such as "text", 12 or ["a", "b"].' if kind == "json" else "",
            f"Left empty, it is {_word_for(schema['default'])}." if schema.get("default") not in (None, "") else "",
        ]
        label = "Answer" if key is None else key
        return Field(name, key, label, kind, " ".join(filter(None, hints)), choices, optional, nullable)

    def _plain(self, schema: Any) -> tuple[dict[str, Any], bool]:
        """The schema behind references and behind "this or null", and whether null is allowed."""
        nullable = False
        schema = dict(schema) if isinstance(schema, dict) else {}
        for _ in range(_MAX_HOPS):
            options = schema.get("anyOf", [])
            if "$ref" in schema:
                inner = self._schema.get("$defs", {}).get(str(schema.pop("$ref")).removeprefix("#/$defs/"))
            elif len(options) == 2 and {"type": "null"} in options:
                inner, nullable = options[1 - schema.pop("anyOf").index({"type": "null"})], True
            else:
                break
            schema = (inner if isinstance(inner, dict) else {}) | schema
        return schema, nullable


def _word_for(value: Any) -> str:
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
