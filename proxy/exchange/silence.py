"""Gives up on a provider that has stopped sending, with one timer however many pieces it sends."""

import asyncio

from proxy.exchange.alarm import NEVER, Alarm
from proxy.exchange.ports import Incoming, PassOn
from proxy.responses.errors import Refusal


def timed_out() -> Refusal:
    return Refusal(504, "upstream_timeout", "The upstream did not answer in time.")


class Silence:
    """Only time spent in `read` counts: a slow client, or a compaction, is no silence of the provider's."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._task, self._alarm = seconds, asyncio.current_task(), Alarm(self._expire)
        self.clock = self._alarm.clock
        self._gives_up_at = self._until = NEVER
        self._has_expired = False

    async def read(self, incoming: Incoming, pass_on: PassOn | None = None, until: float = NEVER) -> bytes:
        """Empty once the clock has reached `until`. Raises Refusal."""
        self._until = until
        self.heard()
        try:
            return await incoming.read(pass_on)
        except asyncio.CancelledError:
            has_expired, self._has_expired = self._has_expired, False
            if not has_expired or not self._task or self._task.uncancel():
                raise
            if until < self._gives_up_at:
                return b""
            raise timed_out() from None
        finally:
            self._alarm.set(NEVER)

    def heard(self) -> None:
        """A piece has come and gone while `read` waits."""
        due = self._gives_up_at = self.clock() + self._seconds
        self._alarm.set(due if due < self._until else self._until)

    def close(self) -> None:
        self._alarm.close()

    def _expire(self) -> None:
        if self._task:
            self._has_expired = True
            self._task.cancel()
