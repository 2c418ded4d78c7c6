"""Gives the command of `run` a route through the proxy to each provider that it calls."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import AsyncIterator

from aiohttp import web

from proxy.cli.agents.launch import plain_url
from proxy.cli.runtime import Listening
from proxy.config import DEFAULT_UPSTREAM, DEFAULT_URL, Upstream

log = logging.getLogger("proxy")

_MAX_UPSTREAMS = 256
_BYPASSED = {
    "chat/completions": "Chat Completions calls bypassed the proxy, which compacts only the Responses API.",
    "v1/messages": "Messages API calls bypassed the proxy, which compacts only the Responses API.",
    "signed": "Calls signed for AWS bypassed the proxy, because compacting them would break the signature.",
}


class Switchboard:
    def __init__(self, proxy: Listening, is_upstream_named: bool) -> None:
        # An upstream that the user named stands in for OpenAI's API, and for no other provider.
        self._replaced = DEFAULT_URL if is_upstream_named else None
        self.url = proxy.url
        self.variables = {
            "COMPACTION_RUN_COMPACTS": str(proxy.app.lifecycle.config.policy.mode == "on").lower()
        }
        self._lifecycle, self._origin = proxy.app.lifecycle, proxy.url.removesuffix("/v1")

    def is_default(self, base_url: str) -> bool:
        return self.to(base_url) == self.url

    def to(self, base_url: str) -> str:
        """Raises ValueError."""
        url, config = plain_url(base_url), self._lifecycle.config
        if not url:
            raise ValueError("is not http(s)://HOST[/PATH] with no password in it")
        if url.startswith(f"{self._origin}/"):
            return url
        if url == config.upstreams[DEFAULT_UPSTREAM].url:
            return self.url
        prefix = next((known.prefix for known in config.upstreams.values() if known.url == url), "")
        if not prefix:
            if len(config.upstreams) >= _MAX_UPSTREAMS:
                raise ValueError(f"is one more than the {_MAX_UPSTREAMS} upstreams allowed")
            name = f"run-{secrets.token_hex(8)}"
            upstreams = config.upstreams | {name: Upstream(url, prefix := f"/{name}")}
            self._lifecycle.config = dataclasses.replace(config, upstreams=upstreams)
        return f"{self._origin}{prefix}/v1"

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Apart from the proxy's port, and under a secret path: no one but the command may name a host."""
        app, secret = web.Application(), secrets.token_hex(16)
        app.router.add_post(f"/{secret}/route", self._route)
        app.router.add_post(f"/{secret}/bypassed", self._bypassed)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.variables["COMPACTION_RUN_SWITCHBOARD"] = (
                f"http://127.0.0.1:{runner.addresses[0][1]}/{secret}"
            )
            yield
        finally:
            await runner.cleanup()

    async def _route(self, request: web.Request) -> web.Response:
        base_url = await request.text()
        try:
            return web.Response(text=self.url if base_url == self._replaced else self.to(base_url))
        except ValueError as error:
            _advise(f"Calls bypassed the proxy, because their provider's address {error}.")
            return web.Response(text=base_url)

    async def _bypassed(self, request: web.Request) -> web.Response:
        if advice := _BYPASSED.get(await request.text()):
            _advise(advice)
        return web.Response()


def _advise(advice: str) -> None:
    log.warning(advice, extra={"fields": {"event": "advice"}})
