"""Alarms that are far off share a timer, and each still keeps its own time."""

import asyncio
import gc
import weakref

from proxy.exchange.alarm import NEVER, Alarm


async def test_each_rings_once_and_never_early():
    clock, rung = asyncio.get_running_loop().time, asyncio.Queue()
    dues = [clock() + 0.6 + step / 50 for step in range(10)]
    alarms = [Alarm(lambda due=due: rung.put_nowait((due, clock()))) for due in dues]
    for alarm, due in zip(alarms, dues, strict=True):
        alarm.set(due)
    alarms[0].close()
    alarms[0].set(dues[0])
    alarms[1].set(NEVER)
    alarms[2].set(dues[2] + 7200)
    alarms[3].set(clock() + 0.55)
    alarms[3].set(dues[3])

    heard = [await asyncio.wait_for(rung.get(), 30) for _ in dues[3:]]
    assert sorted(due for due, _ in heard) == dues[3:]
    assert all(at >= due for due, at in heard)
    assert rung.empty()
    alarms[2].close()


async def test_one_that_is_brought_forward_does_not_wait_for_the_shared_timer():
    rung = asyncio.Event()
    alarm = Alarm(rung.set)
    alarm.set(alarm.clock() + 7200)
    alarm.set(alarm.clock() + 0.01)
    assert await asyncio.wait_for(rung.wait(), 30)


async def test_a_closed_one_keeps_nothing_alive():
    owner = asyncio.Event()
    alarm, is_alive = Alarm(owner.set), weakref.ref(owner)
    alarm.set(alarm.clock() + 7200)
    alarm.close()
    referrers = [each for each in gc.get_referrers(alarm) if isinstance(each, set)]
    del owner
    assert (is_alive(), referrers) == (None, [])
