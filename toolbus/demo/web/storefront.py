"""The shop's tools for a page, and the catalog that ties them to its components."""

import datetime
from dataclasses import dataclass
from typing import Literal

import toolbus
from toolbus.bridge import Catalog
from toolbus.demo.shop import Order, Refund, Shop, shop_worker

_MORE_ORDERS = [
    ("B-1", "Grace", "Pour-over kettle", 7400),
    ("B-2", "Grace", "Coffee grinder", 8900),
    ("B-3", "Grace", "Beans, 1 kg", 2800),
    ("C-1", "Linus", "Milk frother", 11900),
    ("C-2", "Linus", "Beans, 1 kg", 5600),
    ("D-1", "Margaret", "Pour-over kettle", 14800),
    ("D-2", "Margaret", "Teapot", 8400),
    ("D-3", "Margaret", "Coffee grinder", 17800),
]
_REFUNDED = "(SELECT coalesce(sum(amount_cents), 0) FROM refunds WHERE order_id = orders.id)"


@dataclass
class Bar:
    label: str
    net_cents: int
    refunded_cents: int


@dataclass
class Sales:
    by: str
    bars: list[Bar]


def stock(shop: Shop) -> None:
    shop.create()
    with shop.transaction() as db:
        db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, 0)", _MORE_ORDERS)
        # Long enough to reload the page in the middle of a refund.
        db.execute("UPDATE orders SET bank_seconds = 5 WHERE id = 'A-3'")


def storefront_worker(shop: Shop) -> toolbus.Worker:
    worker = shop_worker(shop)

    @worker.tool(effect="read")
    def sum_sales(by: Literal["item", "customer"] = "item") -> Sales:
        """Show a chart of sales, by item or by customer."""
        column = {"item": "item", "customer": "customer"}[by]
        sums = f"sum(paid_cents - {_REFUNDED}), sum({_REFUNDED})"
        return Sales(
            by, [Bar(*row) for row in shop.rows(f"SELECT {column}, {sums} FROM orders GROUP BY 1 ORDER BY 2 DESC")]
        )

    @worker.tool(effect="read")
    def list_orders(customer: str | None = None) -> list[Order]:
        """Show a table of all orders, or of one customer's."""
        query = f"SELECT id, customer, item, paid_cents, {_REFUNDED} FROM orders WHERE ?1 IS NULL OR customer = ?1"
        return [Order(*row) for row in shop.rows(f"{query} COLLATE NOCASE ORDER BY id", customer)]

    @worker.flow(effect="write", tools=["lookup_order", "refund_order"])
    async def return_order(order_id: str, flow: toolbus.Flow) -> Refund:
        """Take an order back: ask where to pick it up, then refund what is left of it."""
        order = Order(**(await flow.call("lookup_order", {"order_id": order_id})).unwrap())
        if (left := order.paid_cents - order.refunded_cents) == 0:
            raise toolbus.ToolError("That order has been refunded in full.")
        await flow.wait("address", str, prompt=f"Where should {order.customer}'s order {order_id} be picked up?")
        refund = await flow.call("refund_order", {"order_id": order_id, "amount_cents": left}, needs_approval=True)
        return Refund(**refund.unwrap())

    return worker


def shop_catalog() -> Catalog:
    catalog = Catalog(version="1", default_tools=["track_parcel"])
    catalog.add("sales-chart", "show", server_tool="sum_sales")
    catalog.add("orders-table", "show", server_tool="list_orders", projection=lambda orders: {"orders": len(orders)})
    catalog.add("refund-card", "refund", server_tool="refund_order", approval="always")
    catalog.add("refund-card", "return", server_tool="return_order")
    catalog.add(
        "page",
        "set-theme",
        description="Switch the page between its light and dark theme.",
        effect="read",
        input_schema={
            "type": "object",
            "properties": {"theme": {"enum": ["light", "dark"]}},
            "required": ["theme"],
            "additionalProperties": False,
        },
    )

    @catalog.default_tool(effect="read")
    async def today() -> str:
        """Today's date."""
        return datetime.date.today().isoformat()

    return catalog
