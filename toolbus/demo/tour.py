"""The steps of the demo. The calls are scripted; all that answers them is real."""

import time
from typing import Any

import anyio

from toolbus import Result
from toolbus.cli.terminal import as_json
from toolbus.demo.narrator import Narrator, until
from toolbus.demo.shop import CARRIER_PASSWORD
from toolbus.demo.stage import LEASE, Stage, open_stage
from toolbus_contracts.lifecycle.records import Finished

_SCOPE = ["lookup_order", "refund_order", "track_parcel", "place_order"]
_PATIENCE = 30


async def run_tour() -> None:
    began, tell = time.monotonic(), Narrator()
    tell.say("A shop in SQLite, a bus on nats-server, and a scripted agent that makes the mistakes that real ones do.")
    async with open_stage() as stage:
        tell.say(f"Two worker processes are up: pids {' and '.join(str(each.pid) for each in stage.workers)}.")
        await Tour(stage, tell).run()
    tell.say(f"\nAll {tell.claims} checks held, in {time.monotonic() - began:.1f} s.", "bold green")
    tell.say("For a bus of your own, run `toolbus dev`, and beside it `toolbus worker FILE.py`.")


def _code(result: Result) -> str | None:
    return result.error.code if result.error else None


class Tour:
    def __init__(self, stage: Stage, tell: Narrator) -> None:
        self._stage, self._bus, self._shop, self._tell = stage, stage.bus, stage.shop, tell
        self._session = stage.bus.session("chat-1", principal="ada", tools=_SCOPE)

    async def run(self) -> None:
        await self._lookup()
        await self._one_key_one_refund()
        await self._same_key_other_amount()
        await self._bad_input()
        await self._out_of_scope()
        await self._approval()
        await self._daily_limit()
        await self._crash()
        await self._killed_worker()
        await self._order_flow()
        await self._subscriber()

    def _announce(self, tool: str, input: dict[str, Any], key: str | None) -> None:
        self._tell.show("agent", f"{tool} {as_json(input)}" + (f" with key {key}" if key else ""))

    async def _call(self, tool: str, input: dict[str, Any], key: str | None = None) -> Result:
        self._announce(tool, input, key)
        result = await self._session.call(tool, input, key=key, start_within=_PATIENCE)
        self._tell.result(result)
        return result

    def _refunds(self, order_id: str) -> int:
        count = self._shop.count_refunds(order_id)
        self._tell.show("database", f"{count} refund {'row' if count == 1 else 'rows'} for order {order_id}")
        return count

    async def _lookup(self) -> None:
        self._tell.step("A lookup")
        result = await self._call("lookup_order", {"order_id": "A-1"})
        [(item,)] = self._shop.rows("SELECT item FROM orders WHERE id = 'A-1'")
        self._tell.claim(result.ok and result.output["item"] == item, "A worker answered with what the database holds.")

    async def _one_key_one_refund(self) -> None:
        self._tell.step("A refund, sent three times")
        refund = {"order_id": "A-1", "amount_cents": 500}
        first, *again = [await self._call("refund_order", refund, "call_1") for _ in range(3)]
        replayed = first.ok and all(each.replayed and each.output == first.output for each in again)
        self._tell.claim(self._refunds("A-1") == 1 and replayed, "It was booked once, and all three got its result.")

    async def _same_key_other_amount(self) -> None:
        self._tell.step("The same key with another amount")
        result = await self._call("refund_order", {"order_id": "A-1", "amount_cents": 900}, "call_1")
        self._tell.claim(self._refunds("A-1") == 1 and _code(result) == "key-conflict", "It was refused.")

    async def _bad_input(self) -> None:
        self._tell.step("Bad input")
        result = await self._call("refund_order", {"order_id": "A-1", "amount_cents": "all of it"})
        named = result.error is not None and "amount_cents" in result.error.message
        self._tell.claim(
            _code(result) == "invalid-input" and named and not result.attempts,
            "No worker saw it, and the message tells a model what to fix.",
        )

    async def _out_of_scope(self) -> None:
        self._tell.step("A tool outside this turn's scope")
        result = await self._call("delete_order", {"order_id": "A-1"})
        exists = bool(await self._bus.tools(["delete_order"]))
        kept = bool(self._shop.rows("SELECT id FROM orders WHERE id = 'A-1'"))
        self._tell.claim(
            _code(result) == "out-of-scope" and exists and kept, "The tool exists, but the order is still there."
        )

    async def _approval(self) -> None:
        self._tell.step("A refund over $100, which policy holds for a person")
        parked = await self._call("refund_order", {"order_id": "A-2", "amount_cents": 64900}, "call_2")
        self._tell.claim(
            self._refunds("A-2") == 0 and parked.state == "awaiting-approval", "It waits, and has not run."
        )
        self._tell.show("operator", f"approves {parked.call_id}, but only for $500")
        await self._bus.approve(parked.call_id, by="demo-operator", input={"order_id": "A-2", "amount_cents": 50000})
        result = await self._bus.wait(parked.call_id, _PATIENCE)
        self._tell.result(result)
        booked = self._shop.rows("SELECT amount_cents FROM refunds WHERE order_id = 'A-2'")
        self._tell.claim(
            self._refunds("A-2") == 1
            and booked == [(50000,)]
            and result.for_model()["edited_input"]["amount_cents"] == 50000,
            "It ran once it was approved, at the lower amount, and the model is told so.",
        )

    async def _daily_limit(self) -> None:
        self._tell.step("Three refunds of $99, each in a new chat, against a limit of $200 a day")
        with self._shop.transaction() as db:
            db.execute("INSERT INTO orders VALUES ('B-1', 'Bob', 'Armchair', 45000, 0)")
        refund, results = {"order_id": "B-1", "amount_cents": 9900}, []
        for chat in ("chat-2", "chat-3", "chat-4"):
            self._announce("refund_order", refund, None)
            session = self._bus.session(chat, principal="bob", tools=_SCOPE)
            results.append(await session.call("refund_order", refund, start_within=_PATIENCE))
            self._tell.result(results[-1])
        self._tell.claim(
            self._refunds("B-1") == 2 and [_code(each) for each in results] == [None, None, "limit-exceeded"],
            "Each was too small to need approval, and the limit stopped the third.",
        )

    async def _crash(self) -> None:
        self._tell.step("A tool that crashes")
        self._announce("track_parcel", {"order_id": "A-1"}, None)
        result = await self._session.call("track_parcel", {"order_id": "A-1"}, start_within=_PATIENCE)
        for_model = as_json(result.for_model())
        history = await self._bus.history(result.call_id)
        raw = "".join(record.detail or "" for record in history.records if isinstance(record, Finished))
        self._tell.show("model", f"sees {for_model}")
        self._tell.show("operator", "sees " + raw.strip().rpartition("\n")[2])
        self._tell.claim(
            _code(result) == "tool-failed" and CARRIER_PASSWORD in raw and CARRIER_PASSWORD not in for_model,
            "Only the operator got the exception with the password in it.",
        )

    async def _killed_worker(self) -> None:
        tell, refund = self._tell, {"order_id": "A-3", "amount_cents": 8900}
        tell.step("A worker is killed in the middle of a refund")
        self._announce("refund_order", refund, "call_3")
        call_id = (await self._session.submit("refund_order", refund, key="call_3")).call_id
        await until(lambda: self._shop.count_refunds("A-3"))
        booked = self._shop.rows("SELECT id, worker_pid FROM refunds WHERE order_id = 'A-3'")
        tell.claim(len(booked) == 1, "A worker has booked the refund, and has not reported yet.")
        [(refund_id, pid)] = booked
        next(worker for worker in self._stage.workers if worker.pid == pid).kill()
        tell.show("demo", f"sends SIGKILL to pid {pid}; here a worker counts as lost after {LEASE:g} s", "red")
        lost = await self._bus.wait(call_id, _PATIENCE)
        tell.result(lost)
        again = await self._call("refund_order", refund, "call_3")
        tell.claim(
            self._refunds("A-3") == 1 and lost.state == again.state == "unknown" and again.attempts == 1,
            "The bus did not guess, and did not give it to the other worker.",
        )
        tell.show("operator", "finds the row, and resolves the call as succeeded")
        output = {"refund_id": refund_id, **refund}
        await self._bus.resolve(call_id, state="succeeded", output=output, by="demo-operator")
        settled = await self._call("refund_order", refund, "call_3")
        tell.claim(self._refunds("A-3") == 1 and settled.output == output, "The key now gives the real outcome.")

    async def _order_flow(self) -> None:
        tell = self._tell
        tell.step("An order whose worker is killed between charge and ship")
        order = await self._call("place_order", {"order_id": "C-1"})
        worker = next(each for each in self._stage.workers if each.returncode is None)
        tell.claim(self._sales() == [("charge", worker.pid)], "The flow has charged it, and waits for it to be packed.")
        worker.kill()
        await self._stage.add_workers(1)
        successor = self._stage.workers[-1].pid
        tell.show("demo", f"sends SIGKILL to pid {worker.pid}, and starts pid {successor}", "red")
        tell.show("warehouse", "signals that it is packed")
        await self._bus.signal(order.call_id, "packed")
        tell.result(await self._bus.wait(order.call_id, _PATIENCE))
        tell.claim(
            self._sales() == [("charge", worker.pid), ("ship", successor)],
            "The new worker ran the flow from its top: it was charged once, and shipped once.",
        )

    def _sales(self) -> list[tuple[str, int]]:
        rows = self._shop.rows("SELECT step, worker_pid FROM sales")
        self._tell.show("database", ", ".join(f"{step} by pid {pid}" for step, pid in rows))
        return rows

    async def _subscriber(self) -> None:
        self._tell.step("A subscriber, which mails the customer after each refund")
        steps: list[str] = []
        with anyio.move_on_after(_PATIENCE):
            async for event in self._bus.events(tool="refund_order"):
                if event.key == "call_3":
                    steps.append(event.type)
                    if event.type == "call.succeeded":
                        break
        self._tell.show("events", f"of the last refund: {', '.join(steps)}")
        refunds = len(self._shop.rows("SELECT id FROM refunds"))
        await until(lambda: len(self._shop.rows("SELECT text FROM mails")) >= refunds)
        mails = self._shop.rows("SELECT text FROM mails ORDER BY text")
        for (text,) in mails:
            self._tell.show("mail", text)
        self._tell.claim(
            len(mails) == refunds and "call.unknown" in steps,
            "There is one mail for each refund, and none for a replay.",
        )
