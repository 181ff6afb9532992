"""The pytest plugin. pytest loads it in every project that has toolbus installed, so it imports little."""

from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from toolbus.testing import Testbed


async def _testbed(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator["Testbed"]:
    """A real toolbus on its own nats-server: `bus = await testbed.start(worker)`."""
    from toolbus.testing import open_testbed

    async with open_testbed(tmp_path_factory.mktemp("toolbus")) as testbed:
        yield testbed


def pytest_configure(config: pytest.Config) -> None:
    # The fixture must run on the test's own loop, so it belongs to the plugin that runs the async tests.
    fixture: Callable[..., Any] = pytest.fixture
    if config.pluginmanager.hasplugin("asyncio"):
        fixture = config.pluginmanager.get_plugin("asyncio").fixture  # type: ignore[union-attr]

    class Fixtures:
        testbed = staticmethod(fixture(name="testbed")(_testbed))

    config.pluginmanager.register(Fixtures, "toolbus-fixtures")
