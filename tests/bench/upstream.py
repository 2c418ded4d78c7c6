"""A provider that does as little as it can, so that it is not what gets measured."""

import asyncio
import itertools
import sys

import msgspec
import uvloop
from aiohttp import web

EVENTS = 50
serial = itertools.count()


def events(size, deltas):
    text = "CONTEXT CHECKPOINT SUMMARY\nPREVIOUSLY: Work was done.\nCURRENT TASK: Work goes on."
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
    opening = {"id": f"resp_{next(serial)}", "object": "response", "created_at": 1, "model": "gpt-5.5"}
    opening |= {
        "status": "in_progress",
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    usage = {"input_tokens": size // 4, "output_tokens": deltas, "total_tokens": size // 4 + deltas}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    delta = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "delta": " word", "logprobs": []}
    steps = [
        ("created", {"response": opening}),
        ("output_item.added", {"output_index": 0, "item": item | {"content": []}}),
        *[("output_text.delta", delta)] * deltas,
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": opening | {"status": "completed", "output": [item], "usage": usage}}),
    ]
    for number, (name, fields) in enumerate(steps):
        yield (
            f"response.{name}",
            msgspec.json.encode({"type": f"response.{name}", "sequence_number": number, **fields}),
        )


def pace_of(request):
    return int(request.headers.get("x-events", EVENTS)), float(request.headers.get("x-pause", 0))


async def converse(request):
    socket, size = web.WebSocketResponse(max_msg_size=0, compress=False), 0
    await socket.prepare(request)
    count, pause = pace_of(request)
    async for frame in socket:
        is_chained = '"previous_response_id"' in frame.data[:200]
        # A chain inherits items. Its instructions and tools come again, and count once.
        size = size + len(frame.data) - frame.data.index('"input"') if is_chained else len(frame.data)
        for _, data in events(size, count - 4):
            await socket.send_frame(data, web.WSMsgType.TEXT)
            if pause:
                await asyncio.sleep(pause)
    return socket


async def answer(request):
    if "Upgrade" in request.headers:
        return await converse(request)
    chunks = [chunk async for chunk in request.content.iter_any()]
    if not request.path.endswith("/responses"):
        return web.Response(status=404)
    count, pause = pace_of(request)
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    if pause:
        reply.headers["x-has-recall"] = str(b"compaction_recall" in b"".join(chunks))
    await reply.prepare(request)
    for name, data in events(sum(map(len, chunks)), count - 4):
        await reply.write(b"event: %s\ndata: %s\n\n" % (name.encode(), data))
        if pause:
            await asyncio.sleep(pause)
    return reply


async def serve(handler, port):
    runner = web.ServerRunner(web.Server(handler, access_log=None, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=2048).start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(serve(answer, int(sys.argv[1])))
