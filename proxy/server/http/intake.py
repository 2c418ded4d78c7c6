"""Takes a request's body from the client, within the limits of size and time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web
from msgspec import Struct

from proxy.background import offload
from proxy.compression import ENCODINGS, Corrupt, Decoder, TooLarge, encode
from proxy.exchange.admission import Admission, Ticket
from proxy.responses.errors import Refusal
from proxy.server.headers import Headers, encoding_of, for_new_bytes
from proxy.server.http.landing import can_land, land

_INLINE_BYTES = 2 << 20
_BUFFERED_BYTES = 2 << 20  # By default aiohttp stops and restarts the socket after nearly every read.
_LEAST_LANDED_BYTES = 512 << 10
_NO_TIMEOUT = contextlib.nullcontext()


class Received(Struct, frozen=True):
    original: bytes
    plain: bytes | None  # None for an encoding that we cannot read, which the provider then judges
    encoding: str

    async def outgoing(self, headers: Headers, changed: bytes | None) -> tuple[Headers, bytes]:
        """A changed body goes in the client's encoding, which is one that the provider is known to take."""
        if changed is None:
            return headers, self.original
        if self.encoding:
            changed = await offload(len(changed) > _INLINE_BYTES // 4, encode, changed, self.encoding)
        return for_new_bytes(headers), changed


RequestBody = Received | AsyncIterator[bytes] | None


async def receive(request: web.BaseRequest, admission: Admission, ticket: Ticket, seconds: float) -> Received:
    body, encoding = await _read(request, admission, ticket, seconds), encoding_of(request.headers)
    return Received(
        body, await _decompress(body, encoding, admission, ticket) if encoding else body, encoding
    )


async def invite_body(request: web.BaseRequest, admission: Admission) -> None:
    admission.check_size(request.content_length or 0)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0


async def _read(request: web.BaseRequest, admission: Admission, ticket: Ticket, seconds: float) -> bytes:
    admission.check_room(length := request.content_length or 0)
    content, chunks, is_sized = request.content, [], request.content_length is not None
    content.set_read_chunk_size(_BUFFERED_BYTES)
    try:
        async with _NO_TIMEOUT if content.is_eof() else asyncio.timeout(seconds):
            # `readany` joins what is waiting, which for a body of known length would be a second copy.
            while chunk := (await content.readchunk())[0] if is_sized else await content.readany():
                admission.check_size(ticket.bytes + len(chunk))
                ticket.take(len(chunk))
                chunks.append(chunk)
                rest = length - ticket.bytes
                if (
                    _is_worth_landing(ticket.bytes, rest)
                    and admission.can_reserve(rest)
                    and can_land(request)
                ):
                    ticket.take(rest)
                    return await land(request, chunks, length)
    except TimeoutError:
        raise _too_slow(seconds) from None
    except web.RequestPayloadError:
        raise _malformed() from None
    return b"".join(chunks)


def _is_worth_landing(received: int, rest: int) -> bool:
    """Memory for the rest is taken at once, so a sender must first have shown that it means it."""
    return _LEAST_LANDED_BYTES <= rest <= 16 * received


async def stream_body(request: web.BaseRequest, admission: Admission, seconds: float) -> AsyncIterator[bytes]:
    """For routes that are not read. An upload may be long, so only a pause is timed."""
    size = 0
    try:
        while chunk := await asyncio.wait_for(request.content.readany(), seconds):
            admission.check_size(size := size + len(chunk))
            yield chunk
    except TimeoutError:
        raise _too_slow(seconds) from None
    except web.RequestPayloadError:
        raise _malformed() from None


async def _decompress(body: bytes, encoding: str, admission: Admission, ticket: Ticket) -> bytes | None:
    if encoding not in ENCODINGS:
        return None
    try:
        try:
            if len(body) > _INLINE_BYTES // 4:
                raise TooLarge
            plain = _inflate(body, encoding, min(_INLINE_BYTES, admission.max_body_bytes))
        except TooLarge:
            async with admission.inflating:
                plain = await asyncio.to_thread(_inflate, body, encoding, admission.max_body_bytes)
    except TooLarge:
        admission.check_size(admission.max_body_bytes + 1)
        raise
    except Corrupt:
        return None
    ticket.take(len(plain))
    return plain


def _inflate(body: bytes, encoding: str, limit: int) -> bytes:
    decoder = Decoder(encoding)
    plain = decoder.feed(body, limit)
    if not decoder.complete:
        raise Corrupt
    return plain


def _too_slow(seconds: float) -> Refusal:
    return Refusal(408, "request_timeout", f"The request body did not arrive within {seconds:g} seconds.")


def _malformed() -> Refusal:
    return Refusal(400, "invalid_body", "The request body's HTTP framing is broken.")
