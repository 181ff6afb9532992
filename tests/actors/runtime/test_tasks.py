import asyncio
import math
from functools import partial

from toolbus_actors.runtime.tasks import Alarms


async def test_an_alarm_goes_off_after_its_time_unless_it_is_cancelled():
    alarms, loop, rung, last = Alarms(), asyncio.get_running_loop(), [], asyncio.Event()

    def kept():
        rung.append(loop.time() - began)

    def cancelled():
        rung.append(None)

    began = loop.time()
    alarms.add(0.03, kept)
    alarms.add(0.03, cancelled).pop(cancelled)
    alarms.add(math.inf, cancelled)
    alarms.add(0.06, last.set)
    await last.wait()
    [after] = rung
    assert after >= 0.029


async def test_alarms_go_off_in_order_so_that_calls_are_sent_again_in_order():
    alarms, rung, last = Alarms(), [], asyncio.Event()
    for number in range(200):
        alarms.add(0.01, partial(rung.append, number))
    alarms.add(0.01, last.set)
    await last.wait()
    assert rung == list(range(200))
