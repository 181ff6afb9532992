"""`connect_sync`. The bus runs on the tests' event loop, so each test's own code runs in a thread or a process."""

import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from anyio.to_thread import run_sync

import toolbus
from tests.kit import block_until
from toolbus.testing import open_testbed

worker = toolbus.Worker("till")
runs, started = [], threading.Event()

FORKING = """
import os, sys, toolbus

bus = toolbus.connect_sync()
session = bus.session("fork", principal="ann", tools=["pay"])
assert session.call("pay", {"name": "before"}).unwrap() == "before"
children = []
for number in range(3):
    if not (pid := os.fork()):
        # The last one never uses the bus. Each ends as a program does, with its clean-up.
        if number < 2:
            assert session.call("pay", {"name": "shared"}, key="shared").unwrap() == "shared"
            assert session.artifacts.get(session.artifacts.put(b"x")) == b"x"
        sys.exit(0)
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
assert session.call("pay", {"name": "shared"}, key="shared").replayed
"""


@worker.tool(effect="write", lane=None)
async def pay(name: str, ctx: toolbus.Context) -> str:
    """Pay someone."""
    runs.append(name)
    return name


@worker.tool(effect="read")
async def watch(ctx: toolbus.Context) -> None:
    """Report once, and never end."""
    started.set()
    ctx.progress("half")
    await anyio.sleep_forever()


@pytest.fixture(scope="module")
async def running(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        await testbed.start(worker)
        yield testbed


def in_thread(test):
    """Runs a plain test with a bus of its own, while the event loop serves it."""

    def with_bus():
        with toolbus.connect_sync() as bus:
            test(bus, bus.session(test.__name__, principal="ann", tools=["pay", "watch"]))

    async def run(running):
        await run_sync(with_bus)

    return run


@in_thread
def test_calls_approvals_events_and_artifacts_need_no_await(bus, session):
    cursor = bus.cursor()
    parked = session.narrowed(["pay"]).call("pay", {"name": "bob"}, needs_approval=True)
    bus.approve(parked.call_id, by="grace")
    event = next(bus.events(after=cursor, types=["call.succeeded"]))
    assert (event.call_id, event.result().unwrap()) == (parked.call_id, "bob")
    assert b"".join(session.artifacts.stream(session.artifacts.put([b"a", b"b"]))) == b"ab"
    assert isinstance(session, toolbus.SyncSession) and session.principal == "ann"
    with pytest.raises(toolbus.AlreadyDecided):
        bus.deny(parked.call_id, by="grace")
    with pytest.raises(ValueError, match="A principal"):
        bus.session("chat", principal="", tools=[])


@in_thread
def test_a_method_that_the_async_bus_gains_is_there_and_sees_the_callers_context(bus, session):
    request = contextvars.ContextVar("request")

    async def whose(self):
        return request.get()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolbus.Bus, "whose", whose, raising=False)
        request.set("mine")
        assert bus.whose() == "mine"


@in_thread
def test_threads_share_a_session_and_a_key_runs_once(bus, session):
    names = [f"thread-{number % 20}" for number in range(80)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda name: session.call("pay", {"name": name}, key=name).unwrap(), names)) == names
    assert sorted(name for name in runs if name in names) == sorted(set(names))


@in_thread
def test_progress_comes_to_the_calling_thread_and_an_interrupt_there_leaves_the_call(bus, session):
    heard = []

    def interrupt(update):
        heard.append((update.data, threading.current_thread(), len(bus.tools())))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.call("watch", on_progress=interrupt)
    assert heard == [("half", threading.current_thread(), 2)]
    block_until(lambda: bus.calls(session=session.id, state="cancelled"))


@in_thread
def test_a_tool_scope_is_adapted(bus, session):
    scope = session.adapt(toolbus.ToolScope, turn="1")
    call = toolbus.ToolCall("pay", '{"name": "eve"}', "call_1")
    [result] = scope.run([call], step=0)
    assert scope.text_for_model(call, result) == "eve"


@in_thread
def test_closing_ends_the_calls_that_wait_and_refuses_new_ones(bus, session):
    started.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(session.call, "watch")
        assert started.wait(60)
        bus.close()
        with pytest.raises(toolbus.BusUnavailable, match="closed"):
            waiting.result()
    with pytest.raises(toolbus.ConfigError, match="closed"):
        session.call("pay", {"name": "late"})


async def test_a_session_from_before_a_fork_works_in_each_child_and_the_parent_keeps_its_connection(running):
    ended = await anyio.run_process([sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING], check=False)
    assert (ended.returncode, ended.stderr.decode()) == (0, "")
    assert runs.count("shared") == 1


async def test_a_bus_made_at_import_connects_only_when_used_and_follows_each_testbed(running, tmp_path, monkeypatch):
    bus, before = toolbus.connect_sync(), set(threading.enumerate())
    with monkeypatch.context() as patch:
        patch.setenv("TOOLBUS_DIR", str(tmp_path))
        assert "session" in dir(bus) and repr(bus) and not hasattr(bus, "pk")
        with pytest.raises(toolbus.ConfigError, match="No bus found"):
            bus.tools()
    assert len(await run_sync(lambda: bus.tools())) == 2
    async with open_testbed(tmp_path) as other:
        await other.add_core()
        assert await run_sync(lambda: bus.tools()) == []
        bus.close()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "toolbus"]
