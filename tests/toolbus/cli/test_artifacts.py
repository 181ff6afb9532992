import json
import os
import pty
import subprocess
import sys

import anyio
import pytest

from tests.actors.artifacts.support import MIB, noise
from toolbus.testing import open_testbed

DATA = noise(3 * MIB + 1)


@pytest.fixture(scope="module")
async def env(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        await testbed.start()
        yield os.environ | testbed.env | {"TERM": "xterm"}


@pytest.fixture
def artifacts(env, tmp_path):
    async def run(*arguments, **streams):
        command = [sys.executable, "-m", "toolbus", "artifacts", *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return await anyio.to_thread.run_sync(lambda: subprocess.run(command, env=env, cwd=tmp_path, **streams))

    return run


async def test_a_file_is_put_listed_fetched_and_removed(artifacts, tmp_path):
    (tmp_path / "in").write_bytes(DATA)
    put = await artifacts("put", "in", "--principal", "ann\x1b[2J", "--media-type", "a/b")
    id = put.stdout.decode().strip()
    assert (put.returncode, put.stderr) == (0, b"")
    row = (await artifacts("ls", "--principal", "ann\x1b[2J")).stdout.decode().splitlines()[1].split()
    assert [row[0], *row[3:]] == [id, "3.1", "MB", "a/b", "default", "ann\\x1b[2J"]

    (tmp_path / "out").write_bytes(b"old")
    assert b"--force" in (await artifacts("get", id, "out")).stderr
    assert (tmp_path / "out").read_bytes() == b"old"
    await artifacts("get", id, "out", "--force")
    assert (tmp_path / "out").read_bytes() == DATA

    removed = await artifacts("rm", "nope", id)
    assert removed.returncode and removed.stderr == b"toolbus: nope: There is no such artifact.\n"
    assert id not in [entry["id"] for entry in json.loads((await artifacts("ls", "--json")).stdout)]


async def test_pipes_carry_the_bytes_and_a_terminal_gets_only_a_progress_bar(artifacts):
    id = json.loads((await artifacts("put", "-", "--json", input=DATA)).stdout)["id"]
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        assert (await artifacts("get", id, stderr=terminal)).stdout == DATA
        assert b"3.1/3.1 MB" in shown.read(100_000)
        assert b"Name a file" in (await artifacts("get", id, stdout=terminal)).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["put", "missing"], b"no file missing"), (["put", "."], b"folder"), (["get", "x", "out"], b"no such artifact")],
)
async def test_a_mistake_gets_one_line(artifacts, tmp_path, arguments, cause):
    done = await artifacts(*arguments)
    assert done.returncode and cause in done.stderr and done.stderr.count(b"\n") == 1
    assert list(tmp_path.iterdir()) == []
