"""A deadline that is set again and again and rarely reached, at the cost of one timer for many."""

import asyncio
import math
from collections.abc import Callable
from contextvars import Context

NEVER = math.inf
_NEAR_SECONDS = 0.5

_Moment = tuple[asyncio.AbstractEventLoop, float]
# Alarms that are far off share a timer, at a round time within the last quarter of their wait.
_far_off: dict[_Moment, set["Alarm"]] = {}


class Alarm:
    __slots__ = ("_among", "_due", "_looks_at", "_loop", "_ring", "_timer", "clock")

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring, self._loop = ring, asyncio.get_running_loop()
        self.clock = self._loop.time
        self._due = self._looks_at = NEVER
        self._timer: asyncio.TimerHandle | None = None
        self._among: set[Alarm] | None = None

    def set(self, due: float) -> None:
        """By `clock`. It replaces any earlier setting."""
        self._due = due
        if due < self._looks_at:
            self._stop_looking()
            if (wait := due - self.clock()) < _NEAR_SECONDS:
                self._timer, self._looks_at = self._loop.call_at(due, self._look), due
                return
            self._looks_at = due - due % 2.0 ** (math.frexp(wait)[1] - 3)
            if (among := _far_off.get(moment := (self._loop, self._looks_at))) is None:
                among = _far_off[moment] = set()
                self._loop.call_at(self._looks_at, Alarm._look_at_all, moment, context=Context())
            among.add(self)
            self._among = among

    def close(self) -> None:
        """It rings no more, whatever is set."""
        self._stop_looking()
        self._looks_at, self._ring = -NEVER, _silent  # Its owner refers to us.

    def _stop_looking(self) -> None:
        if self._among:
            self._among.discard(self)
        elif self._timer:
            self._timer.cancel()
        self._among = self._timer = None

    @staticmethod
    def _look_at_all(moment: _Moment) -> None:
        among = _far_off.pop(moment)
        while among:
            among.pop()._look()

    def _look(self) -> None:
        due, self._due, self._looks_at = self._due, NEVER, NEVER
        self._among = self._timer = None
        if due <= self.clock():
            self._ring()
        else:
            self.set(due)


def _silent() -> None:
    pass
