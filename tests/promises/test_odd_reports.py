"""Nothing that a worker says about a call that it holds ends the executor's term, or spoils the journal."""

from tests.promises.hand_worker import hand_worker, spec
from tests.promises.harness import restart_core
from toolbus_contracts import subjects
from toolbus_contracts.work import Beat


async def test_steps_with_the_deepest_schemas_and_the_longest_waits_are_survived(testbed):
    bus = await testbed.start()
    async with hand_worker(testbed.server.credentials("worker"), "hand") as worker:
        await worker.offer(spec("order", calls=[]))
        call = await bus.session("chat", principal="ann", tools=["order"]).submit("order")
        run, work = (await worker.take()).run, subjects.work("hand")
        odd = [f'"schema":{{"default":{"[" * depth}{"]" * depth}}}' for depth in range(940, 1000)]
        odd += ['"seconds":1.7e308', '"until":1.7e308', '"until":-1.7e308', f'"seen":{10**30}', '"seen":-1']
        for number, field in enumerate(odd):
            ask = f'{{"run":"{run}","step":"wait:{number}:go",{field}}}'
            await worker.nc.publish(work, f'{{"type":"FlowReport","instance":"by-hand","asks":[{ask}]}}'.encode())
        await worker.ask(work, Beat(instance="by-hand"))
    await restart_core(testbed, cold=True)
    await bus.cancel(call.call_id)
    assert "CancelRequested" in repr((await bus.history(call.call_id)).records)
