"""Which headers cross the proxy, in each direction."""

import re
from functools import lru_cache

from multidict import CIMultiDict, MultiMapping, istr

from proxy.compression import ENCODINGS

Headers = CIMultiDict[str]

LITE = "x-openai-internal-codex-responses-lite"
_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]{1,9})?")
_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")


def _names(*names: str) -> tuple[istr, ...]:
    """Lowered once, and not at each look-up."""
    return tuple(map(istr, names))


_HOP_BY_HOP = _names(
    *("Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection"),
    *("TE", "Trailer", "Transfer-Encoding", "Upgrade"),
)
_FOR_THE_PROXY = _names("Host", "Expect", "x-compaction", "x-compaction-conversation")
_ABOUT_THE_BYTES = _names("Content-Length", "Content-MD5", "Content-Digest", "Repr-Digest", "Digest")
_ABOUT_THE_HANDSHAKE = tuple(
    f"Sec-WebSocket-{name}" for name in ("Key", "Version", "Extensions", "Protocol", "Accept")
)


def to_client(headers: MultiMapping[str]) -> Headers:
    named = [name.strip() for value in headers.getall("Connection", ()) for name in value.split(",")]
    return _remove(CIMultiDict(headers), *_HOP_BY_HOP, *named)


def to_upstream(headers: MultiMapping[str]) -> Headers:
    return _remove(to_client(headers), *_FOR_THE_PROXY)


def for_new_bytes(headers: Headers) -> Headers:
    return _remove(headers.copy(), *_ABOUT_THE_BYTES)


def for_handshake(headers: Headers) -> Headers:
    """Each side of a WebSocket negotiates for itself."""
    return _remove(for_new_bytes(headers), *_ABOUT_THE_HANDSHAKE)


def for_side_call(headers: Headers) -> Headers:
    """The client's credential and routing, on a request that is ours."""
    # With the client's idempotency key, a provider could answer the client with our summary.
    own = _remove(
        for_handshake(headers), "Content-Encoding", "Content-Type", "Idempotency-Key", "Accept", LITE
    )
    if "responses_websockets" in own.get("OpenAI-Beta", ""):
        del own["OpenAI-Beta"]
    own["Accept-Encoding"] = "identity"
    return own


def offer_readable_encodings(headers: Headers) -> None:
    if offered := headers.get("Accept-Encoding"):
        headers["Accept-Encoding"] = _readable(offered)


@lru_cache(maxsize=16)
def _readable(offered: str) -> str:
    kept = [e for e in offered.split(",") if e.partition(";")[0].strip().lower() in (*ENCODINGS, "identity")]
    return ",".join(kept).strip() or "identity"


def encoding_of(headers: MultiMapping[str]) -> str:
    encoding = headers.get("Content-Encoding", "").strip().lower()
    return "" if encoding == "identity" else encoding


def retry_after(headers: MultiMapping[str]) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1)):
        if name in headers and (found := _DECIMAL.fullmatch(headers[name])):
            return float(found[0]) * unit
    return 0


def request_id(headers: MultiMapping[str]) -> str:
    return next((headers[name][:128] for name in _REQUEST_IDS if name in headers), "")


def _remove(headers: Headers, *names: str) -> Headers:
    for name in names:
        headers.popall(name, None)
    return headers
