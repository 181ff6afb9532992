import os
import shutil
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.bridge.rig import Page, Rig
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
    path = os.environ.get("TOOLBUS_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Install Chromium, or set TOOLBUS_TEST_CHROMIUM to its path."
    async with async_playwright() as playwright, await playwright.chromium.launch(executable_path=path) as browser:
        yield browser
