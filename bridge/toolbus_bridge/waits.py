"""What a page is shown of the things that a flow waits for."""

from toolbus_actors.client.result import Result
from toolbus_actors.client.session import Session
from toolbus_bridge.messages import Waiting
from toolbus_bridge.stand_ins import OpenQuestion, ParkedChild, Seal
from toolbus_contracts.calls import WaitingFor
from toolbus_contracts.errors import CallNotFound

# Each costs two reads of the bus. The next ones are shown as these are answered.
_MAX_APPROVALS = 32


async def describe_waits(session: Session, flow: Result, seal: Seal) -> list[Waiting]:
    """A flow's steps are its own business. Only those that the user can answer are shown with names and inputs."""
    described: list[Waiting] = []
    approvals = 0
    for wait in flow.waiting_for:
        if wait.kind == "approval" and wait.approver == "principal":
            approvals += 1
            shown = await _approval(session, flow, wait, seal) if approvals <= _MAX_APPROVALS else None
        elif wait.kind == "signal" and wait.prompt and wait.wait_id:
            id = OpenQuestion(flow.call_id, wait.call_id, wait.name, wait.wait_id).id(seal)
            shown = Waiting(
                kind="question", id=id, name=wait.name, prompt=wait.prompt, schema=wait.schema, until=wait.until
            )
        elif wait.kind == "unknown" or wait.kind == "paused":
            shown = Waiting(kind="operator")
        else:
            shown = Waiting(kind=wait.kind, approver=wait.approver, until=wait.until)
        if shown and shown not in described:
            described.append(shown)
    return described


async def _approval(session: Session, flow: Result, wait: WaitingFor, seal: Seal) -> Waiting | None:
    try:
        child, input = await session.wait(wait.call_id, 0), await session.input(wait.call_id)
    except CallNotFound:
        return None
    return Waiting(
        kind="approval",
        id=ParkedChild(flow.call_id, child.call_id).id(seal),
        name=child.tool,
        approver="principal",
        input=input,
        prompt=child.approval_message,
        until=wait.until,
    )
