"""Carries one HTTP reply from the provider to the client, as it arrives."""

import asyncio
import contextlib

import aiohttp
from aiohttp import web

from proxy import faults
from proxy.app import Service
from proxy.exchange import headers as header_rules
from proxy.exchange.steps import MAX_HELD_BYTES, WHOLE_REPLY, Observer
from proxy.exchange.tap import Tap
from proxy.exchange.visit import Visit
from proxy.responses.errors import Refusal
from proxy.responses.reply import Reply


class _Verbatim(web.StreamResponse):
    """Without the Content-Type and Server that aiohttp makes up, and in one packet with the first bytes."""

    _send_headers_immediately = False
    absent: list[str]

    async def _write_headers(self) -> None:
        for name in self.absent:
            self.headers.popall(name, None)
        await super()._write_headers()


class Relay:
    def __init__(self, upstream: aiohttp.ClientResponse, visit: Visit, tap: Tap | None) -> None:
        self._upstream, self._visit, self._tap = upstream, visit, tap
        self._is_amended = bool(tap and tap.amendment)
        self._held: list[bytes] = []
        self._has_ended = False
        self.reply = tap.reply if tap else Reply(upstream.status)
        visit.answering()

    @property
    def is_complete(self) -> bool:
        return self._has_ended or self.reply.is_final

    async def hold(self, seconds: float) -> None:
        """Read on until output begins, the reply ends or time is up. Raises Refusal."""
        content, reply = self._upstream.content, self.reply
        try:
            self._held.append(self._take(content.read_nowait()))
            if not seconds or self.is_complete or (reply.has_begun and seconds != WHOLE_REPLY):
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == WHOLE_REPLY else seconds):
                    while not (self.is_complete or (reply.has_begun and seconds != WHOLE_REPLY)):
                        self._held.append(self._take(await content.readany()))
                        if content.total_bytes > MAX_HELD_BYTES:
                            break
        except aiohttp.ClientError:
            raise Refusal(502, "upstream_cut", "The upstream broke off its reply.") from None

    async def release(
        self, request: web.BaseRequest, observer: Observer | None, service: Service
    ) -> web.StreamResponse:
        response = self._response(observer)
        if not service.is_ready:  # The client's next request should find another replica.
            response.force_close()
        content, reply = self._upstream.content, self.reply
        chunk, unsettled = b"".join(self._held), observer
        self._held.clear()
        try:
            writer = await response.prepare(request)
            if writer and not chunk and not self._has_ended:
                writer.send_headers()
            while True:
                if unsettled and (self._has_ended or reply.is_final):
                    settling, unsettled = unsettled, None
                    await settling.finish(reply)
                if self._has_ended:
                    await response.write_eof(chunk)
                    break
                if chunk:
                    await response.write(chunk)
                chunk = self._take(await content.readany())
            if not observer:
                self._visit.replied(reply)
            elif self._tap and self._tap.is_stream and not reply.is_final:
                self._visit.outcome = "upstream_error"
        except ConnectionResetError:
            pass  # The client has gone.
        except (aiohttp.ClientError, Refusal):
            self._visit.outcome = self._visit.outcome if reply.is_final else "upstream_error"
            if request.transport:  # With no closing chunk, so that the client sees the cut too.
                request.transport.close()
        finally:
            if unsettled:  # A background response runs on, and may be polled.
                service.tasks.start(unsettled.finish(reply))
        return response

    def _response(self, observer: Observer | None) -> web.StreamResponse:
        upstream = self._upstream
        headers = header_rules.to_client(upstream.headers)
        if self._is_amended:
            headers = header_rules.for_new_bytes(headers)
            headers.popall("Content-Encoding", None)
        if observer:
            headers.update(observer.reply_headers(upstream.status))
        response = _Verbatim(status=upstream.status, reason=upstream.reason, headers=headers)
        response.absent = [name for name in ("Content-Type", "Server") if name not in headers]
        return response

    def _take(self, chunk: bytes) -> bytes:
        self._has_ended = self._upstream.content.at_eof()
        if not (tap := self._tap):
            return chunk
        try:
            return tap.feed(chunk) + tap.finish() if self._has_ended else tap.feed(chunk)
        except Exception as error:
            faults.survived("observing", error)
            self._tap = None
            if self._is_amended:
                raise Refusal(502, "upstream_unreadable", "The upstream's reply cannot be read.") from None
            return chunk
