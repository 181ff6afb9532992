import argparse
import sys
from pathlib import Path

from scripts.generation.files import stale, write

parser = argparse.ArgumentParser(prog="scripts/generate")
parser.add_argument("--check", action="store_true", help="change nothing, and fail if a file is stale")
root = Path(__file__).parents[2]

if not parser.parse_args().check:
    for name in write(root):
        print("Updated", name)
elif names := stale(root):
    sys.exit(f"Stale: {', '.join(names)}. Run scripts/generate.")
