"""The HTTP client: aiohttp's connections, without the defaults that suit only a program's own calls."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterable, Sequence
from functools import cached_property, lru_cache
from typing import Literal
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.client_reqrep import ConnectionKey
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from yarl import URL

from proxy.compaction.run.hooks import BrokenHook, read_answer
from proxy.config import ConfigError, Settings
from proxy.exchange.silence import timed_out
from proxy.responses.errors import Refusal
from proxy.server.download import Download, Unanswered
from proxy.server.headers import Headers

UpstreamSocket = aiohttp.ClientWebSocketResponse[Literal[False]]
Upload = bytes | AsyncIterable[bytes] | None

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_MAX_HEADER_BYTES = 65_536
_MADE_UP_HEADERS = ("User-Agent", "Accept", "Accept-Encoding", "Content-Type")
_MOST_SPOILED_CONNECTIONS = 10
_REPEATABLE = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")


class Outbound:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, ssl=_tls_context(), socket_factory=_kept_alive_socket)
        self._timeout = aiohttp.ClientTimeout(connect=min(settings.connect_seconds, settings.silence_seconds))
        self._route_to = lru_cache(maxsize=256)(_route_to)
        self._sockets = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=self._timeout,
            auto_decompress=False,
            skip_auto_headers=_MADE_UP_HEADERS,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            middlewares=[_only_upgrades],  # `ws_connect` has no other way to refuse redirects.
        )

    async def close(self) -> None:
        await self._sockets.close()

    async def send(
        self, method: str, url: URL, headers: Headers, body: Upload = None, *, is_read: bool = True
    ) -> Download:
        """Returns once the reply's headers are in. Raises Refusal."""
        try:
            if method in _REPEATABLE and not isinstance(body, AsyncIterable):
                with contextlib.suppress(Unanswered):  # The upstream may have just closed an idle connection.
                    return await self._send(method, url, headers, body, is_read)
            return await self._send(method, url, headers, body, is_read)
        except (aiohttp.ClientError, OSError) as error:
            raise _as_refusal(error) from None

    async def _send(self, method: str, url: URL, headers: Headers, body: Upload, is_read: bool) -> Download:
        connection = await self._connect(route := self._route_to(url))
        assert connection.protocol is not None
        writer = StreamWriter(connection.protocol, self._loop)
        download = Download(connection, has_body=method != "HEAD", is_read=is_read)
        download.expect_within(seconds := self._settings.silence_seconds)
        try:
            sent = route.headers.copy()
            sent.update(headers)
            if isinstance(body, bytes) or (body is None and method not in route.GET_METHODS):
                sent["Content-Length"] = str(len(body or b""))
            elif body and "Content-Length" not in sent:
                sent["Transfer-Encoding"], writer.chunked = "chunked", True
            target = url.with_user(None) if route.proxy and not route.is_ssl() else url.raw_path_qs
            await writer.write_headers(f"{method} {target} HTTP/1.1", sent)
            if body is None or isinstance(body, bytes):
                await writer.write(body or b"", drain=False)
            else:
                download.upload = asyncio.create_task(_upload(body, writer, download, seconds))
            await download.begun()
        except BaseException:
            download.close()
            raise
        return download

    async def _connect(self, route: aiohttp.ClientRequest) -> Connection:
        for _ in range(_MOST_SPOILED_CONNECTIONS):
            connection = await self._connector.connect(route, [], self._timeout)
            # Bytes that came while it was idle would be taken for the next caller's reply.
            if connection.protocol is not None and not (
                connection.protocol.should_close or connection.closed
            ):
                _read_no_further_than_asked(connection)
                return connection
            connection.close()
        raise Unanswered

    async def open_socket(self, url: URL, headers: Headers, protocols: Sequence[str]) -> UpstreamSocket:
        """Raises Refusal."""
        try:
            async with asyncio.timeout(min(self._settings.silence_seconds, 60)):
                upstream = await self._sockets.ws_connect(
                    url,
                    headers=headers,
                    protocols=protocols,
                    proxy=_proxy_for(url.scheme, url.raw_authority),
                    max_msg_size=self._settings.max_body_bytes + 1,
                    decode_text=False,
                )
        except (aiohttp.ClientError, OSError) as error:
            raise _as_refusal(error) from None
        _read_no_further_than_asked(upstream._conn)
        return upstream

    async def call_webhook(self, url: str, event: bytes) -> bytes:
        async with await self.send(
            "POST", URL(url), Headers({"Content-Type": "application/json"}), event
        ) as reply:
            if reply.head.status >= 300:
                raise BrokenHook(f"it answered with status {reply.head.status}")
            return await read_answer(lambda most: reply.read())


class _Route(aiohttp.ClientRequest):
    """It is never sent. It tells the connector where to go, and holds the headers that follow from that."""

    @cached_property
    def connection_key(self) -> ConnectionKey:
        return super().connection_key


def _route_to(url: URL) -> _Route:
    proxy = _proxy_for(url.scheme, url.raw_authority)
    return _Route("GET", url, skip_auto_headers=_MADE_UP_HEADERS, proxy=URL(proxy) if proxy else None)


def _read_no_further_than_asked(connection: Connection | None) -> None:
    """Paused for a slow client, uvloop's TLS reads on, and drops what it holds if the connection ends."""
    if connection and (set_limits := getattr(connection.transport, "set_read_buffer_limits", None)):
        set_limits(high=1, low=0)


async def _upload(
    body: AsyncIterable[bytes], writer: StreamWriter, download: Download, seconds: float
) -> None:
    try:
        async for chunk in body:
            download.expect_within(seconds)
            await writer.write(chunk)
        await writer.write_eof()
    except (Refusal, OSError) as error:
        download.fail(error)


async def _only_upgrades(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    reply = await send(request)
    if reply.status != 101:
        reply.close()
        raise _no_upgrade(reply.status)
    return reply


def _no_upgrade(status: int) -> Refusal:
    message = f"The upstream refused a WebSocket (status {status}). Use HTTP instead."
    return Refusal(426, "websocket_unavailable", message)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, TimeoutError):
        return timed_out()
    if isinstance(error, aiohttp.WSServerHandshakeError):
        return _no_upgrade(error.status)
    # The type alone: the message may quote a URL with a key in it.
    return Refusal(
        502, "upstream_unreachable", f"The upstream could not be reached ({type(error).__name__})."
    )


@lru_cache(maxsize=256)
def _proxy_for(scheme: str, authority: str) -> str | None:
    """`trust_env` would do this on a thread for every request, and add credentials from .netrc."""
    proxies = getproxies()
    proxy = None if proxy_bypass(authority) else proxies.get(scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _tls_context() -> ssl.SSLContext:
    name = next((name for name in _CA_VARIABLES if os.environ.get(name)), None)
    try:
        return _trusting(os.environ[name] if name else None)
    except OSError as error:
        raise ConfigError(f"{name} must name a file of PEM certificates: {error.strerror}") from None


@lru_cache(maxsize=1)
def _trusting(certificates: str | None) -> ssl.SSLContext:
    """A system's certificates take longer to read than all the rest of a proxy takes to build."""
    return ssl.create_default_context(cafile=certificates)


def _kept_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Routers forget a connection that is silent while a model thinks for an hour."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return connection
