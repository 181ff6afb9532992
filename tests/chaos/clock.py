"""A process's time of day, which the test can set wrong through a shared file. Its monotonic clock runs on."""

import mmap
import struct
import time

# Far past the retention, and so far that a wrong time can be told from a right one.
JUMP = 30 * 86_400
_OFFSET = struct.Struct("q")


def set_offset(path, seconds):
    path.touch()
    with path.open("r+b") as file:
        file.write(_OFFSET.pack(seconds))


def follow(path):
    """Call this before importing code that may keep a reference to `time.time`."""
    with open(path, "rb") as file:
        shared = mmap.mmap(file.fileno(), _OFFSET.size, access=mmap.ACCESS_READ)
    time.time = lambda: true_time() + _OFFSET.unpack_from(shared)[0]
    time.time_ns = lambda: time.clock_gettime_ns(time.CLOCK_REALTIME) + _OFFSET.unpack_from(shared)[0] * 10**9


def true_time():
    return time.clock_gettime(time.CLOCK_REALTIME)


def corrected(moment):
    """The true time at which a clock that may have been wrong showed `moment`."""
    return moment - round((moment - true_time()) / JUMP) * JUMP
