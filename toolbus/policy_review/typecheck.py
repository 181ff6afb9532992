"""Finding the parts of an expression that cannot work on the inputs that a schema describes.

The library's type checker knows the fields of protobuf messages only, so each object of the schema is declared as one.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, struct_pb2  # type: ignore[import-untyped]

from toolbus_contracts.expressions import library
from toolbus_contracts.expressions.expression import ARITHMETIC_HINT, Expression
from toolbus_contracts.schema.shapes import Shape

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "number": _Field.TYPE_DOUBLE,
    "integer": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
    "boolean": _Field.TYPE_BOOL,
}
_ANY = ".google.protobuf.Value"
_MAX_MESSAGES = 500
_FIELD_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NO_FIELD = re.compile(r"undefined field '(\w+)' not found in struct 'input\.(Object\d+)'")
_NO_OVERLOAD = re.compile(r"no matching overload for '(.+)' applied to '(.+)'")
_OPERATOR = re.compile(r"^_|_$|^@")


def type_problems(expression: Expression, input: Shape) -> tuple[list[str], set[str]]:
    """The operations that no input can pass, and the names of fields that it reads and the input cannot have."""
    messages = _Messages(input, set(re.findall(r"\w+", expression.source)))
    variables = {name: library.Type(kind) for name, kind in expression.variables.items()}
    env = library.environment(variables | {"input": library.Type("input.Object0")}, messages.pool())
    problems, missing = [], set()
    for where, what in library.complaints(env, expression.source):
        if field := _NO_FIELD.search(what):
            missing.add(field[1])
        # An object is really a map, and a field may be null, so the checker is too strict about those.
        elif (found := _NO_OVERLOAD.search(what)) and not re.search(r"input\.Object|null|error", found[2]):
            mixed = found[2] in ("(int, double)", "(double, int)") and found[1][1] in "+-*/"
            hint = f"; {ARITHMETIC_HINT}" if mixed else ""
            problems.append(f"{where}: `{_OPERATOR.sub('', found[1])}` does not take {found[2]}{hint}")
    return problems, missing


class _Messages:
    """A message for each object that the expression can reach, with those of its fields that the expression names."""

    def __init__(self, root: Shape, words: set[str]) -> None:
        self._words = sorted(filter(_FIELD_NAME.fullmatch, words))
        self._file = descriptor_pb2.FileDescriptorProto(name="input.proto", package="input", syntax="proto2")
        self._file.dependency.append(struct_pb2.DESCRIPTOR.name)
        self._shapes = [root]
        # The list grows as objects are met.
        for number, shape in enumerate(self._shapes):
            message = self._file.message_type.add(name=f"Object{number}")
            for index, name in enumerate(each for each in self._words if each in shape.names or not _closed(shape)):
                message.field.add(name=name, number=index + 1, json_name=f"f{index}", **self._field(shape.field(name)))

    def pool(self) -> Any:
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
        pool.Add(self._file)
        return pool

    def _field(self, shape: Shape) -> dict[str, Any]:
        label, kind = _Field.LABEL_OPTIONAL, _kind(shape)
        if kind == "array" and not shape.tuple_length:
            shape = shape.item(0)
            label, kind = _Field.LABEL_REPEATED, _kind(shape)
        if kind in _SCALARS:
            return {"label": label, "type": _SCALARS[kind]}
        name = _ANY
        if kind == "object" and shape.names and (shape in self._shapes or len(self._shapes) < _MAX_MESSAGES):
            if shape not in self._shapes:
                self._shapes.append(shape)
            name = f".input.Object{self._shapes.index(shape)}"
        return {"label": label, "type": _Field.TYPE_MESSAGE, "type_name": name}


def _kind(shape: Shape) -> str | None:
    """The one type that its values have, null aside."""
    types = shape.types - {"null"}
    if "number" in types:
        # A decimal that came as text has become a number by now.
        is_decimal = any(form.keywords.get("format") == "decimal" for form in shape.forms)
        types -= {"integer", "string"} if is_decimal else {"integer"}
    return types.pop() if len(types) == 1 else None


def _closed(shape: Shape) -> bool:
    """Whether it has no fields but those that it declares."""
    objects = [form.keywords for form in shape.forms if "properties" in form.keywords or "object" in form.types]
    return bool(objects) and all(
        each.get("additionalProperties") is False and "patternProperties" not in each for each in objects
    )
