"""The tools' own record of what ran: one file that all workers append to, outside the bus."""

import os
from typing import Literal

import msgspec


class Entry(msgspec.Struct, array_like=True, frozen=True):
    # `done` says that the tool returned; `stop` that it raised or was interrupted.
    event: Literal["start", "done", "stop"]
    # Names one execution, and is what the tool returns.
    run: str
    call_id: str
    attempt: int
    tool: str
    # What the caller wanted done. Every duplicate of a request has the same ticket.
    ticket: str
    lane: str | None
    pid: int
    at: float


def append(path, entry):
    """One write, so a kill cannot tear it, and the file's order is the order in which things happened."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(file, msgspec.json.encode(entry) + b"\n")
    finally:
        os.close(file)


def read(path):
    data = path.read_bytes()
    return msgspec.json.Decoder(Entry).decode_lines(data[: data.rfind(b"\n") + 1])
