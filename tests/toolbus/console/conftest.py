import pytest

from tests.toolbus.console.scene import open_scene


@pytest.fixture(scope="module")
async def scene(anyio_backend, tmp_path_factory):
    async with open_scene(tmp_path_factory.mktemp("console")) as opened:
        yield opened
