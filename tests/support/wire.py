"""A slow network between a replica and its store."""

import asyncio
import contextlib


class Wire:
    """Stands between a replica and the server, to count and delay what the replica sends."""

    def __init__(self, port):
        self.sends, self.delay, self._port = 0, 0, port
        self.under_way = self.most_under_way = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1")
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()

    async def _connect(self, reader, writer):
        theirs = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._copy(reader, theirs[1], True), self._copy(theirs[0], writer, False))

    async def _copy(self, reader, writer, is_outward):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                self.sends += is_outward
                self.under_way += is_outward
                self.most_under_way = max(self.most_under_way, self.under_way)
                await asyncio.sleep(self.delay if is_outward else 0)
                self.under_way -= is_outward
                writer.write(data)
