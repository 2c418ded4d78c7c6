"""The provider's frames on their way to one lane."""

import asyncio
from collections import deque

from proxy.exchange.alarm import NEVER, Alarm
from proxy.exchange.ports import PassOn
from proxy.responses.reply import Event

Frame = tuple[Event, bytes]
DELTA = Event(type="response.delta")  # stands for any, which is then not parsed

_NO_FRAME = DELTA, b""
_MAX_FRAMES = 256
_MAX_BYTES = 1 << 20


class Inbox:
    def __init__(self) -> None:
        self.frames: deque[Frame] = deque()
        self.handled = asyncio.Event()  # the lane has dealt with every frame, and waits for more
        self.is_closed = False
        self.pass_on: PassOn | None = None  # while the lane waits, and need not be woken for deltas
        self._bytes = 0  # put since the lane last caught up
        self.taken = _NO_FRAME  # the last that `get` gave, until the lane waits again
        self.alarm = Alarm(self.wake)
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None

    def put(self, event: Event, frames: list[bytes]) -> bool:
        """Returns whether to wait for `handled`: a slow client slows the provider, and fills no memory."""
        if not self.frames:
            self.handled.clear()
            self.wake()
        self.frames += [(event, data) for data in frames]
        self._bytes += sum(map(len, frames))
        return len(self.frames) > _MAX_FRAMES or self._bytes > _MAX_BYTES

    def lets_deltas_by(self) -> bool:
        """Whether those that have just come may go to the client, with no need to wake the lane."""
        if self.frames or not self.pass_on:
            return False
        self.pass_on(b"")
        return True

    def take_deltas(self) -> list[bytes]:
        frames, deltas = self.frames, []
        while frames and frames[0][0] is DELTA:
            deltas.append(frames.popleft()[1])
        return deltas

    async def close(self) -> None:
        """Returns once the lane has passed on what had arrived."""
        self.is_closed = True
        self.handled.clear()
        self.wake()
        await self.handled.wait()

    def wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    async def get(self, until: float | None = None) -> Frame | None:
        """None if the lane was woken, or the loop's clock has reached `until`."""
        if not self.frames:
            self._bytes, self.taken = 0, _NO_FRAME
            self.handled.set()
            self._news = self._loop.create_future()
            self.alarm.set(NEVER if until is None else until)
            await self._news
            if not self.frames:
                return None
        self.taken = self.frames.popleft()
        return self.taken
