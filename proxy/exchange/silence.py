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
        self.clock = self._loop.time
        self._since = self._until = self._looks_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._has_expired = False

    async def read(self, incoming: Incoming, pass_on: PassOn | None = None, until: float = math.inf) -> bytes:
        """Empty once the clock has reached `until`. Raises Refusal."""
        self._since, self._until = self.clock(), until
        if (due := min(until, self._since + self._seconds)) < self._looks_at:
            self._look_at(due)
        try:
            return await incoming.read(pass_on)
        except asyncio.CancelledError:
            has_expired, self._has_expired = self._has_expired, False
            if not has_expired or not self._task or self._task.uncancel():
                raise
            if until < self._since + self._seconds:
                return b""
            raise timed_out() from None
        finally:
            self._since = self._until = math.inf

    def heard(self) -> None:
        """A piece has come and gone while `read` waits."""
        self._since = self.clock()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look_at(self, due: float) -> None:
        self.close()
        self._timer, self._looks_at = self._loop.call_at(due, self._look), due

    def _look(self) -> None:
        due, self._looks_at = min(self._until, self._since + self._seconds), math.inf
        if due <= self.clock() and self._task:
            self._has_expired = True
            self._task.cancel()
        elif due < math.inf:
            self._look_at(due)
