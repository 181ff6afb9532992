"""Rewriting a schema into the form that the validator runs, with the same meaning.

Many schemas name no draft and use an older one's keywords, or have patterns in the looser syntax that browsers take.
What a tool publishes is never changed.
"""

import re
from typing import Any
from urllib.parse import quote

from toolbus_contracts.schema.graph import SchemaGraph

_KNOWN_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/(?:hyper-)?schema#?")
_DRAFT_3 = re.compile(r"https?://json-schema\.org/draft-03/(?:hyper-)?schema#?")
_DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
_DRAFT_6 = "http://json-schema.org/draft-06/schema#"
_ANCHOR = re.compile(r"[A-Za-z][-\w.]*", re.ASCII)
_IN_A_URI = "/?:@!$&'()*+,;=%~"
_PIECE = re.compile(
    r"""\\[pPu]\{[^{}]*\} | \\. | \[ (?: \\. | [^\]\\] )* \] | \{ (?: \d+ (?:,\d*)? | ,\d+ ) \} | [{}]""", re.X | re.S
)
_PIECE_OF_CLASS = re.compile(r"\\[pPu]\{[^{}]*\}|\\.|.", re.S)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")
_ESCAPES = frozenset("bBcdDfknpPrsStuvwWxAz0123456789" + r"\^$.|?*+()[]{}-/")


def runnable(schema: dict[str, Any]) -> dict[str, Any]:
    """Changes `schema` in place, and returns it. What is not valid in any draft stays as it is."""
    stated = schema.get("$schema", "")
    if not isinstance(stated, str):
        return schema
    draft, third = _KNOWN_DRAFT.fullmatch(stated), _DRAFT_3.fullmatch(stated)
    if draft:
        schema["$schema"] = stated.replace("hyper-", "")
    else:
        # Someone's own meta-schema cannot be fetched. Nearly all add only annotations to the newest draft.
        schema.pop("$schema", None)
    tuples = []
    # A place is changed before the walk goes into it.
    for place in SchemaGraph(schema).places():
        keywords = place.keywords
        if third:
            _from_draft_3(keywords)
        if not draft:
            _from_boolean_bounds(keywords)
        if not draft and not third:
            _from_id_with_fragment(keywords)
            tuples.append("prefixItems" if "prefixItems" in keywords else type(keywords.get("items")))
        for name in ("$ref", "$id"):
            if isinstance(keywords.get(name), str):
                keywords[name] = "#".join(quote(part, _IN_A_URI) for part in keywords[name].split("#", 1))
        if isinstance(keywords.get("pattern"), str):
            keywords["pattern"] = _strict(keywords["pattern"])
        if isinstance(by_pattern := keywords.get("patternProperties"), dict):
            keywords["patternProperties"] = {_strict(pattern): each for pattern, each in by_pattern.items()}
    if third:
        # The oldest draft whose keywords it now has. Like draft 3, it ignores what stands beside a `$ref`.
        schema["$schema"] = _DRAFT_6
    elif list in tuples and "prefixItems" not in tuples:
        schema["$schema"] = _DRAFT_2019
    return schema


def _from_boolean_bounds(keywords: dict[str, Any]) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)


def _from_id_with_fragment(keywords: dict[str, Any]) -> None:
    if isinstance(keywords.get("$id"), str) and "#" in keywords["$id"]:
        base, _, name = keywords.pop("$id").partition("#")
        if _ANCHOR.fullmatch(name):
            keywords["$anchor"] = name
        if base and not name.startswith("/"):
            keywords["$id"] = base


def _from_draft_3(keywords: dict[str, Any]) -> None:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    def either(types: Any) -> dict[str, Any]:
        return {"anyOf": [{} if each == "any" else {"type": each} if isinstance(each, str) else each for each in types]}

    properties = keywords.get("properties")
    keywords.pop("required", None)
    if isinstance(properties, dict):
        keywords["required"] = [
            name for name, each in properties.items() if isinstance(each, dict) and each.get("required")
        ]
    if "id" in keywords:
        keywords["$id"] = keywords.pop("id")
    if keywords.get("items") == []:
        keywords["items"] = keywords.pop("additionalItems", {})
    if "divisibleBy" in keywords:
        keywords["multipleOf"] = keywords.pop("divisibleBy")
    if "extends" in keywords:
        keywords["allOf"] = listed(keywords.pop("extends")) or [{}]
    if "disallow" in keywords:
        keywords["not"] = either(listed(keywords.pop("disallow")))
    if any(each == "any" or isinstance(each, dict) for each in listed(keywords.get("type"))):
        keywords.update(either(listed(keywords.pop("type"))))
    if isinstance(needs := keywords.get("dependencies"), dict):
        keywords["dependencies"] = {name: [each] if isinstance(each, str) else each for name, each in needs.items()}


def _strict(pattern: str) -> str:
    """The pattern without the liberties of ECMA-262's Annex B: lone braces, needless escapes, `[\\w-.]`."""

    def piece(found: re.Match[str]) -> str:
        text = found[0]
        if text in ("{", "}"):
            return "\\" + text
        if text[0] == "[":
            return _strict_class(text)
        # These two are Python's. ECMA-262 would read them as plain text, which no author means.
        if text.startswith("{,"):
            return "{0" + text[1:]
        return "$" if text == r"\Z" else _without_needless_escape(text)

    return _PIECE.sub(piece, pattern)


def _strict_class(text: str) -> str:
    pieces = _PIECE_OF_CLASS.findall(text)
    for index in range(1, len(pieces) - 1):
        if pieces[index] == "-" and any(_CLASS_ESCAPE.match(pieces[index + side]) for side in (-1, 1)):
            pieces[index] = r"\-"
    return "".join(map(_without_needless_escape, pieces))


def _without_needless_escape(piece: str) -> str:
    return piece[1] if len(piece) == 2 and piece[0] == "\\" and piece[1] not in _ESCAPES else piece
