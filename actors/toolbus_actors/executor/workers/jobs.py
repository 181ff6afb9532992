"""The message that hands a call to a worker, for its tool to run or for `reconcile` to ask after it."""

from typing import Any

import msgspec

from toolbus_contracts.lifecycle.state import Call
from toolbus_contracts.work import Job


def job_for(call: Call, input: msgspec.Raw, *, run: str, timeout: float, overrun: float = 0, **for_model: Any) -> Job:
    accepted = call.accepted
    return Job(
        run=run,
        call_id=accepted.call_id,
        tool=accepted.tool,
        input=input,
        app=accepted.app,
        principal=accepted.principal,
        session=accepted.session,
        key=accepted.key,
        attempt=call.attempts,
        timeout=timeout,
        interrupt_after=timeout + overrun,
        max_output_bytes=accepted.max_output_bytes,
        claims=accepted.claims,
        traceparent=accepted.traceparent,
        parent=accepted.parent,
        **for_model,
    )
