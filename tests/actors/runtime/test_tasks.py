import asyncio
import math

from toolbus_actors.runtime.tasks import Alarms


async def test_an_alarm_goes_off_after_its_time_unless_it_is_cancelled():
    alarms, loop, rung, last = Alarms(), asyncio.get_running_loop(), [], asyncio.Event()

    def kept():
        rung.append(loop.time() - began)

    def cancelled():
        rung.append(None)

    began = loop.time()
    alarms.add(0.03, kept)
    alarms.add(0.03, cancelled).discard(cancelled)
    alarms.add(math.inf, cancelled)
    alarms.add(0.06, last.set)
    await last.wait()
    [after] = rung
    assert after >= 0.029
