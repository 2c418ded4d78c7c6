"""Where a request goes. A client picks among the operator's upstreams by path, and never names a host."""

import re
from functools import lru_cache
from urllib.parse import unquote

from msgspec import Struct
from yarl import URL

from proxy.config import DEFAULT_UPSTREAM, Config, Upstream
from proxy.responses.errors import Refusal

_DOT_SEGMENT = re.compile(r"[/\\]\.\.?(?:[/\\;]|$)")


class Destination(Struct, frozen=True):
    name: str
    upstream: Upstream
    path: str  # below the upstream's URL, as the client encoded it
    query: str

    def url(self, path: str | None = None, query: str = "") -> URL:
        """Of the request itself, or of another route that takes the same query (such as an API version)."""
        return _url(self.upstream.url, self.path if path is None else path, self.query, query)


def find_destination(config: Config, target: URL) -> Destination:
    path = target.raw_path
    if not path.startswith("/") or _DOT_SEGMENT.search(unquote(path)):
        raise Refusal(400, "invalid_path", "The path must begin with / and have no . or .. segment.")
    name, prefix = DEFAULT_UPSTREAM, ""
    for other, upstream in config.upstreams.items():
        if len(upstream.prefix) > len(prefix) and _is_below(path, upstream.prefix):
            name, prefix = other, upstream.prefix
    path = path.removeprefix(prefix)
    path = path.removeprefix("/v1") if _is_below(path, "/v1") else path
    return Destination(name, config.upstreams[name], path, target.raw_query_string)


def _is_below(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(prefix + "/")


@lru_cache(maxsize=256)
def _url(base: str, path: str, *queries: str) -> URL:
    root = URL(base)
    pairs: list[str] = []
    for query in (root.raw_query_string, *queries):  # Each overrides the names of those before it.
        given = query.split("&") if query else []
        names = {pair.partition("=")[0] for pair in given}
        pairs = [pair for pair in pairs if pair and pair.partition("=")[0] not in names] + given
    return URL.build(
        scheme=root.scheme,
        authority=root.raw_authority,
        path=root.raw_path.rstrip("/") + path,
        query_string="&".join(pairs),
        encoded=True,
    )
