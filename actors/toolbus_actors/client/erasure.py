"""Asking for a principal to be erased, and waiting until that is done."""

from contextlib import suppress

import anyio

from toolbus_actors.client.caller import Caller
from toolbus_contracts import subjects
from toolbus_contracts.calls import Rejected, Retry, Wait
from toolbus_contracts.erasure import Erase, Erasure, Scrubbing, ScrubNow
from toolbus_contracts.errors import CallNotFound
from toolbus_contracts.wire import Decoder

_decode_erasure: Decoder[Erasure] = Decoder(Erasure | Rejected | Retry)
_decode_scrubbing: Decoder[Scrubbing] = Decoder(Scrubbing | Rejected | Retry)

_RESEND_AFTER = 3.0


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
    unknown = [call_id for call_id in erasure.unfinished if await _ends_unknown(caller, call_id)]
    scrubbing = None
    while not (scrubbing and scrubbing.done):
        asked = ScrubNow(through=scrubbing.through if scrubbing else None)
        scrubbing = await caller.link.ask(
            peer, subjects.request(peer), asked, _decode_scrubbing, caller.patience, _RESEND_AFTER
        )
    return Erasure(
        calls=erasure.calls + len(erasure.unfinished) - len(unknown),
        artifacts=erasure.artifacts,
        unfinished=[],
        unknown=[*erasure.unknown, *unknown],
    )


async def _ends_unknown(caller: Caller, call_id: str) -> bool:
    """Wait until the call has been erased or is `unknown`."""
    with suppress(CallNotFound):
        while (await caller.wait(Wait(call_id=call_id, until="outcome"), None, None)).state != "unknown":
            await anyio.sleep(0.1)
        return True
    return False
