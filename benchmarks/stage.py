"""A temporary folder and the processes of one measurement. All of them end with it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil

ROOT = Path(__file__).parent.parent


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def server_of(dev_pid: int) -> psutil.Process:
    """The nats-server that a `toolbus dev` has started."""
    (server,) = [child for child in psutil.Process(dev_pid).children() if child.name().startswith("nats-server")]
    return server


class Stage:
    def __enter__(self) -> Self:
        self.stack = ExitStack()
        # /tmp is often in memory, where a flush costs nothing. /var/tmp must outlast a reboot.
        temporary = tempfile.TemporaryDirectory(prefix="toolbus-bench-", dir="/var/tmp")
        self.folder = Path(self.stack.enter_context(temporary))
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("TOOLBUS_", "PYTHONDONTWRITE"))
        }
        self.env = inherited | {"PYTHONPATH": str(ROOT), "TOOLBUS_DIR": str(self.folder / "bus")}
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def start(self, *command: object, **options: Any) -> "subprocess.Popen[bytes]":
        log = self.stack.enter_context((self.folder / "log").open("ab"))
        defaults = {"stdout": log, "stderr": log, "env": self.env, "cwd": self.folder}
        process = subprocess.Popen([str(part) for part in command], **defaults | options)
        self.stack.callback(_stop, process)
        return process

    def start_server(self, port: int, *command: object, **options: Any) -> None:
        process = self.start(*command, **options)
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.05)
        raise self.failure(command)

    def start_toolbus(self, *arguments: object, **env: object) -> "subprocess.Popen[bytes]":
        """Returns once the command has printed `ready`."""
        extra = {name: str(value) for name, value in env.items()}
        process = self.start(sys.executable, "-m", "toolbus", *arguments, stdout=subprocess.PIPE, env=self.env | extra)
        if not any(b"ready" in line for line in process.stdout or ()):
            raise self.failure(arguments)
        return process

    def failure(self, command: object) -> SystemExit:
        return SystemExit(f"{command} failed:\n{(self.folder / 'log').read_text(errors='replace')[-3000:]}")


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.communicate(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
