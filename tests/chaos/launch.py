"""The `toolbus` command, in a process that ends when the test's does."""

import os
import sys
import threading

from tests.chaos import clock


def leave_with_parent():
    os.read(0, 1)
    os._exit(1)


def run_without_storing_started():
    """The fault that the checker must find: `Started` is stored only with the call's next record, after the run."""
    from toolbus_actors.executor.store.writer import Writer
    from toolbus_contracts.lifecycle.records import Started

    store, unstored = Writer.add_all, {}

    def add_all(writer, records):
        records = list(records)
        call = writer._ledger.find(records[0].call_id) if records and hasattr(records[0], "call_id") else None
        if call in unstored:
            started, (call.state, call.started, call.held, call.runs, call.attempts) = unstored.pop(call)
            return store(writer, [started, *records])
        if call is None or not isinstance(records[0], Started):
            return store(writer, records)
        unstored[call] = records[0], (call.state, call.started, call.held, call.runs, call.attempts)
        call.apply(writer.next_position, records[0])
        for observer in writer.observers:
            observer(call)
        return call

    Writer.add_all = add_all


def trust_any_server():
    """The fault that a power cut must show: `serve` starts on servers that do not flush."""
    import toolbus.core

    async def no_problem(*_, **__):
        return None

    toolbus.core.server_problem = no_problem


if __name__ == "__main__":
    clock.follow(os.environ["CHAOS_CLOCK"])
    from toolbus.cli import main

    if os.environ.get("CHAOS_WITHOUT_FLUSH"):
        trust_any_server()
    threading.Thread(target=leave_with_parent, daemon=True).start()
    if os.environ.get("CHAOS_WITHOUT_STARTED") and "executor" in sys.argv:
        run_without_storing_started()
    main()
