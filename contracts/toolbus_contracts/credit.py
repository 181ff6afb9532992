"""Flow control: a peer asks the leading executor before it sends much, so that little ever waits for the core.

NATS takes whatever senders publish, and drops a receiver that falls 64 MiB behind. Long before that, every small
message waits behind the large ones. Only the receiver can know how much all senders together have on its way.
"""

from typing import Annotated

from msgspec import Meta

from toolbus_contracts.calls import CallInput, CallResult
from toolbus_contracts.subjects import Peer
from toolbus_contracts.wire import MAX_MESSAGE_BYTES, Answer, Message, Text

# Without credit, a connection may send messages of up to this size, until this much is unanswered.
FREE_MESSAGE_BYTES = 64 * 1024
FREE_BYTES = 192 * 1024
# A peer that waits asks again this often, or it loses its place.
ASK_EVERY = 1.0


class AskCredit(Message, frozen=True, kw_only=True):
    """Ask to send a large `CallRequest` or `Report`. The answer is `Credit`."""

    # The reply address that the large message will have.
    reply: Text
    # Its size. 0 takes the request back.
    size: Annotated[int, Meta(ge=0, le=MAX_MESSAGE_BYTES)]


class Credit(Answer, frozen=True, kw_only=True):
    """With `granted`, send the message now. Without, others come first: another answer will follow."""

    granted: bool


def carried_bytes(answer: Message) -> int:
    """The size of the output or the input that an answer holds."""
    if type(answer) is CallResult:
        return len(answer.output) + len(answer.model_output)
    return len(answer.input) if type(answer) is CallInput else 0


def is_large(answer: Message) -> bool:
    """The executor sends such answers a few at a time."""
    return carried_bytes(answer) > FREE_MESSAGE_BYTES


def subject(peer: Peer) -> str:
    """Where an app or a worker asks for credit."""
    return f"{peer.prefix}.credit"
