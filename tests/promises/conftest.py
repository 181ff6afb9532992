import pytest

from tests.promises.harness import Shop


@pytest.fixture
def shop():
    return Shop()
