"""Says who is calling. A connection's requests mostly repeat their headers, and are then known at once."""

import asyncio

from aiohttp import hdrs, web
from msgspec import Struct

from proxy.config import Config
from proxy.exchange.caller import identify
from proxy.exchange.destination import find_destination
from proxy.server.upstream import CallersUpstream, Upstreams
from proxy.store.keyring import Keyring


class _Known(Struct, frozen=True):
    config: Config
    identity: bytes
    target: str
    headers: list[tuple[bytes, bytes]]  # all but the length
    upstream: CallersUpstream


class Callers:
    def __init__(self, keyring: Keyring, upstreams: Upstreams) -> None:
        self._keyring, self._upstreams = keyring, upstreams
        # By the task that serves a connection, so that no credential outlasts it.
        self._last: dict[asyncio.Task[None], _Known] = {}

    def upstream_of(self, request: web.BaseRequest, config: Config) -> CallersUpstream:
        """Raises Refusal."""
        length, identity = request.headers.get(hdrs.CONTENT_LENGTH), self._keyring.identity
        if length is None or request.method != "POST":
            return self._identified(request, config)
        headers = [header for header in request.raw_headers if header[0].lower() != b"content-length"]
        connection, target = request.task, request.raw_path
        if (
            (last := self._last.get(connection))
            and last.config is config
            and (last.identity, last.target, last.headers) == (identity, target, headers)
        ):
            last.upstream.headers[hdrs.CONTENT_LENGTH] = length
            return last.upstream
        upstream = self._identified(request, config)
        if not last:
            connection.add_done_callback(self._last.pop)
        self._last[connection] = _Known(config, identity, target, headers, upstream)
        return upstream

    def _identified(self, request: web.BaseRequest, config: Config) -> CallersUpstream:
        destination, tenant_header = find_destination(config, request.rel_url), config.settings.tenant_header
        return self._upstreams.of(
            identify(destination, request.headers, self._keyring.identity, tenant_header)
        )
