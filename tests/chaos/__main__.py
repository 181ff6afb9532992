"""The long chaos run. `scripts/chaos` starts it."""

import argparse
import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import uvloop

from tests.chaos.faults import KINDS
from tests.chaos.run import run

parser = argparse.ArgumentParser(
    prog="scripts/chaos", description="Make calls while processes are killed, frozen and cut off, and check the result."
)
parser.add_argument("--calls", type=int, default=100_000, help="the least number of accepted calls (100000)")
parser.add_argument("--faults", type=int, default=200, help="the number of faults (200)")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="chooses calls and faults (random)")
parser.add_argument("--only", action="append", choices=KINDS, metavar="FAULT", help="such as 'wipe node'; repeat it")
parser.add_argument(
    "--nodes", type=int, default=3, choices=(1, 3), help="with 1, give --only faults that it can outlast"
)
parser.add_argument(
    "--retention",
    type=float,
    default=30,
    help="seconds that calls are kept in a second run, a fifth as long, which prunes as it goes; 0 leaves it out (30)",
)
parser.add_argument("--no-flush", action="store_true", help="turn flushing off, to see that a power cut is caught")
parser.add_argument("--keep", action="store_true", help="keep the logs and data even if all is well")
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="toolbus-chaos-"))
say = partial(print, file=sys.stderr, flush=True)
say(f"Seed {options.seed}. Logs and data are in {folder}.")
common = {
    "seed": options.seed,
    "nodes": options.nodes,
    "kinds": {kind: KINDS[kind] for kind in options.only or KINDS},
    "flush": not options.no_flush,
    "say": say,
}
runs = {"keeping": {"calls": options.calls, "fault_count": options.faults}}
if options.retention:
    # Apart, since the checker can ask less about a call that is gone.
    runs["pruning"] = {"calls": options.calls // 5, "fault_count": options.faults // 5, "retention": options.retention}
failed = False
for name, sizes in runs.items():
    (folder / name).mkdir()
    report = uvloop.run(run(folder / name, **common, **sizes))
    print(f"{name}: {report}", flush=True)
    failed |= bool(report.violations)
if not failed and not options.keep:
    shutil.rmtree(folder)
sys.exit(failed)
