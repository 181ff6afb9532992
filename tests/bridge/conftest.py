from contextlib import AsyncExitStack

import pytest
from playwright.async_api import expect

from tests.bridge.rig import Page, Rig
from tests.chromium import open_chromium
from toolbus.testing import open_testbed

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def rig(tmp_path_factory):
    """A bus with two copies of one bridge."""
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        rig = Rig(testbed)
        await rig.start()
        try:
            await rig.add_copy()
            await rig.add_copy()
            yield rig
        finally:
            for copy in rig.copies:
                await copy.stack.aclose()


@pytest.fixture
async def open_page(rig):
    async with AsyncExitStack() as stack:

        def open_page(chat=None, copy=0, **options):
            page = Page(rig.copies[copy] if isinstance(copy, int) else copy, chat, **options)
            stack.push_async_exit(page)
            return page

        yield open_page


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture(scope="module")
async def browser():
    async with open_chromium() as opened:
        yield opened
