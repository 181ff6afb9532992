"""A loopback proxy between one process and the test's NATS nodes, whose connections can be cut or held up."""

import asyncio
from functools import partial

from toolbus.deploy.nodes import LOOPBACK


class _End(asyncio.Protocol):
    """One of the two sockets of a proxied connection."""

    def __init__(self, proxy, other=None, port=None):
        self.proxy, self.other, self.port = proxy, other, port
        self.from_server = port is None
        self.held = []
        self.tail = b""

    def connection_made(self, transport):
        self.transport = transport
        self.proxy.ends.add(self)
        if not self.from_server:
            self.proxy.connections += 1
            self.dialling = asyncio.create_task(self._dial())

    async def _dial(self):
        try:
            _, self.other = await asyncio.get_running_loop().create_connection(
                partial(_End, self.proxy, self), LOOPBACK, self.port
            )
        except OSError:
            self.transport.abort()
            return
        if self.transport.is_closing():
            self.other.transport.abort()
        self.forward()

    def data_received(self, data):
        if self.from_server and (secret := self.proxy.watch_for):
            self.proxy.sightings += secret in self.tail + data
            self.tail = (self.tail + data)[1 - len(secret) :]
        if self.from_server and self.proxy.fatal and self.proxy.fatal in data:
            self.proxy.fatal = None
            self.proxy.cut()
            return
        self.held.append(data)
        self.forward()

    def connection_lost(self, _error):
        # The end of the stream waits in line like the data before it.
        self.held.append(None)
        self.forward()

    def forward(self):
        if self.other is None or self.proxy.holding[self.from_server]:
            return
        held, self.held = self.held, []
        for data in held:
            if data is None:
                self.proxy.ends.discard(self)
                self.other.transport.close()
            elif not self.other.transport.is_closing():
                self.other.transport.write(data)


class Proxy:
    """`sightings` counts how often `watch_for` came from a server."""

    def __init__(self, watch_for=b""):
        self.watch_for = watch_for
        self.sightings = 0
        self.connections = 0
        self.fatal = None
        self.urls = []
        self.ends = set()
        # By `from_server`.
        self.holding = {False: False, True: False}
        self._servers = []

    async def open(self, ports):
        loop = asyncio.get_running_loop()
        for port in ports:
            server = await loop.create_server(partial(_End, self, port=port), LOOPBACK, 0)
            self._servers.append(server)
            self.urls.append(f"nats://{LOOPBACK}:{server.sockets[0].getsockname()[1]}")

    def hold(self, *, requests=True, answers=True):
        """Pass nothing on until `release`, as a network that has gone silent in one direction or both."""
        self.holding = {False: requests, True: answers}

    def release(self):
        """What was held arrives late, even if its sender has hung up since."""
        self.hold(requests=False, answers=False)
        for end in list(self.ends):
            end.forward()

    def cut(self):
        """Reset every connection. What was held is lost."""
        for end in self.ends:
            end.held = []
            end.transport.abort()
        self.ends = set()
        self.release()

    async def lose_answer(self, marker):
        """Cut the connection in place of passing on the next data from a server that holds `marker`."""
        self.fatal = marker
        while self.fatal:
            await asyncio.sleep(0.01)

    async def steer_to(self, port):
        """Reset the connections to other servers until all are to this one."""
        count = sum(not end.from_server for end in self.ends)
        while sum(end.port == port and not end.transport.is_closing() for end in self.ends) < count:
            for end in [each for each in self.ends if each.port not in (None, port)]:
                end.transport.abort()
            await asyncio.sleep(0.05)

    def close(self):
        for server in self._servers:
            server.close()
        self.cut()
