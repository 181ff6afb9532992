from contextlib import AsyncExitStack

import pytest
from playwright.async_api import expect

from tests.chromium import open_chromium
from tests.toolbus.console.scene import open_scene, signed_in

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def scene(anyio_backend, tmp_path_factory):
    async with open_scene(tmp_path_factory.mktemp("console")) as opened:
        yield opened


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    async with open_chromium() as opened:
        yield opened


@pytest.fixture
async def open_page(browser, scene):
    """Opens a blank page that is signed in, and whose paths start with "./".

    No page may ask another host for anything, or have a script fail or be blocked.
    """
    trouble = []

    async def open_page(link=scene.link, login=None, **options):
        async with signed_in(link, login) as client:
            base, cookie = str(client.base_url), client.cookies["toolbus"]
        options = {"viewport": {"width": 1280, "height": 900}, **options}
        context = await stack.enter_async_context(await browser.new_context(base_url=base, **options))
        await context.add_cookies([{"name": "toolbus", "value": cookie, "url": base}])
        page = await context.new_page()
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and trouble.append(line.text))
        return page

    async with AsyncExitStack() as stack:
        yield open_page
    for call in await scene.bus.calls(state="awaiting-approval", limit=100):
        await scene.bus.deny(call.call_id, by="test")
    assert not trouble


@pytest.fixture
async def page(open_page):
    return await open_page()
