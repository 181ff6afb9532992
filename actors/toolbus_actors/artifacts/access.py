"""Whose artifacts a request may reach, and which must stay. The executor knows what the sender cannot be trusted on."""

from collections.abc import Sequence
from typing import NamedTuple

from toolbus_actors.artifacts.record import Owner, Record
from toolbus_actors.runtime.link import Link
from toolbus_contracts import subjects
from toolbus_contracts.artifacts import ArtifactRequest
from toolbus_contracts.calls import Rejected, Retry
from toolbus_contracts.core import Named, RunOwner, WhichNamed, WhoRuns
from toolbus_contracts.errors import Forbidden, RequestRejected
from toolbus_contracts.subjects import CORE, Peer
from toolbus_contracts.wire import Decoder

_decode_owner: Decoder[RunOwner] = Decoder(RunOwner | Rejected | Retry)
_decode_named: Decoder[Named] = Decoder(Named | Rejected | Retry)

_PATIENCE = 2.0
# So that a question fits a message, whatever the principals are called.
MAX_ASKED = 200


class Reach(NamedTuple):
    """None stands for any."""

    app: str | None
    principal: str | None

    def covers(self, owner: Owner) -> bool:
        return self.app in (None, owner.app) and self.principal in (None, owner.principal)

    @property
    def owner(self) -> Owner:
        if self.principal is None:
            raise RequestRejected("An artifact belongs to a principal: put it with `session.artifacts`.")
        if self.app is None:
            raise Forbidden("An artifact belongs to an app: put it with an app's credentials.")
        return Owner(self.app, self.principal)


async def reach_of(link: Link, peer: Peer, request: ArtifactRequest) -> Reach:
    if peer.role != "worker":
        return Reach(None if peer.role == "operator" else peer.name, request.principal)
    refusal = Forbidden("A worker reaches artifacts only for a call that it is running.")
    if request.run is None:
        raise refusal
    question = WhoRuns(worker=peer.name, run=request.run)
    try:
        owner = await link.ask(CORE, subjects.ARTIFACT_FACTS, question, _decode_owner, _PATIENCE)
    except RequestRejected:
        raise refusal from None
    if request.principal not in (None, owner.principal):
        raise Forbidden("A worker reaches only the artifacts of the principal whose call it is running.")
    return Reach(owner.app, owner.principal)


async def named_by_calls(link: Link, records: Sequence[Record], *, or_stored: bool = False) -> set[str]:
    """With `or_stored`, also those that a kept call has stored and not reported, as yet or ever.

    Raises BusUnavailable if no executor answers.
    """
    question = WhichNamed(
        artifacts=[(record.id, record.owner.app, record.owner.principal) for record in records],
        stored_by={record.id: record.call_id for record in records if record.call_id and or_stored},
    )
    return set((await link.ask(CORE, subjects.ARTIFACT_FACTS, question, _decode_named, _PATIENCE)).ids)
