"""The tools that the agents in this folder use.

toolbus dev
toolbus worker examples/agents/shop.py
"""

import os
import sqlite3
from contextlib import closing

import toolbus

worker = toolbus.Worker("agent-shop")


def query(sql: str, *values: object) -> list[tuple[int]]:
    with closing(sqlite3.connect(os.environ.get("SHOP_DB", "shop.db"))) as database, database:
        database.execute("create table if not exists refunds (order_id text, cents integer)")
        return database.execute(sql, values).fetchall()


@worker.tool(effect="read")
def look_up_order(order_id: str) -> dict[str, int]:
    """What was paid for an order, and how much of it was refunded."""
    refunds = query("select cents from refunds where order_id = ?", order_id)
    return {"paid_cents": 2500, "refunded_cents": sum(cents for (cents,) in refunds)}


# `once` holds even if the model is asked again and makes up new call ids.
@worker.tool(effect="write", once="refund:{order_id}")
def refund_order(order_id: str, amount_cents: int) -> str:
    """Refund part or all of an order."""
    if not 0 < amount_cents <= 2500:
        raise toolbus.ToolError("A refund is between 1 cent and what was paid.", code="bad-amount")
    query("insert into refunds values (?, ?)", order_id, amount_cents)
    return f"Refunded {amount_cents} cents."
