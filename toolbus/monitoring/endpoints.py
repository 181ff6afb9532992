"""/healthz, /readyz and /metrics.

They have threads of their own, so a worker whose tool blocks the event loop is not taken for dead and killed mid-write.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

import anyio
import anyio.to_thread

from toolbus_actors.client.bus import Bus
from toolbus_actors.runtime.link import open_links
from toolbus_actors.runtime.listening import listen, split_address, url_of
from toolbus_contracts.errors import ConfigError

log = logging.getLogger("toolbus.monitor")

_PATIENCE = 4
_MAX_CONNECTIONS = 32


class Reply(NamedTuple):
    status: int
    text: str


class Monitor:
    def __init__(self, started: Callable[[], bool]) -> None:
        self._started = started
        self._loop = asyncio.get_running_loop()
        # Set in a process that runs an executor.
        self.bus: Bus | None = None

    def answer(self, path: str) -> Reply:
        """Called in a connection's thread."""
        match path.partition("?")[0]:
            case "/healthz":
                return Reply(200, "alive\n")
            case "/readyz":
                return self._on_loop(self._readiness())
            case "/metrics":
                return self._on_loop(self._metrics())
        return Reply(404, "There are /healthz, /readyz and /metrics.\n")

    def _on_loop(self, work: Coroutine[Any, Any, Reply]) -> Reply:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            future.cancel()
            return Reply(503, "not ready: the event loop is blocked\n")

    def _problem(self) -> str | None:
        if not self._started():
            return "starting or stopping"
        return None if all(link.connected for link in list(open_links)) else "no connection to NATS"

    async def _readiness(self) -> Reply:
        problem = self._problem()
        return Reply(503, f"not ready: {problem}\n") if problem else Reply(200, "ready\n")

    async def _metrics(self) -> Reply:
        try:
            from toolbus.monitoring.metrics import exposition
        except ModuleNotFoundError:
            return Reply(501, "Metrics need the package prometheus-client, which the extra toolbus[metrics] has.\n")
        return Reply(200, await exposition(self._problem() is None, self.bus))


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 5

    def do_GET(self) -> None:
        reply = self.server.monitor.answer(self.path)
        body = reply.text.encode()
        self.send_response(reply.status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        with suppress(ConnectionError):
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, host: str, port: int, monitor: Monitor) -> None:
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(host, port, "health checks and metrics")
        self.monitor = monitor
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("A request to the monitor failed.", exc_info=True)


@asynccontextmanager
async def serve_monitor(address: str, started: Callable[[], bool]) -> AsyncIterator[Monitor]:
    """`address` is PORT or HOST:PORT."""
    if (place := split_address(address)) is None:
        raise ConfigError(f"--monitor (TOOLBUS_MONITOR) is {address!r}. Write PORT or HOST:PORT, such as 9464.")
    with _Server(*place, Monitor(started)) as server:
        threading.Thread(target=server.serve_forever, args=(0.2,), name="toolbus monitor", daemon=True).start()
        log.info("Health checks and metrics are at %s.", url_of(server.socket))
        try:
            yield server.monitor
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(server.shutdown)
