"""The `toolbus` command, in a process that ends when the test's does."""

import os
import sys
import threading

from toolbus.cli import main


def leave_with_parent():
    os.read(0, 1)
    os._exit(1)


def forget_to_store_started():
    """The fault that the checker must find: the executor knows of a start only in its memory."""
    from toolbus_actors.executor.writer import Writer
    from toolbus_contracts.records import Started

    store = Writer.add

    def add(writer, record):
        if not isinstance(record, Started):
            return store(writer, record)
        call = writer._ledger.find(record.call_id)
        call.apply(writer.next_position, record)
        for observer in writer.observers:
            observer(call)
        return call

    Writer.add = add


if __name__ == "__main__":
    threading.Thread(target=leave_with_parent, daemon=True).start()
    if os.environ.get("CHAOS_WITHOUT_STARTED") and "executor" in sys.argv:
        forget_to_store_started()
    main()
