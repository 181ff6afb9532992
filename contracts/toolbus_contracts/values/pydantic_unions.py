"""Choosing the member of a recursive pydantic union before it is validated.

pydantic validates a value in full as each member. In a tree such as `And | Or | Leaf`, every level doubles the work.
"""

from typing import Any, NamedTuple

import msgspec
from pydantic_core import core_schema

Node = dict[str, Any]

# The choice that leaves it to pydantic. It shows in an error's path.
ANY_MEMBER = "<any member>"
_NO_OBJECT = {"none", "bool", "int", "float", "decimal", "str", "literal", "list", "tuple", "set", "date", "datetime"}


class _Member(NamedTuple):
    """What an object must be like to pass the input schema of one class."""

    label: str
    choice: Node
    # None if any name will do.
    names: frozenset[str] | None = None
    required: frozenset[str] = frozenset()
    tags: tuple[tuple[str, list[Any]], ...] = ()

    def may_be(self, value: dict[str, Any]) -> bool:
        if not self.required <= value.keys() or (self.names is not None and not self.names >= value.keys()):
            return False
        return all(name not in value or value[name] in allowed for name, allowed in self.tags)


def narrowed(definitions: dict[str, Node], node: Node, _config: Node) -> Node:
    """A union of defined classes, where an object that only one of them can take goes straight to that one."""
    if node["type"] != "union":
        return node
    choices = [each[0] if isinstance(each, tuple) else each for each in node["choices"]]
    if sum(choice["type"] == "definition-ref" for choice in choices) < 2:
        return node
    members = [_member(choice, definitions) for choice in choices if choice["type"] not in _NO_OBJECT]
    by_label = {member.label: member.choice for member in members}
    if len(by_label) < len(members):
        return node

    def choose(value: Any) -> str:
        fitting = [member.label for member in members if isinstance(value, dict) and member.may_be(value)]
        return fitting[0] if len(fitting) == 1 else ANY_MEMBER

    ref = node.pop("ref", None)
    return dict(core_schema.tagged_union_schema({**by_label, ANY_MEMBER: node}, choose, ref=ref))


def _member(choice: Node, definitions: dict[str, Node]) -> _Member:
    node = definitions[choice["schema_ref"]] if choice["type"] == "definition-ref" else choice
    label: str = node["type"]
    config: Node = {}
    while node["type"] in ("model", "dataclass", "function-before", "function-after", "function-wrap"):
        label, config = node["cls"].__name__ if "cls" in node else label, node.get("config", config)
        node = node["schema"]
    if node["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
        return _Member(label, choice)
    label, config = node["cls"].__name__ if "cls" in node else label, node.get("config", config)
    own = node["fields"] if isinstance(node["fields"], dict) else {each["name"]: each for each in node["fields"]}
    aliases = [field.get("validation_alias", name) for name, field in own.items()]
    if not all(isinstance(alias, str) for alias in aliases) or not config.get("validate_by_alias", True):
        return _Member(label, choice)
    required, tags = set(), []
    for name, field in zip(aliases, own.values(), strict=True):
        inner = field["schema"]
        if inner["type"] == "default":
            inner = inner["schema"]
        elif field.get("required", True) and field.get("init", True):
            required.add(name)
        if inner["type"] == "literal":
            tags.append((name, msgspec.to_builtins(inner["expected"])))
    is_open = (node.get("extra_behavior") or config.get("extra_fields_behavior")) == "allow"
    return _Member(label, choice, None if is_open else frozenset(aliases), frozenset(required), tuple(tags))
