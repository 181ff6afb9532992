"""Writing a call again, in pieces, so that a call of any size can be copied."""

from toolbus_actors.executor.store.entries import Entry
from toolbus_actors.executor.store.ledger import Ledger
from toolbus_contracts.lifecycle.bus_records import Carried
from toolbus_contracts.lifecycle.records import AnyCallRecord
from toolbus_contracts.wire import encode

PIECE_BYTES = 256 * 1024


def next_piece(ledger: Ledger, entry: Entry, after: int, began: int) -> Carried:
    """The call's records after a position, as far as a piece goes.

    `began` is the position of the first piece, and 0 for that one.
    """
    records: list[tuple[int, AnyCallRecord]] = []
    size, more = 0, False
    for position, record in ledger.records_of(entry.position, after):
        if more := size > PIECE_BYTES:
            break
        records.append((position, record))
        size += len(encode(record))
    return Carried(at=ledger.now(), records=records, done=entry.done, began=began, more=more)
