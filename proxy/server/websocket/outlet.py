"""Text frames on their way to the client. aiohttp would make a system call for each."""

import asyncio
from functools import lru_cache
from typing import Literal

from aiohttp import WSMsgType, web
from aiohttp.abc import AbstractStreamWriter

ClientSocket = web.WebSocketResponse[Literal[False]]

SHORT_BYTES = 1 << 16
_MOST_AT_ONCE = 256


class Outlet:
    def __init__(
        self, client: ClientSocket, writer: AbstractStreamWriter, protocol: web.RequestHandler
    ) -> None:
        self._client, self._writer, self._protocol = client, writer, protocol
        self._loop = asyncio.get_running_loop()
        self._soon: list[bytes] = []

    async def send(self, *frames: bytes) -> None:
        """Raises ConnectionError."""
        are_short = max(map(len, frames), default=0) < SHORT_BYTES
        if are_short and len(self._soon) + len(frames) > 1 and not self._client.closed:
            due, self._soon = [*self._soon, *frames], []
            return await self._writer.write(_framed(due))
        self.flush()  # They may be another lane's, whose next would overtake them while we wait.
        for data in frames:
            await self._client.send_frame(data, WSMsgType.TEXT)

    def has_room_for(self, frames: list[bytes]) -> bool:
        """Whether they can be sent with no wait."""
        if max(map(len, frames), default=0) >= SHORT_BYTES or len(self._soon) > _MOST_AT_ONCE:
            return False
        return bool(self._soon or (not self._protocol.writing_paused and self._open_socket()))

    def send_soon(self, frames: list[bytes], *, is_last: bool) -> None:
        """With the others of this turn of the loop, unless no more are to be expected."""
        if frames and not (self._soon or is_last):
            self._loop.call_soon(self.flush)
        self._soon += frames
        if is_last:
            self.flush()

    def send_framed(self, frames: bytes) -> bool:
        """False, with nothing sent, if that takes a wait."""
        if self._protocol.writing_paused or not (socket := self._open_socket()):
            return False
        if self._soon:
            self.flush()
        socket.write(frames)
        return True

    def flush(self) -> None:
        due, self._soon = self._soon, []
        if due and (socket := self._open_socket()):
            socket.write(_framed(due))

    def _open_socket(self) -> asyncio.Transport | None:
        socket = self._protocol.transport
        return None if not socket or socket.is_closing() or self._client.closed else socket


def _framed(frames: list[bytes]) -> bytes:
    return b"".join([_head_of(len(data)) + data for data in frames])


@lru_cache(maxsize=1024)
def _head_of(length: int) -> bytes:
    """Of a whole text frame from a server, under 64 KiB: RFC 6455, section 5.2."""
    return bytes((0x81, length)) if length < 126 else b"\x81\x7e" + length.to_bytes(2)
