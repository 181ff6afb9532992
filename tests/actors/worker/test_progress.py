"""Progress that comes too fast is thinned out by the worker, and by the executor if the worker does not."""

import time

import anyio
import msgspec

import toolbus
from tests.kit import until
from tests.promises.hand_worker import hand_worker, spec
from toolbus_contracts.progress import EXECUTOR_PACE, WORKER_PACE
from toolbus_contracts.work import RunProgress

FLOOD = 50_000


def most_since(began, pace):
    return sum(rate.burst + rate.per_second * (time.monotonic() - began) for rate in pace) + 1


async def test_a_tight_loop_is_thinned_out_and_its_last_update_arrives_while_the_tool_runs_on(testbed):
    worker, heard = toolbus.Worker("shop"), []

    @worker.tool(effect="write")
    async def on_loop(ctx: toolbus.Context) -> None:
        """Flood, and go on until the caller has heard the end."""
        for number in range(FLOOD):
            ctx.progress(number)
        await until(lambda: heard and heard[-1].data == FLOOD - 1)

    @worker.tool(effect="write")
    def in_thread(ctx: toolbus.Context) -> None:
        """Flood, and end at once."""
        for number in range(FLOOD):
            ctx.progress(number)

    session = (await testbed.start(worker)).session("chat", principal="ann", tools=list(worker.tools))
    for tool, whole in ("on_loop", WORKER_PACE.copy.burst), ("in_thread", WORKER_PACE.run.burst):
        heard.clear()
        began = time.monotonic()
        assert (await session.call(tool, on_progress=heard.append)).ok
        numbers = [update.data for update in heard]
        assert len(numbers) <= most_since(began, WORKER_PACE)
        assert numbers == sorted(set(numbers)) == [update.number for update in heard]
        assert numbers[:whole] == list(range(whole)) and numbers[-1] == FLOOD - 1


async def test_a_models_text_stays_whole_beside_a_flood(testbed):
    worker, words = toolbus.Worker("models"), [f"word{number} " for number in range(20_000)]

    async def talk(request):
        for number, word in enumerate(words):
            request.stream(word)
            request.ctx.progress({"noise": number})
        return toolbus.ModelReply(text="".join(words), finish_reason="stop")

    worker.add_model(toolbus.Model(talk, provider="acme", model="chatty", capabilities=["text-generation"]))
    session = (await testbed.start(worker)).session("chat", principal="ann", tools=["text-generation"])
    heard = []
    assert (await session.call("text-generation", {"prompt": "go"}, on_progress=heard.append)).ok
    assert "".join(update.data.get("text", "") for update in heard) == "".join(words)
    assert len(heard) < len(words)


async def test_the_executor_drops_the_flood_of_a_worker_that_does_not_hold_back(testbed):
    session = (await testbed.start()).session("chat", principal="ann", tools=["pay"])
    heard = {"noisy": [], "quiet": []}
    began = time.monotonic()
    async with hand_worker(testbed.server.credentials("worker"), "bank") as worker, anyio.create_task_group() as tasks:
        await worker.offer(spec("pay"))
        runs = {}
        for name, updates in heard.items():
            tasks.start_soon(lambda updates=updates: session.call("pay", on_progress=updates.append))
            runs[name] = (await worker.take()).run
        sent = [(runs["noisy"], index) for index in range(10_000)] + [(runs["quiet"], index) for index in range(3)]
        await worker.report(progress=[RunProgress(run=run, index=index, data=msgspec.Raw(b"1")) for run, index in sent])
        for run in runs.values():
            await worker.answer(run, "paid")
    assert EXECUTOR_PACE.copy.burst <= len(heard["noisy"]) <= min(most_since(began, EXECUTOR_PACE), 9_000)
    assert len(heard["quiet"]) == 3
