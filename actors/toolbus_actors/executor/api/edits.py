"""Checking the input that an approver wants in place of the caller's. A router does it, as for a new call."""

import os

import msgspec

from toolbus_actors.executor.term import Term
from toolbus_actors.executor.workers.roster import Roster
from toolbus_contracts import subjects
from toolbus_contracts.calls import MAX_EDITED_INPUT_BYTES, CallRequest, Retry
from toolbus_contracts.core import CatalogChanged, CheckInput, Routed
from toolbus_contracts.errors import BusUnavailable, RequestRejected
from toolbus_contracts.lifecycle.records import Accepted, Edit
from toolbus_contracts.subjects import CORE
from toolbus_contracts.wire import Decoder

_decode_routed: Decoder[Routed] = Decoder(Routed | Retry)


async def check_edit(term: Term, roster: Roster, accepted: Accepted, input: msgspec.Raw) -> Edit | None:
    """None if no router can tell just now. Raises RequestRejected if the input cannot be used."""
    _check_size(input)
    request = CallRequest(
        request_id=os.urandom(12).hex(),
        principal=accepted.principal,
        session=accepted.session,
        scope=[accepted.tool],
        tool=accepted.tool,
        key=accepted.key,
        input=input,
        claims=accepted.claims,
        choice=accepted.choice,
    )
    # A router stops a check after `policy_timeout`, and may need as long again to word the refusal.
    check, patience = CheckInput(app=accepted.app, request=request), 2 * term.settings.policy_timeout + 2
    try:
        routed = await term.link.ask(CORE, subjects.CHECK_INPUT, check, _decode_routed, patience)
    except BusUnavailable:
        return None
    if routed.revision != roster.entry(accepted.tool).revision:
        term.link.send(subjects.CATALOG_CHANGED, CatalogChanged(tool=accepted.tool))
        return None
    if routed.refusal:
        raise _unusable(routed.refusal.message, routed.refusal.code)
    route, filled = routed.route, routed.request.input
    assert route is not None
    _check_size(filled)
    for what, before, now in (
        ("business id", accepted.once, route.once),
        ("lane", accepted.lane, route.lane),
        ("conversation", accepted.after, route.after),
        ("effect", (accepted.effect, accepted.repeatable), (route.effect, route.repeatable)),
    ):
        if before != now:
            raise _unusable(f"It would change the call's {what}. Deny the call, and have a new one made.")
    # A Raw would keep its whole message alive.
    return Edit(
        input=filled.copy(), version=route.version, models=route.models, estimate=route.estimate, extent=route.extent
    )


def _check_size(input: msgspec.Raw) -> None:
    if len(input) > MAX_EDITED_INPUT_BYTES:
        raise _unusable(f"It has {len(input):,} bytes; the limit is {MAX_EDITED_INPUT_BYTES:,}.", "input-too-large")


def _unusable(why: str, code: str = "invalid-input") -> RequestRejected:
    return RequestRejected(f"The changed input cannot be used, so the call was not approved. {why}", code=code)
