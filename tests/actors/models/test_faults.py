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
