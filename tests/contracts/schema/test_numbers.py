"""A number that a tool returns arrives as its annotation says, with its value unchanged."""

from dataclasses import dataclass
from decimal import Decimal

import pytest

import toolbus
from toolbus.testing import open_testbed


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        yield await testbed.start(), testbed


@dataclass
class Receipt:
    total: float
    exact: Decimal
    order: str


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        (float, Decimal("12.50"), 12.5),
        (int | None, Decimal("7.00"), 7),
        (Decimal, sum([]), "0"),
        (
            list[Receipt],
            [Receipt(Decimal("0.1"), Decimal("0.10"), "12")],
            [{"total": 0.1, "exact": "0.10", "order": "12"}],
        ),
        (dict[str, tuple[str, float]], {"a": ("1", Decimal(2))}, {"a": ["1", 2]}),
        (dict[str, list[float | str]], {"a": iter(["1", 2])}, {"a": ["1", 2]}),
        (int, Decimal("7.5"), None),
        (int, "7", None),
    ],
)
async def test_a_decimal_fits_a_number_and_a_number_a_decimal(shared, declared, value, expected):
    bus, testbed = shared

    async def pay():
        """Pay."""
        return value

    pay.__annotations__["return"] = declared
    worker = toolbus.Worker("shop")
    worker.tool(effect="write")(pay)
    part = await testbed.add_worker(worker)
    result = await bus.session("chat", principal="ann", tools=["pay"]).call("pay")
    await part.stop()
    assert (result.output, result.ok) == (expected, expected is not None)
