"""The OpenAPI description of the bridge."""

import inspect
import json
import re
from collections import defaultdict
from typing import Any

import msgspec

from toolbus_bridge.api import OPERATIONS, Operation, stream_events
from toolbus_bridge.errors import CODES
from toolbus_bridge.http import OPTIONAL_BODIES
from toolbus_bridge.messages import Health, Problem
from toolbus_bridge.streams import EventStream
from toolbus_bridge.tokens import AUDIENCE

_OF_ANY_ROUTE = ("unauthorized", "rate-limited", "internal-error", "bus-unavailable")
_OF_A_BODY = ("bad-request", "request-timeout", "too-large")
_TEXT = {"type": "string"}


def document() -> dict[str, Any]:
    shapes = {shape for each in OPERATIONS for shape in (each.body, each.answer) if shape not in (None, EventStream)}
    _, schemas = msgspec.json.schema_components(
        sorted({*shapes, Problem, Health}, key=str), ref_template="#/components/schemas/{name}"
    )
    paths = {each.path: {each.method.lower(): _describe(each)} for each in OPERATIONS}
    paths["/health"] = _open_to_all("health", "Check this copy.", _json(Health), "bus-unavailable")
    paths["/openapi.json"] = _open_to_all("openapi", "This file.", {"application/json": {}})
    paths["/web/{file}"] = _open_to_all(
        "web", "The browser module. Its entry is toolbus.js.", {"text/javascript": {"schema": _TEXT}}, "not-found"
    )
    paths["/web/{file}"]["get"]["parameters"] = [{"name": "file", "in": "path", "required": True, "schema": _TEXT}]
    token = {
        "type": "http",
        "scheme": "bearer",
        "bearerFormat": "JWT",
        "description": f"HS256, minted by the host's backend, with `aud` {AUDIENCE}, `sub` (the principal), `chat`, "
        "`exp` (at most an hour ahead), and optionally `claims` and `may_call`.",
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "toolbus bridge",
            "version": "1",
            "description": "Lets a model on the server drive the components of a page. The token names the chat.",
        },
        "paths": paths,
        "components": {"schemas": dict(sorted(schemas.items())), "securitySchemes": {"token": token}},
    }


def as_text() -> str:
    """For contracts/openapi.json."""
    return json.dumps(document(), indent=2) + "\n"


def _json(shape: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{shape.__name__}"}}}


def _responses(content: dict[str, Any], codes: tuple[str, ...]) -> dict[str, Any]:
    meanings = defaultdict(list)
    for code, meaning in CODES.items():
        if code in codes:
            meanings[str(meaning.status)].append(f"`{code}`: {meaning.message}")
    refusals = {status: {"description": " ".join(said), "content": _json(Problem)} for status, said in meanings.items()}
    return {"200": {"description": "Done.", "content": content}, **refusals}


def _open_to_all(name: str, summary: str, content: dict[str, Any], *codes: str) -> dict[str, Any]:
    return {"get": {"operationId": name, "summary": summary, "security": [], "responses": _responses(content, codes)}}


def _describe(operation: Operation) -> dict[str, Any]:
    summary, _, details = (inspect.getdoc(operation.handler) or "").partition("\n\n")
    content = {"text/event-stream": {"schema": _TEXT}} if operation.answer is EventStream else _json(operation.answer)
    codes = (*_OF_ANY_ROUTE, *operation.refusals, *(_OF_A_BODY if operation.body else ()))
    described: dict[str, Any] = {"operationId": operation.handler.__name__, "summary": summary}
    if details:
        described["description"] = " ".join(details.split())
    for name in re.findall(r"{(\w+)}", operation.path):
        described["parameters"] = [{"name": name, "in": "path", "required": True, "schema": _TEXT}]
    if operation.handler is stream_events:
        described["parameters"] = [
            {"name": "Last-Event-ID", "in": "header", "schema": _TEXT},
            {"name": "turns", "in": "query", "schema": _TEXT},
        ]
    if operation.body:
        described["requestBody"] = {"required": operation.body not in OPTIONAL_BODIES, "content": _json(operation.body)}
    return described | {"security": [{"token": []}], "responses": _responses(content, codes)}
