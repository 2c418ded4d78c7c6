"""A time-out that blames the store only for time in which we could have heard its answer."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_STEPS = 25


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Raises TimeoutError.

    The time passes in steps, and a step that the event loop runs late still counts as one. A plain
    time-out would make a busy replica give up on a healthy store, and so miss others' checkpoints.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def step(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _STEPS, step, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _STEPS, step, _STEPS - 1)
        try:
            return await work
        finally:
            timer.cancel()
