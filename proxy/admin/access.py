"""Who may use the API and the page."""

import base64
import hmac
import ipaddress

from aiohttp import web
from yarl import URL

from proxy.config import Settings
from proxy.responses.errors import Refusal


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_access(settings: Settings, request: web.Request) -> None:
    """Raises Refusal."""
    host, token = request.headers.get("Host", ""), settings.admin_token.strip()
    if is_loopback(settings.admin_host):
        # Any web page can make a browser call loopback, under its own name if it rebinds that.
        if not is_loopback(_parsed(f"http://{host}").host or ""):
            raise Refusal(403, "foreign_host", "The Host header must name this machine's loopback.")
    elif not token:
        message = "Beyond loopback, the API and the page are off until COMPACTION_PROXY_ADMIN_TOKEN is set."
        raise Refusal(403, "admin_disabled", message)
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        raise Refusal(403, "foreign_origin", "Requests from other sites are refused.")
    if token and not hmac.compare_digest(_token_of(request), token.encode(errors="surrogateescape")):
        message = "Send the admin token as a bearer token, or as the password in a browser."
        raise Refusal(401, "admin_token_required", message)


def _parsed(text: str) -> URL:
    try:
        url = URL(text)
        return url if url.host and not url.user else URL()
    except ValueError:
        return URL()


def _token_of(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    given = value.strip().encode(errors="surrogateescape")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(given).partition(b":")[2]
    except ValueError:
        return b""
    return given if scheme.lower() == "bearer" else b""
