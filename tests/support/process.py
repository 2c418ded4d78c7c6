"""The installed `compaction-proxy` command, run as a process of its own."""

import asyncio
import contextlib
import os
import socket
import sys
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("compaction-proxy"))
PATIENCE = 60


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(**overrides):
    """The developer's own settings, keys and outbound proxy must not reach a test."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("COMPACTION_PROXY_", "OPENAI_", "CODEX_"))
        and not name.lower().endswith("_proxy")
    }
    return kept | overrides


async def wait_until_ready(url, process, log=lambda: ""):
    """Poll until `url` answers 200, failing at once if the process behind it ends."""
    async with asyncio.timeout(PATIENCE), aiohttp.ClientSession() as session:
        while process.returncode is None:
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get(url) as reply:
                    if reply.status == 200:
                        return
            await asyncio.sleep(0.05)
    raise RuntimeError(f"exited with {process.returncode} before {url} was ready:\n{log()}")


class Scraped:
    """Reads the metrics at `admin_url`."""

    async def metrics(self):
        async with aiohttp.request("GET", f"{self.admin_url}/metrics", raise_for_status=True) as reply:
            return await reply.text()

    async def metric(self, name, /, **labels):
        """The sum of the samples that have these labels. The name's common prefix may be left out."""
        lines = [line for line in (await self.metrics()).split("\n") if name in line and line[0] != "#"]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))  # The parser is slow.
            for sample in family.samples
            if sample.name in (name, f"compaction_proxy_{name}") and labels.items() <= sample.labels.items()
        )


class ProxyProcess(Scraped):
    command = COMMAND

    def __init__(self, upstream_url, tmp_path, *args, env=None, config=None, store=None):
        self.port = self.admin_port = free_port()
        while self.admin_port == self.port:
            self.admin_port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        folder = Path(tmp_path).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        self.store = store or f"sqlite://{folder / 'store.db'}"
        self.env = clean_environment(**(env or {}))
        self.args = ["--upstream", upstream_url, "--port", self.port, "--admin-port", self.admin_port]
        self.args += ["--store", self.store, *args]
        # Named by port, because replicas share a folder.
        self._log_path = folder / f"proxy-{self.port}.log"
        if config is not None:
            config_path = folder / f"proxy-{self.port}.toml"
            config_path.write_text(config)
            self.args += ["--config", config_path]

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, exception_type, *details):
        await self.stop(kill=exception_type is not None)
        if exception_type:
            print(self.log)  # pytest shows it beside the failure

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    async def start(self):
        with self._log_path.open("ab") as log:
            self._process = await asyncio.create_subprocess_exec(
                self.command,
                "serve",
                *map(str, self.args),
                env=self.env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            await wait_until_ready(f"{self.admin_url}/readyz", self._process, lambda: self.log)
        except BaseException:
            await self.stop(kill=True)
            raise

    async def stop(self, kill=False):
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill() if kill else self._process.terminate()
        try:
            return await asyncio.wait_for(self._process.wait(), PATIENCE)
        except TimeoutError:
            self._process.kill()
            raise

    async def restart(self, kill=False):
        await self.stop(kill)
        await self.start()
