"""Deltas from the provider's socket to the client's as they are: a server frames alike on both.

Through aiohttp each would be parsed, queued, woken for and framed again.
"""

from collections.abc import Callable

from aiohttp import WSMsgType
from aiohttp.http import WebSocketReader

from proxy.responses.deltas import is_delta
from proxy.server.outbound import UpstreamSocket

_TEXT = WSMsgType.TEXT
_WHOLE_TEXT, _TWO_BYTE_LENGTH = 0x81, 126  # RFC 6455, section 5.2


class Shortcut:
    """Stands before aiohttp's parser, which gets all that `pass_on` does not take."""

    _parser: WebSocketReader

    def __init__(self, upstream: UpstreamSocket, pass_on: Callable[[bytes], bool]) -> None:
        self._pass_on, self._unread, self._is_between_frames = pass_on, upstream._reader._buffer, False
        protocol = upstream._conn.protocol if upstream._conn else None
        if protocol is not None and protocol._payload_parser:
            self._parser, protocol._payload_parser = protocol._payload_parser, self

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        unread = self._unread
        if (
            self._is_between_frames
            and not unread
            and (end := end_of_delta_frames(data))
            and self._pass_on(data[:end])
        ):
            data = data[end:]
        if not data:
            return False, b""
        before, result = len(unread), self._parser.feed_data(data)
        # The parser does not say where it stands, but no event holds a bare copy of the one before.
        newest = unread[-1][0] if len(unread) > before else None
        self._is_between_frames = (
            newest is not None and newest[0] is _TEXT and newest[1][-1:] == b"}" and data.endswith(newest[1])
        )
        return result

    def feed_eof(self) -> None:
        self._parser.feed_eof()


def end_of_delta_frames(frames: bytes) -> int:
    """Where the first frame begins that is not a whole, short delta for the lane with no name."""
    at, size = 0, len(frames) if (named := frames.find(b'"stream_id"')) < 0 else named
    while size - at > 4 and frames[at] == _WHOLE_TEXT:
        start, length = at + 2, frames[at + 1]
        if length == _TWO_BYTE_LENGTH:
            start, length = at + 4, frames[at + 2] << 8 | frames[at + 3]
        elif length > _TWO_BYTE_LENGTH:
            break
        if start + length > size or not is_delta(frames, start, start + length):
            break
        at = start + length
    return at
