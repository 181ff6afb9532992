"""What routers and model workers need to know about the earlier calls of a conversation."""

from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store.ledger import Ledger, LedgerCall
from toolbus_contracts.errors import CallNotFound, Forbidden
from toolbus_contracts.lifecycle.records import Finished
from toolbus_contracts.models.conversations import (
    NO_SUCH_TURN,
    PARTS_OF_A_TURN,
    Earlier,
    Extent,
    LookupTurn,
    ReadTurns,
    TurnPage,
)
from toolbus_contracts.wire import NULL, encode, in_batches


async def look_up(ledger: Ledger, question: LookupTurn) -> Earlier:
    call, outcome = _turn(ledger, question.call_id, question.app, question.principal)
    # A call of format 1 has no extent, and no earlier turns either.
    extent = call.accepted.extent or Extent(size=len(ledger.input_of(call)))
    return Earlier(extent=replace(extent, size=extent.size + len(outcome.output) + len(outcome.provider_state)))


async def read(ledger: Ledger, worker: str, request: ReadTurns) -> TurnPage:
    reader = ledger.find(request.run.partition(".")[0])
    started = reader.started if reader and reader.held and reader.run == request.run else None
    if not (reader and started and started.worker == worker and reader.accepted.after):
        raise Forbidden("This worker is not running a call that continues another.")
    parts = islice(_parts(ledger, reader, request.call_id), request.skip, request.most * PARTS_OF_A_TURN)
    return TurnPage(parts=next(in_batches(parts)))


def _parts(ledger: Ledger, reader: LedgerCall, last: str | None) -> Iterator[tuple[str, msgspec.Raw]]:
    while last is not None:
        call, outcome = _turn(ledger, last, reader.accepted.app, reader.accepted.principal)
        yield call.id, ledger.input_of(call)
        yield call.id, outcome.output
        same_model = call.started and reader.started and call.started.model == reader.started.model
        yield call.id, msgspec.Raw(encode(outcome.provider_state)) if same_model else NULL
        last = call.accepted.after


def _turn(ledger: Ledger, call_id: str, app: str, principal: str) -> tuple[LedgerCall, Finished]:
    """Another's call gets the same answer as one that does not exist."""
    call = ledger.find(call_id)
    if call and call.outcome and call.state == "succeeded":
        accepted = call.accepted
        if (accepted.app, accepted.principal, accepted.tool) == (app, principal, "text-generation"):
            return call, call.outcome
    raise CallNotFound(NO_SUCH_TURN)
