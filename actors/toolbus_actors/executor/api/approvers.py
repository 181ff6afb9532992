"""What the credentials of `toolbus init --approver NAME@APP` may do: read and answer one app's approvals."""

from msgspec.structs import replace

from toolbus_contracts.calls import Decide, ReadInput, Wait
from toolbus_contracts.errors import Forbidden
from toolbus_contracts.events import ReadEvents
from toolbus_contracts.queries import ListCalls, ListTools, Request

_PARKED = "call.awaiting-approval"


def confined(request: Request) -> Request:
    """The request, narrowed to approvals. `Commands` hides outputs, and calls that never asked for one."""
    match request:
        case Decide() | ReadInput() | ListTools():
            return request
        case Wait():
            return replace(request, progress=False)
        case ListCalls(state=None | "awaiting-approval"):
            return replace(request, state="awaiting-approval")
        case ReadEvents() if set(request.types) <= {_PARKED}:
            return replace(request, types=[_PARKED])
    raise Forbidden("An approver's credentials only read and answer calls that wait for approval.")
