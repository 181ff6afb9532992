import pytest

from tests.actors.flows.orders import Orders


@pytest.fixture
def orders(testbed):
    return Orders(testbed)
