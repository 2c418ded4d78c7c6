"""Bytes in and out over HTTP: compression, JSON and server-sent events."""

import asyncio
import gzip
import json
import sys
import zlib

import msgspec
from aiohttp import web

from tests.standin.events import TERMINAL_EVENTS
from tests.standin.refusals import Rejection

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECODERS = {"identity": bytes, "gzip": gzip.decompress, "zstd": zstd.decompress}
ENCODERS = {"gzip": gzip.compress, "zstd": zstd.compress}
UNTYPED = web.ResponseKey("untyped", bool)


def decode_body(raw, coding="identity"):
    try:
        body = msgspec.json.decode(DECODERS[coding](raw), type=dict)
    except (KeyError, OSError, EOFError, zlib.error, zstd.ZstdError):
        raise Rejection(f"The body does not match its Content-Encoding, {coding}.") from None
    except (ValueError, RecursionError):
        raise Rejection("We could not parse the JSON body of your request.", code="invalid_json") from None
    return body


def _coding(provider, call):
    accepted = provider.compress and provider.compress in call.headers.get("Accept-Encoding", "")
    return provider.compress if accepted else None


def json_reply(provider, call, body, status=200, headers=None):
    """`body` may also be text or bytes, which are sent as they are."""
    if not isinstance(body, str | bytes):
        body = json.dumps(body)
    data = body.encode() if isinstance(body, str) else body
    reply = web.Response(status=status, content_type="application/json")
    reply.headers.update({**provider.headers, **(headers or {})})
    if coding := _coding(provider, call):
        reply.headers["Content-Encoding"] = coding
    reply.body = ENCODERS[coding](data) if coding else data
    return reply


class EventStream:
    def __init__(self, provider, call):
        self._provider, self._call = provider, call
        self.reply = web.StreamResponse(headers={"Content-Type": "text/event-stream", **provider.headers})
        self.reply[UNTYPED] = provider.stream_only
        self._compressor = None
        if coding := _coding(provider, call):
            self.reply.headers["Content-Encoding"] = coding
            if coding == "gzip":
                self._compressor, self._flush_mode = zlib.compressobj(wbits=31), zlib.Z_SYNC_FLUSH
            else:
                self._compressor, self._flush_mode = zstd.ZstdCompressor(), zstd.ZstdCompressor.FLUSH_BLOCK

    async def send(self, event):
        lines = [f"event: {event['type']}", f"data: {msgspec.json.encode(event).decode()}", "", ""]
        # Clients hang up as soon as they have the last event, which is no cancellation.
        self._call.finished = event["type"] in TERMINAL_EVENTS
        await self.write(self._provider.line_ending.join(lines).encode())

    async def write(self, data):
        if self._compressor:
            data = self._compressor.compress(data) + self._compressor.flush(self._flush_mode)
        step = self._provider.chunk_size or len(data)
        for start in range(0, len(data), step):
            await self.reply.write(data[start : start + step])
            if self._provider.chunk_size:
                await asyncio.sleep(0)  # or a reader in this process would get the pieces joined

    async def end(self):
        self._call.finished = True
        await self.reply.write_eof(self._compressor.flush() if self._compressor else b"")


async def drop_content_type(request, reply):
    """aiohttp supplies a default type, so it can only be removed at the last moment."""
    if reply.get(UNTYPED):
        del reply.headers["Content-Type"]
