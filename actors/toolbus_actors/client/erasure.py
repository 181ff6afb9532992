"""Asking for a principal to be erased, and waiting until that is done."""

from contextlib import suppress

import anyio

from toolbus_actors.client.caller import Caller
from toolbus_actors.client.result import Result
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected, Retry, Wait
from toolbus_contracts.erasure import Erase, Erasure, Scrubbing, ScrubNow
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.wire import Decoder

_decode_erasure: Decoder[Erasure] = Decoder(Erasure | Rejected | Retry)
_decode_scrubbing: Decoder[Scrubbing] = Decoder(Scrubbing | Rejected | Retry)

_RESEND_AFTER = 3.0
_MAY_TAKE_LONG = ("unknown", "paused", "waiting")


async def erase(caller: Caller, request: Erase, *, wait: bool) -> Erasure:
    # An operator calls as an app of its own name, which is not where anybody's users are.
    if request.app is None and caller.app and caller.app.name != caller.link.credentials.operator:
        request = Erase(principal=request.principal, by=request.by, app=caller.app.name)
    # An app that may also approve erases as the app.
    peer = caller.peer if caller.peer.role == "operator" else caller.app or caller.peer
    erasure = await caller.link.ask(
        peer, subjects.request(peer), request, _decode_erasure, caller.patience, _RESEND_AFTER
    )
    if not wait:
        return erasure
    left = [result for call_id in erasure.unfinished if (result := await _what_stays(caller, call_id))]
    unknown = [result.call_id for result in left if result.state == "unknown"]
    unknown += [each.call_id for result in left for each in result.waiting_for if each.kind == "unknown"]
    scrubbing = None
    while not (scrubbing and scrubbing.done):
        asked = ScrubNow(through=scrubbing.through if scrubbing else None)
        scrubbing = await caller.link.ask(
            peer, subjects.request(peer), asked, _decode_scrubbing, caller.patience, _RESEND_AFTER
        )
    return Erasure(
        calls=erasure.calls + len(erasure.unfinished) - len(left),
        artifacts=erasure.artifacts,
        unfinished=[result.call_id for result in left if result.state != "unknown"],
        unknown=list(dict.fromkeys([*erasure.unknown, *unknown])),
    )


async def _what_stays(caller: Caller, call_id: str) -> Result | None:
    """Wait until the call has been erased, or waits for a person, a signal or a long timer."""
    with suppress(CallNotFound):
        while True:
            result = await caller.wait(Wait(call_id=call_id, until="parked"), None, None)
            if result.state in _MAY_TAKE_LONG:
                return result
            await anyio.sleep(0.1)
    return None
