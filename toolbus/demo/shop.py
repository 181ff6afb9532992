"""The shop: its SQLite data, and the tools that an agent may use on it. Nothing here guards against a repeat."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

import toolbus

POLICY = Path(__file__).with_name("policy.toml")
# Made up. It stands for whatever must not reach a model.
CARRIER_PASSWORD = "s3cr3t-pass"

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, paid_cents INTEGER, bank_seconds REAL);
CREATE TABLE refunds (id INTEGER PRIMARY KEY, order_id TEXT, amount_cents INTEGER, worker_pid INTEGER);
CREATE TABLE sales (order_id TEXT, step TEXT, worker_pid INTEGER);
CREATE TABLE mails (event_id TEXT PRIMARY KEY, text TEXT);
INSERT INTO orders VALUES
    ('A-1', 'Ada', 'Teapot', 4200, 0),
    ('A-2', 'Ada', 'Espresso machine', 64900, 0),
    ('A-3', 'Ada', 'Coffee grinder', 8900, 20);
"""


@dataclass
class Order:
    order_id: str
    customer: str
    item: str
    paid_cents: int
    refunded_cents: int


@dataclass
class Refund:
    refund_id: int
    order_id: str
    amount_cents: int


class Shop:
    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(_SCHEMA)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path, timeout=30)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def rows(self, query: str, *values: object) -> list[Any]:
        with closing(sqlite3.connect(self.path, timeout=30)) as db:
            return db.execute(query, values).fetchall()

    def count_refunds(self, order_id: str) -> int:
        return len(self.rows("SELECT id FROM refunds WHERE order_id = ?", order_id))


def _order(db: sqlite3.Connection, order_id: str) -> Order:
    refunded = "SELECT coalesce(sum(amount_cents), 0) FROM refunds WHERE order_id = orders.id"
    row = db.execute(f"SELECT id, customer, item, paid_cents, ({refunded}) FROM orders WHERE id = ?", (order_id,))
    if found := row.fetchone():
        return Order(*found)
    raise toolbus.ToolError("There is no such order.", code="no-such-order")


def shop_worker(shop: Shop) -> toolbus.Worker:
    worker = toolbus.Worker("shop")

    @worker.tool(effect="read")
    def lookup_order(order_id: str) -> Order:
        """Look up an order, with what was paid and refunded."""
        with shop.transaction() as db:
            return _order(db, order_id)

    @worker.tool(effect="write", timeout=30, lane="order:{order_id}")
    def refund_order(order_id: str, amount_cents: Annotated[int, Meta(ge=1)]) -> Refund:
        """Refund part or all of an order."""
        with shop.transaction() as db:
            order = _order(db, order_id)
            if amount_cents > order.paid_cents - order.refunded_cents:
                raise toolbus.ToolError("That is more than was paid.", code="too-much")
            (refund_id,) = db.execute(
                "INSERT INTO refunds (order_id, amount_cents, worker_pid) VALUES (?, ?, ?) RETURNING id",
                (order_id, amount_cents, os.getpid()),
            ).fetchone()
            (bank_seconds,) = db.execute("SELECT bank_seconds FROM orders WHERE id = ?", (order_id,)).fetchone()
        # The money has moved, and the bank has yet to confirm.
        time.sleep(bank_seconds)
        return Refund(refund_id, order_id, amount_cents)

    @worker.tool(effect="read")
    def track_parcel(order_id: str) -> str:
        """Ask the carrier where an order's parcel is."""
        raise ConnectionError(f"postgres://shop:{CARRIER_PASSWORD}@carrier.example refused the connection")

    @worker.tool(effect="destructive")
    def delete_order(order_id: str) -> None:
        """Delete an order for good."""
        with shop.transaction() as db:
            db.execute("DELETE FROM orders WHERE id = ?", (_order(db, order_id).order_id,))

    def note_sale(order_id: str, step: str) -> None:
        with shop.transaction() as db:
            db.execute("INSERT INTO sales VALUES (?, ?, ?)", (order_id, step, os.getpid()))

    @worker.tool(effect="write")
    def charge(order_id: str) -> None:
        """Take the money for an order."""
        note_sale(order_id, "charge")

    @worker.tool(effect="write")
    def ship(order_id: str) -> None:
        """Send an order's parcel."""
        note_sale(order_id, "ship")

    @worker.flow(effect="write", tools=["charge", "ship"], once="order:{order_id}")
    async def place_order(order_id: str, flow: toolbus.Flow) -> str:
        """Charge an order, and ship it once it is packed."""
        (await flow.call("charge", {"order_id": order_id})).unwrap()
        await flow.wait("packed")
        (await flow.call("ship", {"order_id": order_id})).unwrap()
        return "Shipped."

    @worker.on("call.succeeded", tool="refund_order")
    async def mail_customer(event: toolbus.Event) -> None:
        refund = (await event.result()).output
        text = f"We have refunded ${refund['amount_cents'] / 100:.2f} of order {refund['order_id']}."
        # An event comes at least once, and has the same id each time.
        with shop.transaction() as db:
            db.execute("INSERT OR IGNORE INTO mails VALUES (?, ?)", (event.id, text))

    return worker
