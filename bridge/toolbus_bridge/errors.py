"""What the bridge refuses, and the one door through which raw causes leave it."""

import inspect
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from toolbus_contracts.errors import BusUnavailable, ConfigError, ToolbusError

log = logging.getLogger("toolbus.bridge")


class Meaning(NamedTuple):
    status: int
    message: str


CODES = {
    "bad-request": Meaning(400, "The request is malformed."),
    "unauthorized": Meaning(401, "The token is missing, expired or not valid."),
    "forbidden": Meaning(403, "This token does not allow that."),
    "not-found": Meaning(404, "There is no such route."),
    "call-not-found": Meaning(404, "This chat has no such call."),
    "request-timeout": Meaning(408, "The request's body did not arrive in time."),
    "adapter-failed": Meaning(409, "This call was made before with other input or another outcome. The first stands."),
    "not-offered": Meaning(409, "This call is not on offer: another tab has it, or it is not running."),
    "claim-lost": Meaning(409, "This tab no longer holds the call."),
    "too-large": Meaning(413, "The request is too large."),
    "invalid-manifest": Meaning(422, "The manifest is not valid."),
    "invalid-input": Meaning(422, "That value cannot be used."),
    "rate-limited": Meaning(429, "Too many requests. Try again in a moment."),
    "internal-error": Meaning(500, "The server failed unexpectedly."),
    "model-failed": Meaning(502, "The model did not answer."),
    "tool-unavailable": Meaning(503, "A tool of this page is not available."),
    "interrupted": Meaning(503, "The stream broke off, and the turn goes on. Resume it."),
    "bus-unavailable": Meaning(503, "The server cannot reach its bus. Try again in a moment."),
}


class BridgeError(ToolbusError):
    """A refusal whose code and message are safe to show. Its `__cause__`, if any, is not."""

    def __init__(self, code: str, message: str = "") -> None:
        self.code = code
        self.message = message or CODES[code].message
        super().__init__(f"{code}: {self.message}")

    @property
    def status(self) -> int:
        """The HTTP status that goes with its code."""
        return CODES[self.code].status


class PageError(Exception):
    """What a tool threw in the browser, in the browser's words."""


@dataclass(frozen=True, slots=True)
class Incident:
    """A failure with its raw cause, for `on_error`. The page and the model were told only `code`."""

    code: str
    cause: BaseException
    principal: str | None = None
    chat: str | None = None
    call_id: str | None = None


OnError = Callable[[Incident], object]


class Incidents:
    def __init__(self, on_error: OnError | None) -> None:
        self._on_error = on_error or _log

    async def report(self, incident: Incident) -> None:
        try:
            if inspect.isawaitable(told := self._on_error(incident)):
                await told
        except Exception as error:
            log.error("The on_error callback failed.\n%s", _outline(error))


def _log(incident: Incident) -> None:
    extra = {"call_id": incident.call_id, "code": incident.code}
    if incident.call_id and isinstance(incident.cause, PageError):
        log.warning("A tool failed in the page. See: toolbus calls %s", incident.call_id, extra=extra)
    elif isinstance(incident.cause, BusUnavailable | ConfigError):
        log.error("%s in the chat %r: %s", incident.code, incident.chat, incident.cause, extra=extra)
    else:
        line = "%s in the chat %r. For the exception's text, give the bridge `on_error`.\n%s"
        log.error(line, incident.code, incident.chat, _outline(incident.cause), extra=extra)


def _outline(error: BaseException) -> str:
    """A traceback with each exception's type and place. Its text may quote a prompt, an input or an output."""
    found, lines = [error], []
    for each in found:
        status = getattr(each, "status_code", None)
        lines.append(type(each).__name__ + (f" with status {status}" if isinstance(status, int) else "") + ", at:\n")
        lines += traceback.format_tb(each.__traceback__)
        behind = [*(each.exceptions if isinstance(each, BaseExceptionGroup) else ()), each.__cause__]
        found += [other for other in behind if other is not None and other not in found]
    return "".join(lines).rstrip()
