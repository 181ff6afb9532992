"""The HTTP client for a remote MCP server. It tells a call that the server never took from one that may have run."""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import mcp_types as types
from mcp.shared._per_request_error import PerRequestError

from toolbus.adapters.mcp.mending import WholeLines

# A 5xx is not here: a proxy also gives it when it loses a server that has begun the work.
_NOT_TAKEN = frozenset({301, 302, 400, 401, 402, 403, 404, 405, 406, 407, 410, 413, 414, 415, 421, 429, 431})
_SESSION_GONE = (400, 404, 410)
# Trying again cannot help these.
_TOO_LARGE = (413, 414, 431)
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
# Errors about the call itself, which since 2026 come with a 400 or a 404.
_OF_THE_CALL = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.HEADER_MISMATCH)
# Node and uvicorn close an idle connection after 5 s. A call that is sent at that moment would end `unknown`.
_LIMITS = httpx2.Limits(max_connections=None, keepalive_expiry=2)


class RequestFailed(PerRequestError):
    """One request failed, and the server may have acted on it. The SDK keeps the connection open for the others."""


class Refused(RequestFailed):
    """The server never took the request."""

    def __init__(self, why: str, status: int | None = None, retry_after: float = 0, in_session: bool = False) -> None:
        super().__init__(why)
        self.retry_after = retry_after
        self.needs_new_session = status is None or (in_session and status in _SESSION_GONE)
        self.too_large = status in _TOO_LARGE


class HttpClient(httpx2.AsyncClient):
    """`legacy_sse` is for the transport of 2024, in which the SDK gives up at the first POST that fails."""

    def __init__(self, headers: dict[str, str], auth: httpx2.Auth | None, *, legacy_sse: bool) -> None:
        # The bus keeps the time of each call.
        super().__init__(headers=headers, auth=auth, timeout=httpx2.Timeout(30, read=None), limits=_LIMITS)
        # Answers are mended as they come, which needs them uncompressed.
        self.headers["Accept-Encoding"] = "identity"
        self._legacy_sse = legacy_sse

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Raises Refused or RequestFailed for a message that failed."""
        message = json.loads(request.content) if request.method == "POST" else {}
        # The SDK reads the failure of its probe as a sign of an older server.
        ours = bool(message) and (self._legacy_sse or message.get("method") != "server/discover")
        # A call that the server has asked to be sent again may have done part of its work.
        begun = not {"requestState", "inputResponses"}.isdisjoint(message.get("params") or ())
        try:
            response = await super().send(request, **options)
        except httpx2.RequestError as error:
            if not ours:
                raise
            kind = Refused if isinstance(error, _NOT_SENT) and not begun else RequestFailed
            raise kind(f"{type(error).__name__}: {error}".removesuffix(": ")) from None
        status = response.status_code
        if response.is_success:
            if not response.is_closed and "content-encoding" not in response.headers:
                response.stream = _Mended(response.stream)
        elif ours and await self._is_failure(response, message.get("id")):
            await response.aclose()
            why = f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}"
            if begun or status not in _NOT_TAKEN:
                raise RequestFailed(why)
            seconds = response.headers.get("retry-after", "")
            in_session = self._legacy_sse or "mcp-session-id" in request.headers
            raise Refused(why, status, float(seconds) if seconds.isdecimal() else 0, in_session)
        return response

    async def _is_failure(self, response: httpx2.Response, id: object) -> bool:
        """Other answers are left to the SDK, which reads the error in their body."""
        status = response.status_code
        if self._legacy_sse:
            return status in _NOT_TAKEN or response.is_error
        return status in _NOT_TAKEN and not (status in _SESSION_GONE and await _is_about_the_call(response, id))


async def _is_about_the_call(response: httpx2.Response, id: object) -> bool:
    try:
        answer = json.loads(await response.aread())
        code = answer["error"]["code"]
    except (ValueError, TypeError, KeyError, httpx2.RequestError):
        return False
    # A tool that has begun can fail with a 400 too. In a session, a 400 says that the session is gone.
    answers_it = id is not None and answer.get("id") == id and "mcp-session-id" not in response.request.headers
    return code in _OF_THE_CALL or (answers_it and code != types.UNSUPPORTED_PROTOCOL_VERSION)


class _Mended(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines = WholeLines()
        async for chunk in self._stream:
            try:
                whole = lines.feed(chunk)
            except ConnectionError as error:
                raise httpx2.ReadError(str(error)) from None
            yield whole
        yield lines.feed(b"", final=True)

    async def aclose(self) -> None:
        await self._stream.aclose()
