"""Checks for test_checks.py, in a module that a check process can import quickly."""

import os
import time

from toolbus_contracts.effort import spend

COSTLY = 10**9


def where(steps=COSTLY):
    spend(steps)
    return os.getpid()


def noting(file):
    spend(COSTLY)
    with file.open("a") as notes:
        notes.write("checked\n")


def waiting_for(file, _padding=""):
    spend(COSTLY)
    while not file.exists():
        time.sleep(0.02)


def endless():
    spend(COSTLY)
    # Native code, which no Python signal handler could interrupt.
    sum(range(10**18))


def greedy():
    spend(COSTLY)
    return len(bytes(2**30))


def lengthy():
    spend(100_000)
    time.sleep(0.021)
