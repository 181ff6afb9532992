"""The long chaos run. `scripts/chaos` starts it."""

import argparse
import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import uvloop

from tests.chaos.run import run

parser = argparse.ArgumentParser(
    prog="scripts/chaos", description="Make calls while processes are killed, frozen and cut off, and check the result."
)
parser.add_argument("--calls", type=int, default=100_000, help="the least number of accepted calls (100000)")
parser.add_argument("--faults", type=int, default=200, help="the number of faults (200)")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="chooses calls and faults (random)")
parser.add_argument("--keep", action="store_true", help="keep the logs and data even if all is well")
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="toolbus-chaos-"))
say = partial(print, file=sys.stderr, flush=True)
say(f"Seed {options.seed}. Logs and data are in {folder}.")
report = uvloop.run(run(folder, seed=options.seed, calls=options.calls, fault_count=options.faults, say=say))
print(report)
if not report.violations and not options.keep:
    shutil.rmtree(folder)
sys.exit(bool(report.violations))
