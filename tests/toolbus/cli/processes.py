"""Running the real `toolbus` command in a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

TOOLBUS = str(Path(sys.executable).with_name("toolbus"))
PATIENCE = 60

WORKER = '''
import os, time
from pathlib import Path
from typing import Any

import toolbus

worker = toolbus.Worker("shop")


def note(name):
    with open("ran.txt", "a") as file:
        print(name, file=file)


@worker.tool(effect="read")
def echo(value: Any = "default") -> Any:
    """Give the value back. [red]\\x1b[2J"""
    return value


@worker.tool(effect="write")
def pay(name: str) -> str:
    """Pay someone."""
    note(name)
    return name


@worker.tool(effect="destructive")
def erase(name: str) -> str:
    """Erase something."""
    note(name)
    return name


@worker.tool(effect="read")
def crash(text: str) -> None:
    """Raise."""
    raise RuntimeError(f"password hunter2 {text}")


@worker.tool(effect="write")
def lose() -> int:
    """Lose track."""
    raise toolbus.OutcomeUnknown("The bank hung up.")


@worker.tool(effect="write", lane=None)
async def block(name: str) -> str:
    """Block the whole event loop until a file of this name exists."""
    note(name)
    while not Path(name).exists():
        time.sleep(0.02)
    return name


@worker.on("call.denied")
def audit(event):
    pass
'''


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Shell:
    """A user's terminal. What it starts is killed when its block ends."""

    def __init__(self, folder: Path, **env: str) -> None:
        self.folder = folder
        kept = {k: v for k, v in os.environ.items() if not k.startswith("TOOLBUS_") or k == "TOOLBUS_NATS_SERVER"}
        # Without bytecode, each command would spend most of its time compiling.
        self.env = kept | {"PYTHONDONTWRITEBYTECODE": ""} | env
        self._started: list[subprocess.Popen] = []
        folder.mkdir(exist_ok=True)
        (folder / "shop.py").write_text(WORKER)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            with process:
                process.kill()

    def run(self, *arguments, code=0, input="", **env):
        done = subprocess.run(
            [TOOLBUS, *map(str, arguments)],
            cwd=self.folder,
            env=self.env | env,
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE * 2,
        )
        assert done.returncode == code, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def error(self, *arguments, code=2, **options) -> str:
        done = self.run(*arguments, code=code, **options)
        [line] = done.stderr.splitlines()
        assert line.startswith("toolbus: ") and not done.stdout
        return line

    def spawn(self, *arguments, **env):
        log = self.folder / f"{len(self._started)}.log"
        with log.open("w") as errors:
            command = [TOOLBUS, *map(str, arguments)]
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env | env, stdout=subprocess.PIPE, stderr=errors, text=True
            )
        process.log = log
        self._started.append(process)
        return process

    def start(self, *arguments, **env):
        process = self.spawn(*arguments, **env)
        process.ready = process.stdout.readline()
        assert process.ready.startswith("ready"), process.log.read_text()
        return process

    def stop(self, *processes):
        for process in processes:
            process.terminate()
            assert process.wait(PATIENCE) == 0, process.log.read_text()

    def runs(self, name) -> int:
        path = self.folder / "ran.txt"
        return path.read_text().split().count(name) if path.exists() else 0
