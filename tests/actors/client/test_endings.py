"""What a caller is left with when its connection closes, or it crosses into another process."""

import asyncio
import pickle
import sys
from types import ModuleType

import anyio
import pytest
from anyio.to_thread import run_sync

import toolbus
from tests.kit import until
from toolbus.testing import open_testbed

worker = toolbus.Worker("till")


@worker.tool(effect="write")
async def pay(ctx: toolbus.Context) -> None:
    """Decline."""
    raise toolbus.ToolError("No funds.", code="no-funds")


@worker.tool(effect="read")
async def watch(ctx: toolbus.Context) -> None:
    """Report once, and never end."""
    ctx.progress("half")
    await anyio.sleep_forever()


@pytest.fixture(scope="module")
async def bus(tmp_path_factory):
    async with open_testbed(tmp_path_factory.mktemp("bus")) as testbed:
        yield await testbed.start(worker)


async def test_closing_ends_every_call_of_a_burst_with_the_key_to_send_again(testbed):
    async with toolbus.connect() as bus:
        session = bus.session("chat", principal="ann", tools=["pay"])
        # No core runs, so none is answered, and most wait for a place in the send window.
        calls = [asyncio.create_task(session.call("pay", key=f"key-{number}")) for number in range(1100)]
        await asyncio.sleep(0)
    with anyio.fail_after(30):
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [(type(error), error.key) for error in errors] == [(toolbus.BusUnavailable, f"key-{n}") for n in range(1100)]


async def test_a_closed_bus_refuses_any_number_of_calls(bus):
    async with toolbus.connect() as closed:
        session = closed.session("chat", principal="ann", tools=["pay"])
    with anyio.fail_after(30):
        for _ in range(600):
            with pytest.raises(toolbus.ConfigError, match="closed"):
                await session.call("pay")


async def test_an_interrupt_that_also_closes_a_blocking_bus_still_drops_the_call(bus):
    def interrupt(update):
        raise KeyboardInterrupt

    def script():
        with pytest.raises(KeyboardInterrupt), toolbus.connect_sync() as blocking:
            blocking.session("script", principal="ann", tools=["watch"]).call("watch", on_progress=interrupt)

    await run_sync(script)
    with anyio.fail_after(30):
        await until(lambda: bus.calls(session="script", state="cancelled"))


@pytest.mark.parametrize("how", ["plain", "async", "blocking", "scope"])
async def test_an_error_in_on_progress_reaches_the_caller_and_drops_the_read(bus, how):
    def fail(*_):
        raise KeyError

    async def fail_later(*_):
        await anyio.lowlevel.checkpoint()
        fail()

    def script():
        with toolbus.connect_sync() as blocking:
            blocking.session(how, principal="ann", tools=["watch"]).call("watch", on_progress=fail_later, timeout=5)

    session = bus.session(how, principal="ann", tools=["watch"])
    with pytest.raises(KeyError):
        if how == "blocking":
            await run_sync(script)
        elif how == "scope":
            # All but the last call of a step are submitted, and then waited for.
            scope = toolbus.ToolScope(session, turn="t", on_progress=lambda call, _: call.id == "a" and fail())
            await scope.run([toolbus.ToolCall("watch", {}, id) for id in "ab"], step=0)
        else:
            await session.call("watch", on_progress=fail if how == "plain" else fail_later)
    with anyio.fail_after(10):
        assert {(await bus.wait(each.call_id)).state for each in await bus.calls(session=how)} == {"cancelled"}


async def test_a_failed_call_can_be_raised_in_another_process(bus):
    result = await bus.session("pool", principal="ann", tools=["pay"]).call("pay")
    with pytest.raises(toolbus.CallFailed) as raised:
        result.unwrap()
    # As Celery and multiprocessing do.
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.error, copy.result.for_model()) == (str(raised.value), result.error, result.for_model())


async def test_a_call_works_while_another_thread_is_importing_opentelemetry(bus, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", ModuleType("opentelemetry.trace"))
    with anyio.fail_after(30):
        assert (await bus.session("import", principal="ann", tools=["pay"]).call("pay")).error.code == "no-funds"


async def test_a_blocking_session_is_the_same_on_a_new_connection_whatever_became_of_its_arguments(bus, monkeypatch):
    def script():
        with toolbus.connect_sync() as blocking:
            claims = {"tenant": "a"}
            session = blocking.session("chat", principal="ann", tools=iter(["pay", "watch"]), claims=claims)
            narrow = session.narrowed(iter(["pay"]))
            claims["tenant"] = "b"
            # It then connects again, as after a fork.
            monkeypatch.delenv("TOOLBUS_URL")
            return session.tools, narrow.tools, session.claims, narrow.claims

    assert await run_sync(script) == (["pay", "watch"], ["pay"], {"tenant": "a"}, {"tenant": "a"})


SEED = "SU" + "A" * 56


@pytest.mark.parametrize(
    "text",
    [
        f'{{"urls": ["nats://127.0.0.1:1"], "user": "shop", "password": "{SEED}"}}',
        f"-----BEGIN USER NKEY SEED-----\n{SEED}\n------END USER NKEY SEED------",
        f"-----BEGIN USER NKEY SEED----- {SEED} ------END USER NKEY SEED------",
        SEED,
    ],
    ids=["json", "creds", "creds on one line", "seed"],
)
async def test_credentials_that_are_given_in_place_of_their_path_are_not_quoted(text, monkeypatch):
    monkeypatch.setenv("TOOLBUS_CREDS", text)
    with pytest.raises(toolbus.ConfigError, match="the path of") as raised:
        await toolbus.connect().__aenter__()
    assert SEED not in str(raised.value)
