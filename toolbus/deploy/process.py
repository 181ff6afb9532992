"""nats-server as a child that never outlives this process."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from toolbus.deploy.binary import ServerBinary
from toolbus.deploy.files import explained, keep_from_forks
from toolbus_contracts.errors import ConfigError

# `read` returns when the last writer of its pipe is gone, however that process ended. The watchdog then kills its own
# process group, which holds the server; unlike a bare pid, that cannot have passed to another process.
_WATCHDOG = "trap '' HUP INT TERM; read -r _; kill -s KILL 0"
_MAX_LOG_BYTES = 10 * 1024 * 1024
_STOP_PATIENCE = 10


class PortInUse(ConfigError):
    """Another program listens on a port of the config."""


class NatsProcess:
    """A server in a process group of its own, which a terminal's Ctrl-C does not reach. It can be started again.

    `holds` are file descriptors, such as locks, that stay open for as long as the server lives.
    """

    def __init__(self, binary: ServerBinary, config: Path, log: Path, *, holds: Sequence[int] = ()) -> None:
        self.binary = binary
        self.config = Path(config)
        self.log = Path(log)
        self._holds = holds
        self._server: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        if self._server is None:
            raise RuntimeError("nats-server has not been started.")
        return self._server.pid

    @property
    def running(self) -> bool:
        return self._server is not None and self._server.poll() is None

    def start(self, timeout: float = 120) -> None:
        """Returns once the server accepts clients. A large store takes a while to open."""
        if self._server is not None:
            try:
                # A server that was just sent SIGKILL takes a moment to go.
                self._server.wait(_STOP_PATIENCE)
            except subprocess.TimeoutExpired:
                raise RuntimeError("nats-server is already running.") from None
        self.kill()
        try:
            with explained(f"start {self.binary.path} with its log in {self.log}"):
                offset = self._spawn()
            self._await_ready(offset, timeout)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Let the server close its store, and kill it if it will not."""
        try:
            if self._server is not None:
                self._server.terminate()
                self._server.send_signal(signal.SIGCONT)
                self._server.wait(_STOP_PATIENCE)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        for process in (self._server, self._watchdog):
            if process is not None:
                with process:
                    process.kill()
        self._watchdog = None

    def _spawn(self) -> int:
        """Returns where this run's lines begin in the log."""
        if self.log.exists() and self.log.stat().st_size > _MAX_LOG_BYTES:
            self.log.replace(f"{self.log}.old")
        # The watchdog comes first, so that there is no instant with a server and no watchdog.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            process_group=0,
        )
        assert self._watchdog.stdin is not None
        keep_from_forks(self._watchdog.stdin)
        with open(os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as log:
            offset = log.tell()
            self._server = subprocess.Popen(
                [self.binary.path, "--config", self.config],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=self._holds,
                process_group=self._watchdog.pid,
            )
        return offset

    def _await_ready(self, offset: int, timeout: float) -> None:
        """The log tells, not the port: whatever answers on the port may be another program."""
        deadline = time.monotonic() + timeout
        text = ""
        with self.log.open(encoding="utf-8", errors="replace") as log:
            log.seek(offset)
            while True:
                was_running = self.running
                text += log.read()
                if not was_running:
                    cause = _cause(text)
                    kind = PortInUse if "address already in use" in cause else ConfigError
                    raise kind(f"nats-server did not start: {cause}. Its log is {self.log}.")
                if _is_ready(text):
                    return
                if time.monotonic() > deadline:
                    raise ConfigError(f"nats-server did not start within {timeout:g} s. Its log is {self.log}.")
                time.sleep(0.005)


def _is_ready(log: str) -> bool:
    # A node opens its cluster port last, and that can still fail.
    awaits_routes = "Starting JetStream cluster" in log and "Listening for route connections" not in log
    return "Listening for client connections" in log and "Server is ready" in log and not awaits_routes


def _cause(log: str) -> str:
    if fatal := re.search(r"\[FTL\] (.*)|^nats-server: (.*)", log, re.MULTILINE):
        return fatal[1] or fatal[2]
    return log.strip().rpartition("\n")[2] or "it ended without a word"
