"""The pytest plugin. pytest loads it in every project that has toolbus installed, so it imports little."""

from collections.abc import AsyncIterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from toolbus.testing import Testbed


@pytest.fixture
def testbed(request: pytest.FixtureRequest) -> Any:
    """A real toolbus on its own nats-server: `bus = await testbed.start(worker)`."""
    # The bus must live on the test's own loop, so the plugin that runs the test has to open it.
    if "anyio_backend" in request.fixturenames:
        if request.getfixturevalue("anyio_backend_name") != "asyncio":
            pytest.skip("toolbus runs on asyncio.")
        return request.getfixturevalue("_testbed_under_anyio")
    if request.node.get_closest_marker("asyncio") and request.config.pluginmanager.has_plugin("asyncio"):
        return request.getfixturevalue("_testbed_under_asyncio")
    pytest.fail("`testbed` needs an async test. Mark it with @pytest.mark.anyio or @pytest.mark.asyncio.", False)


@pytest.fixture
async def _testbed_under_anyio(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator["Testbed"]:
    from toolbus.testing import open_testbed

    async with open_testbed(tmp_path_factory.mktemp("toolbus")) as opened:
        yield opened


def pytest_configure(config: pytest.Config) -> None:
    if (pytest_asyncio := config.pluginmanager.get_plugin("asyncio")) is None:
        return

    async def under_asyncio(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator["Testbed"]:
        from toolbus.testing import open_testbed

        async with open_testbed(tmp_path_factory.mktemp("toolbus")) as opened:
            yield opened

    fixtures = ModuleType("toolbus_asyncio_fixtures")
    vars(fixtures)["_testbed_under_asyncio"] = pytest_asyncio.fixture(name="_testbed_under_asyncio")(under_asyncio)
    config.pluginmanager.register(fixtures)
