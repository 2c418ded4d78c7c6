"""One HTTP reply, read on a connection of aiohttp's.

aiohttp's own reader makes several Python calls for each chunk, and a provider sends a chunk for each token.
"""

import asyncio
from typing import Self, cast

from aiohttp.connector import Connection
from httptools import HttpParserError, HttpParserUpgrade, HTTPProtocol, HttpResponseParser

from proxy.exchange.alarm import Alarm
from proxy.exchange.ports import Head, Incoming, PassOn
from proxy.responses.errors import Refusal
from proxy.responses.reply import Reply
from proxy.server.headers import Headers, encoding_of, request_id, retry_after

MAX_HEAD_BYTES = 512 << 10  # and as much of a body waits for a slow reader


class Unanswered(ConnectionError):
    """The connection ended before a reply began."""


class UnreadableReply(ConnectionError):
    """What arrived was not HTTP, or its headers had no end."""


class Download(Incoming):
    head: Head  # from `begun` on
    upload: asyncio.Task[None] | None = None  # of a request body that is still arriving itself
    _closed: asyncio.Future[None] | None = None  # if only the connection's end ends the body

    def __init__(self, connection: Connection, *, has_body: bool, is_read: bool) -> None:
        assert connection.protocol is not None and connection.transport
        self._connection, self._protocol, self._socket = connection, connection.protocol, connection.transport
        self._has_body, self._is_read = has_body, is_read
        self.headers, self._reason = Headers(), b""
        self.has_ended = self._has_begun = self._is_whole = self._is_reusable = False
        self._pieces: list[bytes] = []
        self._waiting_bytes = 0
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._pass_on: PassOn | None = None
        self._deadline = Alarm(self._time_out)
        self.on_body = self._pieces.append
        self._parser = HttpResponseParser(cast(HTTPProtocol, self))
        # As aiohttp does for replies, which come from hosts that the operator chose.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._protocol.set_parser(self, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    @property
    def reason(self) -> str:
        return self._reason.decode(errors="surrogateescape")

    def expect_within(self, seconds: float) -> None:
        """The time that the reply has to begin, from now."""
        self._deadline.set(self._deadline.clock() + seconds)

    def _time_out(self) -> None:
        if not self._has_begun:
            self.fail(TimeoutError())

    async def begun(self) -> None:
        """Returns once the headers are in. Raises what `fail` was given."""
        while not self._has_begun:
            if self._error:
                raise self._error
            self._waiter = self._protocol._loop.create_future()
            await self._waiter

    def ready(self) -> bytes:
        if self._error and not self._pieces:
            raise Refusal(502, "upstream_cut", "The upstream broke off its reply.")
        if self._waiting_bytes > MAX_HEAD_BYTES and not self._connection.closed:
            self._socket.resume_reading()
        piece, self._waiting_bytes, self.has_ended = b"".join(self._pieces), 0, self._is_whole
        self._pieces.clear()
        return piece

    async def read(self, pass_on: PassOn | None = None) -> bytes:
        """Empty only at the end."""
        self._pass_on = pass_on
        try:
            while not (self._pieces or self._is_whole or self._error):
                self._waiter = self._protocol._loop.create_future()
                await self._waiter
        finally:
            self._pass_on = None
        return self.ready()

    def waiting_deltas(self) -> list[bytes]:
        return []  # A piece is all that has arrived.

    def is_ended_by(self, reply: Reply) -> bool:
        return self.has_ended or reply.is_final

    def fail(self, error: Exception) -> None:
        if not self._is_whole:
            self._error = self._error or error
        self.close()

    def close(self, reply: Reply | None = None) -> None:
        """Only a connection on which both messages were whole serves again."""
        if self._connection.protocol is None:
            return
        self._deadline.close()
        is_sent = not (self.upload and self.upload.cancel())
        self._protocol._payload_parser = None
        del self._parser  # It refers to us.
        if self._socket.is_closing():
            self._connection.close()
        elif self._socket.get_write_buffer_size():
            self._socket.abort()
            self._connection.close()
        elif self._is_reusable and is_sent:
            self._socket.resume_reading()
            self._connection.release()
        else:
            self._connection.close()
        self._wake()

    def _wake(self) -> None:
        self._pass_on = None  # Nothing may overtake what the reader is woken for.
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # What aiohttp's protocol calls.

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        pieces = self._pieces
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._is_reusable = False
            self.fail(UnreadableReply())
        if self._is_whole or self._error:
            self.close()
        elif self._pass_on and pieces and self._pass_on(b"".join(pieces)):
            pieces.clear()
            self._waiting_bytes = 0
        else:
            self._waiting_bytes += len(data)
            if self._waiting_bytes > MAX_HEAD_BYTES:
                self._socket.pause_reading() if pieces else self.fail(UnreadableReply())
            if pieces or not self._pass_on:
                self._wake()
        return False, b""

    def feed_eof(self) -> None:
        if self._closed and not self._closed.exception():
            self._is_whole = True
        self.fail(Unanswered())

    # What the parser calls, beside `on_body`.

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise UnreadableReply

    def on_status(self, reason: bytes) -> None:
        self._reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._has_begun:  # Otherwise it is a trailer.
            self.headers.add(name.decode(), value.strip().decode(errors="surrogateescape"))

    def on_headers_complete(self) -> None:
        status, headers = self._parser.get_status_code(), self.headers
        if status < 200:  # An interim reply.
            self.headers, self._reason = Headers(), b""
            return
        about = encoding_of(headers), retry_after(headers), request_id(headers)
        self.head = Head(status, "body" if self._is_read else "unread", *about)
        self._has_begun, self._is_whole = True, not self._has_body
        is_framed = "Content-Length" in headers or "chunked" in headers.get("Transfer-Encoding", "").lower()
        if self._has_body and not is_framed and status not in (204, 304):
            self._closed = self._protocol.closed  # It tells a reset from an end.

    def on_message_complete(self) -> None:
        if self._has_begun:
            self._is_whole, self._is_reusable = True, self._parser.should_keep_alive()
