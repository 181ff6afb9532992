"""The caller's side of the protocol: send until the call is accepted, then keep asking until it is far enough."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from toolbus_actors.client.result import Result
from toolbus_actors.client.window import SendWindow
from toolbus_actors.runtime.credentials import Credentials
from toolbus_actors.runtime.link import RESEND_AFTER, Exchange, Link, decode_done, rejection
from toolbus_actors.runtime.throttle import Throttle
from toolbus_contracts import subjects
from toolbus_contracts.calls import (
    Abandon,
    AboutCall,
    CallInput,
    CallRequest,
    CallResult,
    Done,
    Pending,
    Progress,
    ReadInput,
    Rejected,
    Retry,
    Wait,
)
from toolbus_contracts.errors import BusUnavailable, ConfigError, Forbidden, ToolbusError
from toolbus_contracts.settings import Settings
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import Decoder, Message, encode

T = TypeVar("T")

Answer = CallResult | Pending | Progress | Retry | Rejected | Done
_decode_answer: Decoder[Answer] = Decoder(Answer)
_decode_input: Decoder[CallInput] = Decoder(CallInput | Rejected)
_decode_result: Decoder[CallResult] = Decoder(CallResult | Rejected | Retry)

_ASK_AGAIN_AFTER = 2.0


class ProgressUpdate(NamedTuple):
    """What a tool sent. `number` counts from 0 in each attempt, so a gap shows that some were lost."""

    data: Any
    attempt: int
    number: int


OnProgress = Callable[[ProgressUpdate], object]


class Caller:
    def __init__(self, link: Link, settings: Settings) -> None:
        credentials = link.credentials
        self.link = link
        self.settings = settings
        self.patience = settings.unavailable_after
        # Calls are made as the app. Everything else is asked with the strongest right that the credentials have.
        self.app, self.peer = peers_of(credentials)
        self._window = SendWindow()
        self._throttle = Throttle(link, self.app or self.peer)
        self._heard_at = 0.0
        self._abandoning: set[asyncio.Task[None]] = set()

    async def ask(self, request: Message, decode: Decoder[T], resend_after: float = RESEND_AFTER) -> T:
        began, subject = time.monotonic(), subjects.request(self.peer)
        answer = await self.link.ask(self.peer, subject, request, decode, self.patience, resend_after)
        self._note_backlog(began, resend_after)
        return answer

    async def act(self, request: AboutCall) -> Result:
        return Result.of(await self.ask(request, _decode_result))

    async def input(self, call_id: str, principal: str | None = None) -> dict[str, Any]:
        answer = await self.ask(ReadInput(call_id=call_id, principal=principal), _decode_input)
        return msgspec.json.decode(answer.input, type=dict[str, Any])

    async def call(self, request: CallRequest, on_progress: OnProgress | None) -> Result:
        result = await self.call_if_made(request, on_progress)
        assert result is not None
        return result

    async def call_if_made(self, request: CallRequest, on_progress: OnProgress | None) -> Result | None:
        """None if the request has `if_new="ask"`, and the bus made no call of it."""
        if self.app is None:
            raise Forbidden(f"The credentials of {self.link.credentials.user!r} are not an app's.")
        began = time.monotonic()
        with self.link.exchange(self.app) as exchange:
            await self._window.enter()
            try:
                try:
                    first = await self._offer(self.app, exchange, request, began, on_progress)
                finally:
                    self._window.leave()
                if isinstance(first, Done):
                    return None
                if isinstance(first, CallResult):
                    return Result.of(first)
                wait = Wait(call_id=first.result.call_id, until=request.until, progress=request.progress)
                last = await self._follow(self.app, exchange, wait, on_progress)
                return Result.of(_as_first_shown(last, first.result), replayed=first.result.replayed)
            except (asyncio.CancelledError, Exception) as error:
                # Wherever the bus went missing, in `on_progress` too, this is the call that may still run.
                if isinstance(error, BusUnavailable) or (isinstance(error, ConfigError) and self.link.closed):
                    advice = "The call may still run: send it again with the same key."
                    raise BusUnavailable(f"{error} {advice}", key=request.key) from None
                # An error in `on_progress` takes the caller away, as a cancel does.
                if on_progress or isinstance(error, asyncio.CancelledError):
                    await self._abandon(self.app, request)
                raise

    async def wait(self, wait: Wait, timeout: float | None, on_progress: OnProgress | None) -> Result:
        if timeout is None or timeout > 0:
            with anyio.move_on_after(timeout), self.link.exchange(self.peer) as exchange:
                exchange.send(subjects.request(self.peer), encode(wait))
                return Result.of(await self._follow(self.peer, exchange, wait, on_progress))
        return await self.wait(replace(wait, until="accepted"), None, None)

    async def _offer(
        self, app: Peer, exchange: Exchange, request: CallRequest, began: float, on_progress: OnProgress | None
    ) -> CallResult | Pending | Done:
        # Waiting for a place in the send window is no outage, unless the bus was silent all that time.
        give_up = max(began, self._heard_at) + self.patience
        data, throttle, session = encode(request), self._throttle, (request.principal, request.session)
        free_bytes = len(data) if throttle.take_free(len(data), session) else 0
        offered_at = time.monotonic()
        try:
            while (left := max(give_up, self.link.backlog_at + self.patience) - (now := time.monotonic())) > 0:
                if free_bytes or await throttle.wait_for_credit(exchange, len(data), left, session):
                    # Being held back by a busy bus is no outage, unless no router was there to hear the last copy.
                    give_up += 0 if free_bytes or exchange.unheard else time.monotonic() - now
                    exchange.send(subjects.call(app.name), data)
                elif not exchange.answered:
                    break
                if answer := await self._first_answer(exchange, request, left, on_progress):
                    self._note_backlog(offered_at)
                    return answer
                request = replace(request, send=request.send + 1)
                data = encode(request)
        finally:
            throttle.give_back(free_bytes)
        raise self._unavailable()

    async def _first_answer(
        self, exchange: Exchange, request: CallRequest, left: float, on_progress: OnProgress | None
    ) -> CallResult | Pending | Done | None:
        """None when it is time to send again."""
        while answer := await self._next(exchange, min(RESEND_AFTER * (1 + (request.send > 3)), left), on_progress):
            if isinstance(answer, Retry):
                await anyio.sleep(min(0.005 * request.send, 0.2))
                break
            if isinstance(answer, Pending | Done) or (
                isinstance(answer, CallResult) and not (answer.provisional and request.send > 1)
            ):
                return answer
        return None

    async def _follow(self, peer: Peer, exchange: Exchange, wait: Wait, on_progress: OnProgress | None) -> CallResult:
        heard_at = asked_at = time.monotonic()
        while True:
            answer = await self._next(exchange, max(0, asked_at + _ASK_AGAIN_AFTER - time.monotonic()), on_progress)
            now = time.monotonic()
            if isinstance(answer, CallResult) and answer.call_id == wait.call_id:
                self._note_backlog(heard_at)
                return answer
            if answer is not None:
                heard_at = now
            elif asked_at - max(heard_at, self.link.backlog_at) > self.patience:
                raise self._unavailable()
            if answer is None or now - asked_at > _ASK_AGAIN_AFTER:
                exchange.send(subjects.request(peer), encode(wait))
                asked_at = now

    async def _next(self, exchange: Exchange, timeout: float, on_progress: OnProgress | None) -> Answer | None:
        if (data := await exchange.receive(timeout)) is None:
            return None
        self._heard_at = time.monotonic()
        answer = _decode_answer(data)
        if isinstance(answer, Rejected):
            raise rejection(answer)
        if isinstance(answer, Progress) and on_progress:
            told = on_progress(ProgressUpdate(msgspec.json.decode(answer.data), answer.attempt, answer.index))
            if asyncio.iscoroutine(told):
                await told
        return answer

    def _note_backlog(self, silent_since: float, due_within: float = 0) -> None:
        """Prompt answers do not count, or a busy app would never give up on a call that the bus ignores."""
        now = time.monotonic()
        if now - silent_since > max(due_within, min(2 * _ASK_AGAIN_AFTER, self.patience / 2)):
            self.link.backlog_at = now

    def _unavailable(self) -> BusUnavailable:
        return BusUnavailable(f"The bus has not answered for {self.patience:g} s.")

    async def _abandon(self, app: Peer, request: CallRequest) -> None:
        abandon = Abandon(
            request_id=request.request_id,
            principal=request.principal,
            session=request.session,
            tool=request.tool,
            key=request.key,
        )

        async def tell() -> None:
            with suppress(ToolbusError):
                await self.link.ask(app, subjects.request(app), abandon, decode_done, self.patience)

        # It goes on after the cancelled caller has left, should the bus be away. `close` ends it.
        task = asyncio.create_task(tell())
        self._abandoning.add(task)
        task.add_done_callback(self._abandoning.discard)
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task], timeout=0.5)

    def close(self) -> None:
        for task in self._abandoning:
            task.cancel()


def _as_first_shown(last: CallResult, first: CallResult) -> CallResult:
    """A `Wait` does not say that the call was met through its business id, and so under another key."""
    return replace(last, key=first.key, session=first.session, component=first.component, provenance=first.provenance)


def peers_of(credentials: Credentials) -> tuple[Peer | None, Peer]:
    """The app, if the credentials are one's, and their strongest identity."""
    app = Peer("app", credentials.app) if credentials.app else None
    if credentials.operator:
        return app, Peer("operator", credentials.operator)
    if credentials.approves:
        return None, Peer("approver", f"{credentials.user}@{credentials.approves}")
    if app is None:
        raise ConfigError(f"The credentials of {credentials.user!r} are neither an app's nor an operator's.")
    return app, Peer("approver", app.name) if credentials.approver else app
