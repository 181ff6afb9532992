"""Sealed ids, for calls that a chat may reach though they are not its own.

Each says what the chat may do with which call, and holds only in that chat. So no copy of the bridge keeps a list.
"""

import base64
import hmac
from collections.abc import Callable
from typing import Self

import msgspec

Seal = Callable[[bytes], str]


class Sealed(msgspec.Struct, frozen=True, array_like=True):
    def id(self, seal: Seal) -> str:
        text = base64.urlsafe_b64encode(msgspec.json.encode(self)).rstrip(b"=")
        return f"{text.decode()}.{seal(type(self).__name__.encode() + b'.' + text)}"

    @classmethod
    def read(cls, id: str, seal: Seal) -> Self | None:
        text, dot, given = id.encode(errors="replace").partition(b".")
        if not dot or not hmac.compare_digest(given, seal(cls.__name__.encode() + dot + text).encode()):
            return None
        return msgspec.json.decode(base64.urlsafe_b64decode(text + b"=="), type=cls)


class StandIn(Sealed, frozen=True):
    """A call that the chat met through a tool's `once=`, and may only read.

    It was made at another time, perhaps in another chat, and its replay leaves no event.
    """

    call_id: str
    order: int
    # The tool, as the model knows it.
    name: str


class ParkedChild(Sealed, frozen=True):
    """A call that one of the chat's flows made, and that the user may approve or deny."""

    flow: str
    call_id: str


class OpenQuestion(Sealed, frozen=True):
    """A wait with a prompt, in one of the chat's flows or in a flow below that."""

    flow: str
    call_id: str
    name: str
    wait_id: str
