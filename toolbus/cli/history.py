"""One call's history, for an operator and for a script."""

from collections.abc import Sequence
from typing import Any

import msgspec

from toolbus.cli.flow_steps import print_pause, print_steps
from toolbus.cli.tables import local_time
from toolbus.cli.terminal import as_json, block, one_line, printable_json
from toolbus.flow_tree import is_flow, read_pause, read_tree
from toolbus_actors.client.bus import Bus, History
from toolbus_contracts.lifecycle.records import CallRecord, Started, StepBegun, StepDropped, StepEnded, Suspended, Woken
from toolbus_contracts.queries import CallSummary

# The heading has these, or they matter only to the bus. --json gives them all.
_LEFT_OUT = {"at", "call_id", "request_id", "fingerprint", "version", "traceparent", "max_output_bytes", "projected"}
_LEFT_OUT |= {"missing", "wanted"}
_IN_TREE = (StepBegun, StepEnded, StepDropped, Started, Suspended, Woken)
_IN_HEADING = ("tool", "state", "code", "app", "principal", "session", "key", "parent")
_INDENT = " " * 4
_LABEL_WIDTH = 15


def history_json(call: CallSummary, records: Sequence[CallRecord] | None) -> str:
    line = msgspec.structs.asdict(call) | ({} if records is None else {"records": records})
    # An input is stored as it came, and may hold line breaks between its values.
    return printable_json(msgspec.json.format(msgspec.json.encode(line), indent=-1).decode())


async def print_history(bus: Bus, history: History) -> None:
    """A flow's steps come as a tree, in place of their records and those of its waiting and waking."""
    call = history.call
    print(f"{'call':<11}{call.call_id}")
    for name in _IN_HEADING:
        if value := getattr(call, name):
            print(f"{name:<11}{one_line(value)}")
    print()
    records = history.records
    if is_flow(history):
        steps = await read_tree(bus, history)
        print_steps(steps)
        if pause := await read_pause(bus, history, steps):
            print_pause(pause)
        first_run = next((each for each in records if isinstance(each, Started)), None)
        records = [each for each in records if each is first_run or not isinstance(each, _IN_TREE)]
    for number, record in enumerate(records):
        print(f"{local_time(record.at)}.{int(record.at % 1 * 1000):03}  {type(record).__name__}")
        for name, value in msgspec.json.decode(msgspec.json.encode(record)).items():
            if name != "type" and name not in _LEFT_OUT and (number or name not in _IN_HEADING) and value != "":
                print(f"{_INDENT}{name:<{_LABEL_WIDTH - 1}} {_shown(name, value)}")


def _shown(name: str, value: Any) -> str:
    if name == "detail":
        return block(value, _INDENT + " " * _LABEL_WIDTH)
    if name == "expires_at":
        return local_time(value)
    return one_line(value) if isinstance(value, str) and name not in ("output", "data") else as_json(value)
