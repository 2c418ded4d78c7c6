"""The least that a proxy on aiohttp and uvloop can do: it parses nothing and counts nothing."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

from tests.bench.upstream import serve

HOP_BY_HOP = ("host", "connection", "transfer-encoding")


def end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in HOP_BY_HOP}


async def main(port, upstream):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)

    async def pipe(source, sink):
        async for frame in source:
            await sink.send_frame(frame.data, frame.type)

    async def forward(request):
        if "Upgrade" in request.headers:
            client = web.WebSocketResponse(max_msg_size=0, compress=False, decode_text=False)
            await client.prepare(request)
            own = {name: value for name, value in request.headers.items() if name.startswith("x-")}
            async with session.ws_connect(
                upstream + request.path, headers=own, decode_text=False
            ) as provider:
                await asyncio.gather(pipe(client, provider), pipe(provider, client))
            return client
        body, headers = await request.content.read(), end_to_end(request.headers)
        async with session.request(
            request.method, upstream + request.path, data=body, headers=headers
        ) as reply:
            response = web.StreamResponse(status=reply.status, headers=end_to_end(reply.headers))
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    await serve(forward, port)


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2]))
