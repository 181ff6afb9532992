"""Checking a signal's value against the type that its flow waits for."""

from functools import partial
from typing import Any

from toolbus_actors.executor.store.ledger import LedgerCall
from toolbus_contracts.calls import Signal
from toolbus_contracts.errors import ConfigError
from toolbus_contracts.schema.checking import Schema, json_problem
from toolbus_contracts.steps import takes_signal


def check_of(call: LedgerCall, signal: Signal) -> partial[str | None] | None:
    """A check that gives the value's problem. None if no wait says what the value must be."""
    if call.flow is None or signal.key in (call.flow.signal_keys or ()):
        return None
    step = next((each for each in call.flow.open.values() if takes_signal(each.step, signal.name, signal.key)), None)
    return partial(_problem, step.schema, bytes(signal.value)) if step and step.schema else None


def _problem(schema: dict[str, Any], value: bytes) -> str | None:
    try:
        return json_problem(Schema(schema), value)
    except (ConfigError, ValueError):
        # The schema cannot be used, which leaves the check to the flow's worker.
        return None
