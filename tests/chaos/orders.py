"""Flows in the chaos test: the callers and operators who see each order through, and what must hold of it."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import anyio

import toolbus
from toolbus_contracts.lifecycle.records import Paused

# A timer that was set by a clock a month ahead is not waited for.
_WRONG_CLOCK_PATIENCE = 15


@dataclass
class Order:
    ticket: str
    input: dict
    result: toolbus.Result
    paused: bool = False
    cancelled: bool = False


class Clerk:
    """`patiently` repeats a request while the bus is away. `ledger` gives the tools' entries for a ticket."""

    def __init__(self, bus, operator, patiently, ledger, wrong_clocks):
        self.orders = []
        self._bus, self._operator, self._patiently = bus, operator, patiently
        self._ledger, self._wrong_clocks = ledger, wrong_clocks

    async def see_through(self, ticket, rng):
        ask, began = self._patiently, time.time()
        input = {"ticket": ticket, "parts": rng.choice([0, 0, 3, 20]), "ships": rng.random() < 0.8}
        input["steady"] = rng.random() < 0.9
        session = self._bus.session("orders", principal="user", tools=["order"])
        order = Order(ticket, input, await ask(session.submit, "order", input, key=ticket, start_within=10**7))
        call_id = order.result.call_id
        self.orders.append(order)
        await anyio.sleep(rng.uniform(0, 0.4))
        if rng.random() < 0.5:
            with suppress(toolbus.WrongState):
                await ask(self._bus.signal, call_id, "hurry", key="hurry")
        if rng.random() < 0.1:
            await self._cancel(order)
        while not order.result.finished:
            order.result = await ask(self._bus.wait, call_id, 1)
            order.paused |= order.result.state == "paused"
            misled = any(end > began for _, end in self._wrong_clocks) and time.time() > began + _WRONG_CLOCK_PATIENCE
            if order.result.state == "paused" or misled:
                await self._cancel(order)
            for child in order.result.waiting_for:
                if child.kind == "unknown":
                    await self._resolve(child.call_id)
        if order.cancelled:
            # A cancel may have ended a pause before the clerk saw it.
            history = await ask(self._operator.history, call_id)
            order.paused |= any(isinstance(record, Paused) for record in history.records)

    async def _cancel(self, order):
        order.cancelled = True
        await self._patiently(self._bus.cancel, order.result.call_id)

    async def _resolve(self, call_id):
        runs = [entry.run for entry in self._ledger() if (entry.call_id, entry.event) == (call_id, "done")]
        outcome = {"state": "succeeded", "output": runs[0]} if runs else {"state": "failed"}
        with suppress(toolbus.WrongState, toolbus.AlreadyDecided):
            await self._patiently(self._operator.resolve, call_id, by="ops", **outcome)


def check_orders(evidence):
    """That no effect is repeated is checked for all tools alike."""
    started, done = defaultdict(set), defaultdict(set)
    for entry in evidence.ledger:
        ticket, _, step = entry.ticket.partition(".")
        (done if entry.event == "done" else started)[ticket].add(step)
    # Their worker was lost before it wrote anything down, and an operator has recorded them as failed.
    lost = {call.parent for call in evidence.stored.values() if call.code == "resolved-failed"}
    for order in evidence.orders:
        ticket, result = order.ticket, order.result
        planned = {"reserve", "charge", "ship", *(f"pack{number}" for number in range(order.input["parts"]))}
        has_all_calls = result.call_id not in lost and result.call_id in evidence.stored
        if order.paused and order.input["steady"]:
            yield "needless pause", f"{ticket} paused, though its code asks for the same writes in every run"
        if not result.finished or result.state == "unknown":
            yield "no outcome", f"the order {ticket} is {result.state}"
        elif result.ok and ("ship" not in done[ticket] or "undo" in started[ticket]):
            yield "false success", f"{ticket} succeeded after {sorted(started[ticket])}"
        elif result.ok and has_all_calls and not planned <= started[ticket]:
            yield "step skipped", f"{ticket} succeeded without {sorted(planned - started[ticket])}"
        elif result.error and result.error.code != "undone" and not order.cancelled:
            yield "order lost", f"{ticket} ended with {result.error.code}"
        elif result.error and done[ticket] and (result.error.ran == "no" or result.error.retryable):
            yield "ran after no", f"{ticket} may be made again, after {sorted(done[ticket])}"
        elif (
            result.error
            and has_all_calls
            and not order.paused
            and "charge" in done[ticket]
            and "undo" not in started[ticket]
        ):
            yield "half done", f"{ticket} was charged, and neither shipped nor undone"
