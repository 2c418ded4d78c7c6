"""A lane of a WebSocket for the driver: a frame to the provider for each try, and frames to the client."""

import asyncio
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from aiohttp import WSCloseCode

from proxy.exchange.ports import Head, PassOn, Transport
from proxy.exchange.silence import timed_out
from proxy.responses.amend import events_of
from proxy.responses.errors import Refusal
from proxy.responses.reply import Event, Reply, read_event
from proxy.responses.wire import Json
from proxy.server.websocket.connection import Connection
from proxy.server.websocket.inbox import DELTA, Inbox

T = TypeVar("T")
_FRAMES = Head(framing="frames")


class Line(Protocol):
    """A lane, as one of its requests sees it."""

    name: str
    inbox: Inbox

    async def submit(self, data: bytes) -> None: ...

    async def next_frame(self, until: float | None = None) -> bytes | None:
        """Of the response in flight. Empty if the wait ended with none; None once the provider has gone."""

    def is_ended_by(self, reply: Reply) -> bool: ...

    def attempt_ended(self, reply: Reply) -> None: ...

    async def patiently(self, work: Awaitable[T]) -> T: ...


class _Frames:
    head = _FRAMES

    def __init__(self, line: Line, first: bytes | None) -> None:
        self._line, self._first, self.has_ended = line, first or b"", first is None

    def ready(self) -> bytes:
        return self._first

    async def read(self, pass_on: PassOn | None = None) -> bytes:
        self._line.inbox.pass_on = pass_on
        try:
            frame = await self._line.next_frame()
        finally:
            self._line.inbox.pass_on = None
        self.has_ended = frame is None
        return frame or b""

    def event_of(self, piece: bytes) -> Event:
        event, data = self._line.inbox.taken
        return event if data is piece and event is not DELTA else read_event(piece)

    def waiting_deltas(self) -> list[bytes]:
        return self._line.inbox.take_deltas()

    def is_ended_by(self, reply: Reply) -> bool:
        self.has_ended = self.has_ended or self._line.is_ended_by(reply)
        return self.has_ended

    def close(self, reply: Reply) -> None:
        self._line.attempt_ended(reply)


class FrameTransport(Transport):
    def __init__(self, connection: Connection, line: Line, request: bytes, begun: bytes = b"") -> None:
        """`begun` is the first frame of a response that the provider began by itself."""
        self._connection, self._line, self._request, self._begun = connection, line, request, begun

    async def send(self, body: bytes | None) -> _Frames:
        first: bytes | None
        first, self._begun = self._begun, b""
        if not first:
            await self._line.submit(self._request if body is None else body)
        clock = asyncio.get_running_loop().time
        until = clock() + self._connection.lifecycle.config.settings.silence_seconds
        while first == b"":
            if clock() >= until:
                raise timed_out()
            first = await self._line.next_frame(until)
        return _Frames(self._line, first)

    async def open(self, headers: dict[str, str], *, is_edited: bool) -> None:
        """Frames have no headers."""

    async def write(self, pieces: list[bytes], *, is_last: bool) -> None:
        outlet = self._connection.outlet
        if not outlet.has_room_for(pieces):
            return await outlet.send(*pieces)
        outlet.send_soon(pieces, is_last=is_last or not self._line.inbox.frames)

    def takes_at_once(self, pieces: list[bytes]) -> bool:
        return self._connection.outlet.has_room_for(pieces)

    async def break_off(self, refusal: Refusal) -> None:
        await self._connection.refuse(self._line.name, refusal)
        if refusal.status == 504:  # A late answer would be taken for the next request's.
            await self._connection.client.close(code=WSCloseCode.BAD_GATEWAY)

    async def answer(self, response: Json, headers: dict[str, str], *, is_stream: bool) -> None:
        for event in events_of(response):
            await self._connection.tell(self._line.name, event)

    def patiently(self, work: Awaitable[T]) -> Awaitable[T]:
        return self._line.patiently(work)
