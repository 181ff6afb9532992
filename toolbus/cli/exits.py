"""Exit codes, which mean the same for every command."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    UNAVAILABLE = 3
    UNFINISHED = 4
    UNKNOWN = 5
    REJECTED = 6
    INTERRUPTED = 130


MEANINGS = {
    Exit.OK: "It worked. A service that was asked to stop has finished its work.",
    Exit.FAILED: "The call failed or was denied or cancelled, a check found a problem, or a service broke down.",
    Exit.MISTAKE: "An argument, file or setting is wrong.",
    Exit.UNAVAILABLE: "The bus did not answer. A call may still run: send it again with the key that was printed.",
    Exit.UNFINISHED: "The call has no outcome yet: it is parked, queued, running, waiting or paused.",
    Exit.UNKNOWN: "The call ended `unknown`: its effect may have happened.",
    Exit.REJECTED: "The bus would not do it: no such call, already decided, wrong state, or no right to.",
    Exit.INTERRUPTED: "Stopped by Ctrl-C. A service that a second signal stops exits with 128 plus its number.",
}
