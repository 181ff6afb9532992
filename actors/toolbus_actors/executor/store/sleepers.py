"""Flows that wait for long are kept packed, as there may be very many of them.

Timers, lanes and limits know a call by its object, so that stays. Its three largest fields become compressed JSON, and
come back by themselves when one of them is read.
"""

from collections.abc import Iterable
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from toolbus_actors.executor.store.compression import compress, decompress
from toolbus_actors.executor.store.entries import LedgerCall
from toolbus_contracts.lifecycle.flow_state import FlowState
from toolbus_contracts.lifecycle.records import Accepted, Started
from toolbus_contracts.wire import NULL, encode

_decode = msgspec.json.Decoder(tuple[Accepted, Started | None, FlowState]).decode
_PACKED_AT_ONCE = 32


class _PackedCall(LedgerCall, eq=False):
    """A class of its own, since `__getattr__` slows down the reading of every field."""

    def __getattr__(self, name: str) -> Any:
        assert self.packed is not None and self.unpacked is not None
        accepted, self.started, self.flow = _decode(decompress(self.packed))
        self.accepted, self.packed = replace(accepted, input=NULL), None
        self.unpacked.add(self)
        self.__class__ = LedgerCall  # type: ignore[assignment]
        return getattr(self, name)


def _hint(principal: str) -> int:
    """So small a number takes no memory of its own."""
    return hash(principal) % 256


def of_principal(calls: Iterable[LedgerCall], principal: str) -> list[LedgerCall]:
    """This unpacks few calls of others."""
    hint = _hint(principal)
    likely = (call for call in calls if call.packed is None or call.principal_hint == hint)
    return [call for call in likely if call.accepted.principal == principal]


class Sleepers:
    def __init__(self) -> None:
        self._unpacked: set[LedgerCall] = set()

    def add(self, call: LedgerCall) -> None:
        """Have it packed soon, if it waits for long. The index must hold its input."""
        if call.packed is None and call.waits_long:
            self._unpacked.add(call)

    def pack_now(self, call: LedgerCall) -> None:
        """Changes to a `flow` that was read before this are lost, so none may be kept across an `await`."""
        if call.packed is None and call.waits_long:
            packed = compress(encode((replace(call.accepted, input=NULL), call.started, call.flow)))
            # Copied, since the compressor's buffer is larger than what it holds.
            self.pack_as(call, bytes(memoryview(packed)))

    def pack_as(self, call: LedgerCall, packed: bytes) -> None:
        """For an unpacked call whose fields have only been read since it had these bytes."""
        call.packed, call.principal_hint, call.unpacked = packed, _hint(call.accepted.principal), self._unpacked
        del call.accepted, call.started, call.flow
        call.__class__ = _PackedCall
        self._unpacked.discard(call)

    async def pack(self) -> None:
        calls = list(self._unpacked)
        self._unpacked.clear()
        for number, call in enumerate(calls, 1):
            self.pack_now(call)
            if number % _PACKED_AT_ONCE == 0:
                await anyio.sleep(0)
