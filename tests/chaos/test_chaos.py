import os

import pytest

from tests.chaos.faults import KINDS, without_power_cuts
from tests.chaos.run import run

SEED = int(os.environ.get("CHAOS_SEED", "1"))


@pytest.mark.timeout(400)
async def test_the_promises_hold_under_every_kind_of_fault(tmp_path):
    report = await run(tmp_path, seed=SEED, calls=5000, fault_count=len(KINDS))
    print(report)
    assert report.violations == []
    assert set(report.faults) == set(without_power_cuts(KINDS) if report.no_power_cuts else KINDS)
    assert report.states["succeeded"] > 4000
    assert min(report.states[state] for state in ("failed", "denied", "cancelled")) > 10
    assert report.replays > 100
    assert report.over_limit > 10
    assert report.orders["succeeded"] > 20
    assert report.events > 5000
    assert report.secret_was_planted
