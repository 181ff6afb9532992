"""Temporal's workflows, which must be classes at the top of a module."""

from datetime import timedelta

from temporalio import workflow

from benchmarks.load import FLOW_STEPS

_TIMEOUT = timedelta(minutes=1)


@workflow.defn
class FiveSteps:
    """Local activities, which are the nearest to recorded steps."""

    @workflow.run
    async def run(self, a: int, b: int, note: str) -> int:
        step = workflow.execute_local_activity
        return int(
            [await step("add", args=[a, b, note], start_to_close_timeout=_TIMEOUT) for _ in range(FLOW_STEPS)][-1]
        )


@workflow.defn
class FiveCalls:
    @workflow.run
    async def run(self, a: int, b: int, note: str) -> int:
        call = workflow.execute_activity
        return int(
            [await call("add", args=[a, b, note], start_to_close_timeout=_TIMEOUT) for _ in range(FLOW_STEPS)][-1]
        )
