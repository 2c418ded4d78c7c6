"""Deltas that arrived together are taken together. One by one, they cost more than all else in a reply."""

from aiohttp import WSMsgType

from proxy.responses.deltas import is_delta
from proxy.server.outbound import UpstreamSocket
from proxy.server.websocket.outlet import SHORT_BYTES

_TEXT = WSMsgType.TEXT


def is_plain_delta(data: bytes) -> bool:
    """A short one, for the lane with no name."""
    return len(data) < SHORT_BYTES and is_delta(data) is not None and b'"stream_id"' not in data


async def waiting_deltas(upstream: UpstreamSocket) -> list[bytes]:
    """It never waits. aiohttp has no public way to see what it has already read."""
    queue, deltas = upstream._reader, []
    waiting, read = queue._buffer, queue.read
    while waiting and (frame := waiting[0][0])[0] is _TEXT and is_plain_delta(data := frame[1]):
        deltas.append(data)
        await read()
    return deltas
