"""Reading requests and writing answers."""

import re
from typing import Any

import anyio
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from toolbus_bridge.errors import BridgeError
from toolbus_bridge.messages import Approval, ChatRequest, Denial, Manifest, Problem, Received
from toolbus_contracts.inputs import InputProblem, parse_json, to_json

OPTIONAL_BODIES = (Approval, Denial)
TRANSCRIPTS = (ChatRequest, Received)

# An input of the deepest nesting that a bus takes, inside a transcript.
_MAX_DEPTH = 110
# An escaped backslash or a whole surrogate pair, which stay, or else half of a pair.
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise BridgeError("unauthorized")
    return token.strip()


async def read_body(request: Request, shape: type, max_bytes: int, patience: float) -> Any:
    too_large = BridgeError("too-large", f"A request to this route holds at most {max_bytes:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    data = bytearray()
    with anyio.move_on_after(patience) as reading:
        async for chunk in request.stream():
            data += chunk
            if len(data) > max_bytes:
                raise too_large
    if reading.cancelled_caught:
        raise BridgeError("request-timeout")
    try:
        # No message can carry half a surrogate pair. Refusing one in a transcript would end that chat for good.
        text = _ESCAPES.sub(lambda found: found[1] or b"?", data) if shape in TRANSCRIPTS else bytes(data)
        value = {} if not text and shape in OPTIONAL_BODIES else parse_json(text, _MAX_DEPTH)
        return msgspec.convert(value, shape)
    except InputProblem as error:
        raise BridgeError("bad-request", str(error)[:300]) from None
    except msgspec.ValidationError as error:
        in_manifest = shape is Manifest or "`$.manifest" in str(error)
        raise BridgeError("invalid-manifest" if in_manifest else "bad-request", str(error)[:300]) from None


def answer(body: Any) -> Response:
    return Response(to_json(body), media_type="application/json", headers=_HEADERS)


def refusal(error: BridgeError) -> Response:
    response = answer(Problem(code=error.code, message=error.message))
    response.status_code = error.status
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    if error.status in (429, 503):
        response.headers["retry-after"] = "2"
    return response
