"""The HTTP client. aiohttp's defaults suit a program's own calls, so each is replaced here."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterable, Sequence
from functools import lru_cache
from typing import Any, Literal
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from proxy.compaction.run.hooks import BrokenHook, read_answer
from proxy.config import ConfigError, Settings
from proxy.exchange.silence import timed_out
from proxy.responses.errors import Refusal
from proxy.server.headers import Headers

UpstreamSocket = aiohttp.ClientWebSocketResponse[Literal[False]]

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_MAX_HEADER_BYTES = 65_536


class Outbound:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        connector = aiohttp.TCPConnector(limit=0, ssl=_tls_context(), socket_factory=_kept_alive_socket)
        options: dict[str, Any] = {
            "connector": connector,
            "cookie_jar": aiohttp.DummyCookieJar(),
            "timeout": aiohttp.ClientTimeout(total=None, connect=settings.connect_seconds),
            "auto_decompress": False,
            "skip_auto_headers": ("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
            "max_line_size": _MAX_HEADER_BYTES,
            "max_field_size": _MAX_HEADER_BYTES,
        }
        self._session = aiohttp.ClientSession(**options)
        # `ws_connect` has no way to refuse redirects but this.
        self._sockets = aiohttp.ClientSession(**options, connector_owner=False, middlewares=[_only_upgrades])

    async def close(self) -> None:
        await self._sockets.close()
        await self._session.close()

    async def send(
        self, method: str, url: URL, headers: Headers, body: bytes | AsyncIterable[bytes] | None = None
    ) -> aiohttp.ClientResponse:
        """Returns once the reply's headers are in. Raises Refusal."""
        proxy = _proxy_for(url.scheme, url.raw_authority)
        try:
            async with asyncio.timeout(self._settings.silence_seconds):
                return await self._session.request(
                    method, url, headers=headers, data=body, allow_redirects=False, proxy=proxy
                )
        except (aiohttp.ClientError, OSError) as error:
            raise _as_refusal(error) from None

    async def open_socket(self, url: URL, headers: Headers, protocols: Sequence[str]) -> UpstreamSocket:
        """Raises Refusal."""
        try:
            async with asyncio.timeout(min(self._settings.silence_seconds, 60)):
                return await self._sockets.ws_connect(
                    url,
                    headers=headers,
                    protocols=protocols,
                    proxy=_proxy_for(url.scheme, url.raw_authority),
                    max_msg_size=self._settings.max_body_bytes + 1,
                    decode_text=False,
                )
        except (aiohttp.ClientError, OSError) as error:
            raise _as_refusal(error) from None

    async def call_webhook(self, url: str, event: bytes) -> bytes:
        async with await self.send(
            "POST", URL(url), Headers({"Content-Type": "application/json"}), event
        ) as reply:
            if reply.status >= 300:
                raise BrokenHook(f"it answered with status {reply.status}")
            return await read_answer(reply.content.read)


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
    if isinstance(error.__cause__, Refusal):  # from the client's body, as it was being sent on
        return error.__cause__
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
        return ssl.create_default_context(cafile=os.environ[name] if name else None)
    except OSError as error:
        raise ConfigError(f"{name} must name a file of PEM certificates: {error.strerror}") from None


def _kept_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Routers forget a connection that is silent while a model thinks for an hour."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return connection
