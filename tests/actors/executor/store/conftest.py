import pytest

from toolbus_actors.executor.store.index import open_index
from toolbus_actors.executor.store.ledger import Ledger


@pytest.fixture
async def ledger(tmp_path):
    with open_index(tmp_path / "alone") as index:
        yield Ledger(index)
