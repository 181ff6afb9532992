"""A loopback proxy between a browser and a bridge, which breaks connections when a test tells it to."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress

_EVENT = re.compile(rb"event: (\w+)\n(?:id: [^\n]*\n)?data: ([^\n]*)\n\n")
_BUSY = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: 4\r\n\r\nbusy"


class Proxy:
    """`fault(name, data)` is asked before each event, and before the answer to each POST. It gives "cut" or "stall"."""

    def __init__(self, port):
        self.url = ""
        self.fault = lambda _name, _data: None
        # While true, no connection is taken.
        self.down = False
        # The next request whose first line holds this gets a 503.
        self.refuses = None
        self._port = port
        self._browsers, self._stalled, self._tasks = set(), set(), set()

    def cut(self):
        for browser in self._browsers:
            browser.transport.abort()

    def stall(self):
        """The open connections stay open, and carry nothing more."""
        self._stalled |= self._browsers

    async def _serve(self, from_browser, browser):
        if self.down:
            return browser.transport.abort()
        self._tasks.add(asyncio.current_task())
        self._browsers.add(browser)
        from_bridge, bridge = await asyncio.open_connection("127.0.0.1", self._port)
        posts = []

        async def requests():
            while data := await from_browser.read(2**16):
                line = data.partition(b"\r\n")[0]
                if self.refuses and self.refuses in line:
                    self.refuses = None
                    return browser.write(_BUSY)
                if line.startswith(b"POST /bridge"):
                    posts.append(line)
                if browser not in self._stalled:
                    bridge.write(data)

        async def answers():
            while data := await from_bridge.read(2**16):
                start = [(0, b"answer", posts.pop())] if posts else []
                for at, name, content in [*start, *((each.start(), *each.groups()) for each in _EVENT.finditer(data))]:
                    if browser not in self._stalled and (fault := self.fault(name.decode(), content.decode())):
                        browser.write(data[:at])
                        if fault == "cut":
                            return
                        self._stalled.add(browser)
                if browser not in self._stalled:
                    browser.write(data)
            if browser in self._stalled:
                await asyncio.Future()

        pumps = [asyncio.create_task(pump()) for pump in (requests, answers)]
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()
            self._browsers.discard(browser)
            browser.close()
            bridge.close()
            await asyncio.gather(*pumps, return_exceptions=True)


@asynccontextmanager
async def proxy_to(url):
    proxy = Proxy(int(url.rpartition(":")[2]))
    async with await asyncio.start_server(proxy._serve, "127.0.0.1", 0) as server:
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            proxy.down = True
            for task in proxy._tasks:
                task.cancel()
            await asyncio.gather(*proxy._tasks, return_exceptions=True)
