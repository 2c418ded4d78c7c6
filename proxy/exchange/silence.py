"""Gives up on a provider that has stopped sending, with one timer however many pieces it sends."""

import asyncio
import math

from proxy.exchange.ports import Incoming, PassOn
from proxy.responses.errors import Refusal


def timed_out() -> Refusal:
    return Refusal(504, "upstream_timeout", "The upstream did not answer in time.")


class Silence:
    """Only time spent in `read` counts: a slow client, or a compaction, is no silence of the provider's."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()
        self._since = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._has_expired = False

    async def read(self, incoming: Incoming, pass_on: PassOn | None = None) -> bytes:
        """Raises Refusal."""
        self._since = self._loop.time()
        self._timer = self._timer or self._loop.call_later(self._seconds, self._look)
        try:
            return await incoming.read(pass_on)
        except asyncio.CancelledError:
            has_expired, self._has_expired = self._has_expired, False
            if has_expired and self._task and not self._task.uncancel():
                raise timed_out() from None
            raise
        finally:
            self._since = math.inf

    def heard(self) -> None:
        """A piece has come and gone while `read` waits."""
        self._since = self._loop.time()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self) -> None:
        left, self._timer = self._since + self._seconds - self._loop.time(), None
        if left <= 0 and self._task:
            self._has_expired = True
            self._task.cancel()
        elif left < math.inf:
            self._timer = self._loop.call_later(left, self._look)
