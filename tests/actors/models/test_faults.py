"""Model calls whose worker or executor goes away."""

import signal

import anyio
import anyio.to_thread

import toolbus
from tests.actors.models.test_routing import HI, TEXT, text_model, tried
from tests.promises.deployed import deploy
from tests.toolbus.cli.processes import Shell
from toolbus import ModelError
from toolbus.core import Core

DOOMED = """
import anyio, toolbus

async def run(request):
    request.stream("half a")
    await anyio.sleep_forever()

worker = toolbus.Worker("doomed")
worker.add_model(toolbus.Model(run, provider="acme", model="doomed", capabilities=["text-generation"]))
"""


async def test_a_killed_workers_calls_fall_back_within_four_requests(tmp_path):
    asked, down = [], ModelError("model-unavailable")
    spare = toolbus.Worker("spare")
    for rank in range(1, 5):
        spare.add_model(text_model(f"down{rank}", provider="zeta", rank=rank, fails=down, asked=asked))
    spare.add_model(text_model("good", rank=9))
    users = ("--app", "shop", "--worker", f"doomed={TEXT}", "--worker", f"spare={TEXT}")
    async with deploy(tmp_path / "bus", *users) as bus:
        with Shell(tmp_path / "shell") as shell:
            async with Core(bus.credentials("core"), toolbus.Settings(lease=2), bus.folder).serve():
                (shell.folder / "doomed.py").write_text(DOOMED)
                creds = bus.deployment.credentials_path("doomed")
                process = await anyio.to_thread.run_sync(shell.start, "worker", "doomed.py", "--creds", creds)
                async with spare.serve(creds=bus.deployment.credentials_path("spare")):
                    session = (await bus.connect("shop")).session("s", principal="p", tools=[TEXT])
                    any_model = await session.submit(TEXT, HI)
                    pinned = await session.submit(TEXT, HI, model="doomed")
                    updates = []

                    def kill(update):
                        updates.append(update.data)
                        process.send_signal(signal.SIGKILL)

                    saved = await session.call(TEXT, HI, provider="acme", on_progress=kill)
                    any_model, pinned = [await session.wait(each.call_id) for each in (any_model, pinned)]
    lost = ("doomed", "worker-lost")
    assert (tried(saved), updates) == ([lost, ("good", None)], [{"text": "half a"}, {"text": "", "restart": True}])
    assert (pinned.error.code, pinned.error.ran, tried(pinned)) == ("no-model", "maybe", [lost])
    assert (any_model.error.code, any_model.attempts, asked) == ("model-unavailable", 4, ["down1", "down2", "down3"])


async def test_a_new_executor_keeps_a_retry_after_and_waits_for_a_model_that_is_slow_to_come_back(testbed):
    asked = []
    limited, late = toolbus.Worker("limited"), toolbus.Worker("late")
    limited.add_model(text_model("a", fails=ModelError("model-rate-limited", retry_after=900), asked=asked))
    late.add_model(text_model("b", rank=1))
    bus = await testbed.start(limited, lease=60)
    session = bus.session("s", principal="p", tools=[TEXT])
    copy = await testbed.add_worker(late)
    assert (await session.call(TEXT, HI)).ok
    parked = await session.call(TEXT, HI, model="b", needs_approval=True)
    await copy.stop()
    await testbed.core.stop()
    await testbed.add_core()

    await bus.approve(parked.call_id, by="ops")
    assert ((await session.call(TEXT, HI)).error.code, asked) == ("model-rate-limited", ["a"])
    await testbed.add_worker(late)
    assert (await session.wait(parked.call_id)).ok


async def test_a_change_of_executor_costs_no_request_and_leaves_no_hole_in_the_stream(serve, testbed):
    asked, shown = [], []
    began, leaderless, whole = anyio.Event(), anyio.Event(), anyio.Event()

    async def run(request):
        asked.append(request)
        request.stream("one ")
        await leaderless.wait()
        request.stream("two")
        await whole.wait()
        return toolbus.ModelReply(text="one two")

    def show(update):
        shown[:] = [*([] if update.data.get("restart") else shown), update.data["text"]]
        (whole if "".join(shown) == "one two" else began).set()

    async def follow():
        assert tried(await session.call(TEXT, HI, on_progress=show)) == [("a", None)]

    session = await serve(toolbus.Model(run, provider="acme", model="a", capabilities=[TEXT], timeout=30))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow)
        await began.wait()
        await testbed.core.stop()
        leaderless.set()
        await testbed.add_core()
    assert len(asked) == 1


async def test_a_call_whose_fallback_stays_busy_ends_with_the_first_models_error(testbed):
    down, busy = toolbus.Worker("down"), toolbus.Worker("busy", concurrency=1)
    down.add_model(text_model("a", fails=ModelError("model-unavailable")))
    busy.add_model(text_model("b", rank=1, delay=60))
    session = (await testbed.start(down, busy)).session("s", principal="p", tools=[TEXT])
    blocker = await session.submit(TEXT, HI, model="b")
    assert (await session.call(TEXT, HI, start_within=1.5)).error.code == "model-unavailable"
    await session.cancel(blocker.call_id)


async def test_the_command_line_chooses_models_and_shows_their_health(serve, testbed, tmp_path):
    down = text_model("a", fails=ModelError("model-rate-limited", retry_after=900), tags=["eu"])
    await serve(down, text_model("b", rank=1), text_model("c", rank=2, tags=["eu"]))

    def use(shell):
        result = shell.json("call", TEXT, '{"prompt": "hi"}', "--tag", "eu", "--provider", "acme")
        assert [each["model"] for each in result["tried"]] == ["a", "c"]
        first, second = shell.run("models").stdout.splitlines()[1:3]
        assert first.startswith("acme/a") and "cooling for" in first and second.endswith("healthy")
        shell.error("call", TEXT, '{"prompt": "hi"}', "--provider-options", '{"seed": 1}')

    with Shell(tmp_path / "shell", **testbed.env) as shell:
        await anyio.to_thread.run_sync(use, shell)
