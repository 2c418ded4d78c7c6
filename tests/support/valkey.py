"""A real Valkey on loopback: `async with valkey(tmp_path) as server`, then use `server.url`.

It needs `valkey-server` (and for TLS, `openssl`) on the PATH, as tests/integration has them.
"""

import asyncio
import contextlib
import shutil
import signal
import tempfile
from asyncio.subprocess import DEVNULL, STDOUT
from pathlib import Path

from redis.asyncio import Redis
from redis.exceptions import RedisError

from tests.support.process import PATIENCE, free_port

_CLUSTER_SLOTS = 16_384


class Node:
    def __init__(self, folder, options, password, certificate):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="valkey-", dir=folder)), free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.options = ["--bind", "127.0.0.1", "--dir", self.folder, "--save", "", "--appendonly", "yes"]
        self.options += ["--appendfsync", "no", "--requirepass", password, *options]
        if certificate:
            self.url = f"{self.url.replace('redis', 'rediss', 1)}?ssl_ca_certs={certificate}"
            self.options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            self.options += ["--tls-cert-file", certificate]
            self.options += ["--tls-key-file", certificate.with_suffix(".key")]
        else:
            self.options += ["--port", self.port]
        self.process = None

    async def command(self, *words):
        async with Redis.from_url(self.url, protocol=2) as client:
            return await client.execute_command(*words)

    async def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                "valkey-server", *map(str, self.options), stdin=DEVNULL, stdout=log, stderr=STDOUT
            )
        await self.until(bool, "PING")

    async def until(self, condition, *words):
        async with asyncio.timeout(PATIENCE):
            while self.process.returncode is None:
                with contextlib.suppress(RedisError):
                    if condition(await self.command(*words)):
                        return
                await asyncio.sleep(0.02)
        raise RuntimeError(f"valkey-server ended:\n{(self.folder / 'log').read_text()[-1500:]}")

    async def stop(self, kill):
        if self.process and self.process.returncode is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.kill() if kill else self.process.terminate()
            await self.process.wait()


class Valkey:
    """One server, or all the nodes of a cluster at once. Its data outlasts a restart."""

    def __init__(self, nodes):
        self.nodes, self.url = nodes, nodes[0].url

    async def start(self):
        await asyncio.gather(*(node.start() for node in self.nodes))

    async def stop(self, kill=False):
        await asyncio.gather(*(node.stop(kill) for node in self.nodes))

    async def restart(self, *, empty=False):
        await self.stop()
        for node in self.nodes if empty else ():
            shutil.rmtree(node.folder / "appendonlydir")
        await self.start()
        await self.until_whole()

    def pause(self):
        """Connections stay open and nothing is answered, as with a stalled server or network."""
        for node in self.nodes:
            node.process.send_signal(signal.SIGSTOP)

    def resume(self):
        for node in self.nodes:
            node.process.send_signal(signal.SIGCONT)

    async def command(self, *words):
        """Each node's answer."""
        return [await node.command(*words) for node in self.nodes]

    async def until_whole(self):
        for node in self.nodes if len(self.nodes) > 1 else ():
            await node.until(lambda info: info["cluster_state"] == "ok", "CLUSTER INFO")


@contextlib.asynccontextmanager
async def valkey(tmp_path, *options, tls=False, cluster=False, password=""):
    """`options` go on the server's command line."""
    certificate = await _self_signed(Path(tmp_path)) if tls else None
    server = Valkey([Node(tmp_path, options, password, certificate) for _ in range(3 if cluster else 1)])
    bus_ports = [free_port() for _ in server.nodes]
    for node, port in zip(server.nodes, bus_ports, strict=True) if cluster else ():
        node.options += ["--cluster-enabled", "yes", "--cluster-port", port]
    try:
        await server.start()
        if cluster:
            await _form_cluster(server, bus_ports[0])
        yield server
    finally:
        await server.stop(kill=True)


async def _form_cluster(server, first_bus_port):
    for number, node in enumerate(server.nodes):
        first, last = (_CLUSTER_SLOTS * n // len(server.nodes) for n in (number, number + 1))
        await node.command("CLUSTER", "ADDSLOTSRANGE", first, last - 1)
        await node.command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for node in server.nodes[1:]:
        await node.command("CLUSTER", "MEET", "127.0.0.1", server.nodes[0].port, first_bus_port)
    await server.until_whole()


async def _self_signed(folder):
    certificate = folder / "valkey.crt"
    process = await asyncio.create_subprocess_exec(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-subj", "/CN=valkey", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "2"),
        *("-out", certificate, "-keyout", certificate.with_suffix(".key")),
        stderr=DEVNULL,
    )
    assert await process.wait() == 0
    return certificate
