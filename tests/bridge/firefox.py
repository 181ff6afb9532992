"""A tab in a stock Firefox, driven through Marionette. Playwright needs a build of its own."""

import itertools
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from tests.bridge.rig import eventually

_PREFERENCES = {
    "marionette.port": 0,
    "network.proxy.type": 0,
    # Every name is this machine, so that Firefox's own services reach nothing.
    "network.dns.forceResolve": "127.0.0.1",
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.newtabpage.enabled": False,
    "fission.autostart": False,
}


class FirefoxTab:
    """It has those methods of Playwright's page that the tests need."""

    def __init__(self, stream):
        self._stream, self._answers, self._numbers = stream, BufferedByteReceiveStream(stream), itertools.count()

    async def goto(self, url):
        await self.send("Navigate", url=url)

    async def reload(self):
        await self.send("Refresh")

    async def evaluate(self, expression):
        return (await self.send("ExecuteScript", script=f"return {expression}", args=[]))["value"]

    async def send(self, command, **parameters):
        data = json.dumps([0, next(self._numbers), f"WebDriver:{command}", parameters]).encode()
        await self._stream.send(b"%d:%b" % (len(data), data))
        _, _, error, result = await self.receive()
        assert not error, error
        return result

    async def receive(self):
        return json.loads(await self._answers.receive_exactly(int(await self._answers.receive_until(b":", 12))))


@asynccontextmanager
async def firefox_tab(profile):
    path = os.environ.get("TOOLBUS_TEST_FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
    assert path, "Install Firefox, or set TOOLBUS_TEST_FIREFOX to its path."
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _PREFERENCES.items()]
    (profile / "user.js").write_text("\n".join(lines))
    port_file = anyio.Path(profile / "MarionetteActivePort")

    async def port():
        return await port_file.exists() and await port_file.read_text()

    command = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    async with await anyio.open_process(command, env=os.environ | {"HOME": str(profile)}, **quiet) as process:
        try:
            async with await anyio.connect_tcp("127.0.0.1", int(await eventually(port, seconds=90))) as stream:
                tab = FirefoxTab(stream)
                await tab.receive()
                await tab.send("NewSession", capabilities={})
                yield tab
        finally:
            process.terminate()
