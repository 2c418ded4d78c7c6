"""The provider's frames on their way to one lane."""

import asyncio
import contextlib
from collections import deque

from proxy.exchange.ports import PassOn
from proxy.responses.reply import Event

Frame = tuple[Event, bytes]
DELTA = Event(type="response.delta")  # stands for any, which is then not parsed

_MAX_FRAMES = 256
_MAX_BYTES = 1 << 20


class Inbox:
    def __init__(self) -> None:
        self.frames: deque[Frame] = deque()
        self.handled = asyncio.Event()  # the lane has dealt with every frame, and waits for more
        self.is_closed = False
        self.pass_on: PassOn | None = None  # while the lane waits, and need not be woken for deltas
        self._bytes = 0  # put since the lane last caught up
        self._news = asyncio.Event()

    def put(self, frame: Frame) -> bool:
        """Returns whether to wait for `handled`: a slow client slows the provider, and fills no memory."""
        if not self.frames:
            if self.pass_on and self.pass_on(frame[1]):
                return False
            self.handled.clear()
            self._news.set()
        self.frames.append(frame)
        self._bytes += len(frame[1])
        return len(self.frames) > _MAX_FRAMES or self._bytes > _MAX_BYTES

    def take_deltas(self) -> list[bytes]:
        frames, deltas = self.frames, []
        while frames and frames[0][0] is DELTA:
            deltas.append(frames.popleft()[1])
        return deltas

    async def close(self) -> None:
        """Returns once the lane has passed on what had arrived."""
        self.is_closed = True
        self.handled.clear()
        self._news.set()
        await self.handled.wait()

    def wake(self) -> None:
        self._news.set()

    async def get(self, until: float | None = None) -> Frame | None:
        """None if the lane was woken, or the loop's clock has reached `until`."""
        if not self.frames:
            self._bytes = 0
            self.handled.set()
            self._news.clear()
            if until is None:
                await self._news.wait()
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(until):
                        await self._news.wait()
        return self.frames.popleft() if self.frames else None
