"""The shape that all messages share, and how they become bytes."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

T = TypeVar("T")

# NATS allows 1 MiB a message by default, headers included.
MAX_MESSAGE_BYTES = 1024 * 1024 - 4096
# What a list inside a message may take, leaving room for the fields around it.
MAX_LIST_BYTES = 900 * 1024

Text = Annotated[str, Meta(min_length=1, max_length=512)]
Token = Annotated[str, Meta(min_length=1, max_length=64, pattern=r"^[A-Za-z0-9_-]+$")]
Seconds = Annotated[float, Meta(gt=0, le=366 * 86_400)]

NULL = msgspec.Raw(b"null")


class Part(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A value inside a message or a record."""


class AnswerPart(Part, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """A value inside an answer. Its reader passes over fields that it does not know."""


class Message(Part, frozen=True, kw_only=True, tag=True, tag_field="type"):
    """What travels on a subject. `type` is the class name and `v` the version of the protocol.

    A field that has its default is left out. A request with an unknown field is refused, because its sender may count
    on what that field asks for.
    """

    v: Literal[1] = 1


class Answer(Message, frozen=True, kw_only=True, forbid_unknown_fields=False):
    """An answer, order or event from the core. It may gain fields, which older apps and workers pass over."""


class BadMessage(ValueError):
    """The bytes are not a message that belongs here."""


encode = msgspec.json.Encoder().encode


class Decoder(Generic[T]):
    """A strict decoder whose every way to fail is `BadMessage`."""

    def __init__(self, expected: Any) -> None:
        self._decode = msgspec.json.Decoder(expected).decode

    def __call__(self, data: bytes) -> T:
        try:
            decoded: T = self._decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(str(error)[:300]) from None
        return decoded


def in_batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Split items into lists that each fit one message. Lazy, so `next` gives one page."""
    batch: list[T] = []
    size = 0
    for item in items:
        item_size = len(encode(item)) + 1
        if batch and size + item_size > MAX_LIST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item_size
    if batch:
        yield batch
