"""A bus remembers that it has been served with a policy, so that an authorizer without one cannot undo it."""

import logging
import math

import anyio
from anyio.abc import TaskStatus

from toolbus_actors.runtime.link import Link
from toolbus_actors.runtime.tasks import task_group
from toolbus_contracts import subjects
from toolbus_contracts.policy import POLICY_MISSING, PolicyRequired, RequirePolicy
from toolbus_contracts.subjects import CORE
from toolbus_contracts.wire import Decoder

log = logging.getLogger("toolbus.policy")

_decode_required: Decoder[PolicyRequired] = Decoder(PolicyRequired)
_WAIT_AT_START = 1.0


async def is_policy_required(link: Link, patience: float, *, from_now_on: bool = False) -> bool:
    """Raises BusUnavailable if no executor leads for so long."""
    request = RequirePolicy(from_now_on=from_now_on)
    return (await link.ask(CORE, subjects.POLICY_FACTS, request, _decode_required, patience)).required


async def require_policy(link: Link, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
    """Have the bus remember. It counts as started once that is stored, or after a moment if no executor leads yet."""
    stored = anyio.Event()

    async def ask() -> None:
        await is_policy_required(link, math.inf, from_now_on=True)
        stored.set()

    async with task_group() as tasks:
        tasks.start_soon(ask)
        with anyio.move_on_after(_WAIT_AT_START):
            await stored.wait()
        task_status.started()


async def warn_if_policy_is_required(link: Link) -> None:
    """For an authorizer that has none. It is the executor that sets its verdicts aside."""
    if await is_policy_required(link, math.inf):
        log.error(POLICY_MISSING)
