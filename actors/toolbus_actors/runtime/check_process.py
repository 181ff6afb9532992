"""A process that makes one check at a time, and that the kernel ends when a check has used up its time.

A thread would not do: the schema and CEL libraries are native code that holds the GIL and cannot be interrupted. Nor
would `multiprocessing` or `anyio.to_process`, which run the user's main script again in the child.
"""

import os
import pickle
import resource
import signal
import struct
import sys

# Each message is its length, and then a pickle. Only the parent has the other ends of the pipes.
LENGTH = struct.Struct("!I")
MAX_MEMORY_BYTES = 512 * 1024 * 1024


def main(seconds: float) -> None:
    os.nice(5)
    # This signal's default action ends the process, whatever code it is in.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    while header := requests.read(LENGTH.size):
        check = pickle.loads(requests.read(*LENGTH.unpack(header)))
        # Processor time, so that a busy machine refuses nothing that a quiet one would take.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = pickle.dumps(check())
        signal.setitimer(signal.ITIMER_PROF, 0)
        answers.write(LENGTH.pack(len(answer)) + answer)
        answers.flush()


if __name__ == "__main__":
    main(float(sys.argv[1]))
