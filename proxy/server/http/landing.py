"""The rest of a large body, read from the socket straight into the bytes that will hold it.

Through aiohttp it would be copied three times, which costs more than all else that a long history needs.
"""

import asyncio
import ctypes
import io

from aiohttp import web
from aiohttp.http import HttpRequestParser
from aiohttp.web_protocol import MAX_MSG_QUEUE_SIZE, RequestPayloadError

# Zeroing a body's memory costs as much as filling it. No body leaves here unless all of it was written.
_unfilled = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def can_land(request: web.BaseRequest) -> bool:
    """Only a parser that has paused the socket can be holding bytes that are not in `request.content`."""
    socket = request.transport
    return socket is not None and socket.is_reading() and not request.content.is_eof()


async def land(request: web.BaseRequest, begun: list[bytes], length: int) -> bytes:
    """The whole body, of which `begun` has been taken from `request.content`."""
    body = io.BytesIO(_unfilled(None, length))  # It lends its buffer, and then hands it over with no copy.
    body.writelines([*begun, request.content.read_nowait()])
    begun.clear()
    landing = _Landing(request, body.getbuffer()[body.tell() :])
    try:
        await landing.done
    finally:
        landing.end()
    return body.getvalue()


class _Landing(asyncio.BufferedProtocol):
    """Stands in for aiohttp's protocol until `room` is full."""

    def __init__(self, request: web.BaseRequest, room: memoryview) -> None:
        assert request.transport
        self._socket, self._owner, self._content = request.transport, request.protocol, request.content
        self._room, self._has_ended = room, False
        self.done = asyncio.get_running_loop().create_future()
        self._hand_socket_to(self)

    def end(self) -> None:
        if self._has_ended:
            return
        if self._room:
            self._owner.close()  # It then drops what is still to come, which is no request.
        self._has_ended, self._room = True, memoryview(b"")
        # The old parser waits for the bytes that we took, and would take the next request for them.
        self._owner._parser = _new_parser(self._owner)
        self._hand_socket_to(self._owner)
        self._content.feed_eof()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room

    def buffer_updated(self, nbytes: int) -> None:
        self._room = self._room[nbytes:]
        if not self._room:
            self.end()
            if not self.done.done():
                self.done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.connection_lost(exc)  # That cancels the request.

    def pause_writing(self) -> None:
        self._owner.pause_writing()

    def resume_writing(self) -> None:
        self._owner.resume_writing()

    def _hand_socket_to(self, protocol: asyncio.BaseProtocol) -> None:
        if not self._socket.is_closing():
            self._socket.pause_reading()  # A transport chooses how to read when it begins to.
            self._socket.set_protocol(protocol)
            self._socket.resume_reading()


def _new_parser(protocol: web.RequestHandler) -> HttpRequestParser:
    return HttpRequestParser(
        protocol,
        asyncio.get_running_loop(),
        protocol._read_bufsize,
        max_line_size=protocol.max_line_size,
        max_field_size=protocol.max_field_size,
        max_headers=protocol.max_headers,
        payload_exception=RequestPayloadError,
        auto_decompress=False,
        max_msg_queue_size=MAX_MSG_QUEUE_SIZE,
    )
