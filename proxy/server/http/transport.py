"""HTTP for the driver: one request to the provider for each try, and one reply to the client."""

from collections.abc import Awaitable
from typing import TypeVar

from aiohttp import HttpVersion11, web

from proxy.responses import sse, wire
from proxy.responses.amend import as_compaction, events_of
from proxy.responses.errors import Refusal
from proxy.responses.wire import Json
from proxy.server import headers as header_rules
from proxy.server.download import Download
from proxy.server.http.intake import Received, RequestBody
from proxy.server.lifecycle import Lifecycle
from proxy.server.upstream import CallersUpstream

T = TypeVar("T")


class _Verbatim(web.StreamResponse):
    """Without the Content-Type and Server that aiohttp makes up, and in one packet with the first bytes."""

    _send_headers_immediately = False
    absent: list[str]

    async def _write_headers(self) -> None:
        for name in self.absent:
            self.headers.popall(name, None)
        await super()._write_headers()


class HttpTransport:
    response: web.StreamResponse  # once the driver has ended
    _newest: Download
    _is_chunked = False

    def __init__(
        self,
        request: web.BaseRequest,
        upstream: CallersUpstream,
        body: RequestBody,
        route: str,
        lifecycle: Lifecycle,
        is_read: bool,
    ) -> None:
        self._request, self._upstream, self._body = request, upstream, body
        self._route, self._lifecycle, self._is_read = route, lifecycle, is_read
        if is_read:
            header_rules.offer_readable_encodings(upstream.headers)

    async def send(self, body: bytes | None) -> Download:
        upstream, own = self._upstream, self._body
        headers, data = (
            await own.outgoing(upstream.headers, body)
            if isinstance(own, Received)
            else (upstream.headers, own)
        )
        method, url = self._request.method, upstream.caller.destination.url()
        self._newest = await upstream.outbound.send(method, url, headers, data, is_read=self._is_read)
        return self._newest

    async def open(self, headers: dict[str, str], *, is_edited: bool) -> None:
        newest = self._newest
        passed = header_rules.to_client(newest.headers)
        if is_edited:
            passed = header_rules.for_new_bytes(passed)
            passed.popall("Content-Encoding", None)
        passed.update(headers)
        response = self.response = _Verbatim(status=newest.head.status, reason=newest.reason, headers=passed)
        response.absent = [name for name in ("Content-Type", "Server") if name not in passed]
        is_ended_by_closing = self._request.version < HttpVersion11 and "Content-Length" not in passed
        # When we are stopping, the client's next request should find another replica.
        if is_ended_by_closing or not self._lifecycle.is_ready:
            response.force_close()
        await response.prepare(self._request)
        self._is_chunked = response.headers.get("Transfer-Encoding") == "chunked"

    async def write(self, pieces: list[bytes], *, is_last: bool) -> None:
        if is_last:
            await self.response.write_eof(b"".join(pieces))
        elif pieces:
            await self.response.write(b"".join(pieces))
        else:
            self._request.writer.send_headers()

    def takes_at_once(self, pieces: list[bytes]) -> bool:
        socket = self._request.transport
        if not socket or self._request.protocol.writing_paused:
            return False
        size = socket.get_write_buffer_size() + sum(map(len, pieces))
        return size < socket.get_write_buffer_limits()[1] // 2  # The rest is room for headers.

    def write_at_once(self, piece: bytes) -> bool:
        protocol = self._request.protocol
        socket = protocol.transport
        if not socket or socket.is_closing() or protocol.writing_paused or not self._is_chunked:
            return False
        socket.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        return True

    async def break_off(self, refusal: Refusal) -> None:
        if self._request.transport:  # With no closing chunk, so that the client sees the cut too.
            self._request.transport.close()

    async def answer(self, response: Json, headers: dict[str, str], *, is_stream: bool) -> None:
        if is_stream:
            body, kind = b"".join(map(sse.encode_event, events_of(response))), "text/event-stream"
        else:
            document = as_compaction(response) if self._route == "compact" else response
            body, kind = wire.dumps(document), "application/json"
        self.response = web.Response(body=body, headers=headers, content_type=kind)

    def patiently(self, work: Awaitable[T]) -> Awaitable[T]:
        """No keep-alive suits every client, so the headers simply wait."""
        return work
