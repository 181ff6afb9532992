"""Ids for calls that a chat met through a tool's `once=`.

Such a call was made at another time, perhaps in another chat, and its replay leaves no event. So this chat knows it by
a sealed id, which says what was asked for and when, and which lets only this chat read it.
"""

import hmac
import re
from collections.abc import Callable
from typing import NamedTuple, Self

Seal = Callable[[bytes], str]

_ID = re.compile(r"([0-9a-f]+)\.([0-9]{1,18})\.([A-Za-z0-9_-]+)\.[0-9a-f]+")


class StandIn(NamedTuple):
    call_id: str
    order: int
    # The tool, as the model knows it.
    name: str

    def id(self, seal: Seal) -> str:
        text = f"{self.call_id}.{self.order}.{self.name}"
        return f"{text}.{seal(b'stand-in' + text.encode())}"

    @classmethod
    def read(cls, id: str, seal: Seal) -> Self | None:
        if (parts := _ID.fullmatch(id)) is None:
            return None
        found = cls(parts[1], int(parts[2]), parts[3])
        return found if hmac.compare_digest(found.id(seal), id) else None
