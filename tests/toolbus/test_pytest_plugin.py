"""The plugin as a project that has installed toolbus meets it: in a pytest of its own, with none of our settings."""

import subprocess
import sys
from pathlib import Path

import psutil

PROJECT = '''
import pytest
import toolbus

worker = toolbus.Worker("sums")

@worker.tool(effect="read")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

async def check(testbed):
    bus = await testbed.start(worker)
    result = await bus.session("s", principal="p", tools=["add"]).call("add", {"a": 1, "b": 2})
    assert result.unwrap() == 3
'''


# pytest-asyncio warns of every project that leaves this unset.
WITH_ASYNCIO = ("-o", "asyncio_default_fixture_loop_scope=function")


def run_project(folder: Path, tests: str, *options: str) -> str:
    (folder / "test_project.py").write_text(PROJECT + tests)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", "--basetemp", str(folder / "tmp"), *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    left = [found for found in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(found.info["cmdline"] or [])]
    assert left == []
    return done.stdout + done.stderr


def test_the_fixture_serves_anyio_and_pytest_asyncio_tests_side_by_side(tmp_path):
    tests = """
@pytest.mark.anyio
async def test_with_anyio(testbed):
    await check(testbed)

@pytest.mark.asyncio
async def test_with_asyncio(testbed):
    await check(testbed)
"""
    assert "2 passed in" in run_project(tmp_path, tests, *WITH_ASYNCIO)


def test_the_fixture_needs_no_marker_in_the_auto_mode_of_pytest_asyncio(tmp_path):
    tests = """
@pytest.fixture
async def checked(testbed):
    await check(testbed)
    return await testbed.connect()

async def test_through_a_fixture_of_the_project(checked):
    assert len(await checked.calls()) == 1
"""
    assert "1 passed in" in run_project(tmp_path, tests, *WITH_ASYNCIO, "--asyncio-mode=auto")


def test_without_pytest_asyncio_the_fixture_works_and_a_plain_test_is_told_what_to_change(tmp_path):
    tests = """
@pytest.mark.anyio
async def test_with_anyio(testbed):
    await check(testbed)

def test_plain(testbed):
    pass
"""
    output = run_project(tmp_path, tests, "-p", "no:asyncio")
    assert "1 passed, 1 error in" in output
    assert "Mark it with @pytest.mark.anyio" in output
