"""Reads a provider's HTTP reply as it passes, and amends it where a chain was cut or we add an item."""

from multidict import MultiMapping

from proxy.compression import ENCODINGS, Decoder
from proxy.exchange.headers import encoding_of
from proxy.responses import sse, wire
from proxy.responses.amend import Amendment
from proxy.responses.reply import ReplyReader


class Tap:
    """`feed` and `finish` return what the client is to get. They raise on a reply that cannot be read."""

    __slots__ = ("_decoder", "_max_bytes", "_reader", "amendment", "reply")

    def __init__(
        self, status: int, headers: MultiMapping[str], max_bytes: int, amendment: Amendment | None = None
    ) -> None:
        encoding = encoding_of(headers)
        self._decoder = Decoder(encoding) if encoding in ENCODINGS else None
        self._reader = ReplyReader(status, max_bytes)
        self._max_bytes = max_bytes
        self.reply = self._reader.reply
        self.amendment = amendment if status < 300 and (self._decoder or not encoding) else None

    @property
    def is_stream(self) -> bool:
        return self._reader.is_stream

    def feed(self, chunk: bytes) -> bytes:
        events = self._reader.feed(self._decoder.feed(chunk, self._max_bytes) if self._decoder else chunk)
        return _amended_events(events, self.amendment) if self.amendment else chunk

    def finish(self) -> bytes:
        rest = self._reader.finish()
        if not self.amendment:
            return b""
        if self._reader.is_stream:
            return _amended_events(rest, self.amendment)
        document = wire.load_object(rest)
        return wire.dumps(self.amendment.response(document)) if document else rest


def _amended_events(block: bytes, amendment: Amendment) -> bytes:
    parts: list[bytes] = []
    for event in block.split(b"\n\n")[:-1]:
        amended = amendment.applied_to(sse.data_of(event))
        parts += map(sse.encode_event, amended) if amended else (event, b"\n\n")
    return b"".join(parts)
