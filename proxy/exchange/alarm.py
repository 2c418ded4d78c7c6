"""A deadline that is set again and again and rarely reached, at the cost of one timer for many."""

import asyncio
import math
from collections.abc import Callable

NEVER = math.inf


class Alarm:
    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring, self._loop = ring, asyncio.get_running_loop()
        self.clock = self._loop.time
        self._due = self._looks_at = NEVER
        self._timer: asyncio.TimerHandle | None = None

    def set(self, due: float) -> None:
        """By `clock`. It replaces any earlier setting."""
        self._due = due
        if due < self._looks_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._looks_at = self._loop.call_at(due, self._look), due

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        del self._ring  # Its owner refers to us.

    def _look(self) -> None:
        due, self._due, self._looks_at = self._due, NEVER, NEVER
        if due <= self.clock():
            self._ring()
        else:
            self.set(due)
