"""The URL of a Redis store: redis-py's own form, with any number of hosts and options for Sentinel."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url
from redis.exceptions import RedisError

from proxy.store.backend import StoreError

Address = tuple[str, int]

_PORT, _SENTINEL_PORT = 6379, 26379
_FORM = (
    "store must be redis[s]://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]…][/DB][?OPTION=VALUE], "
    "with a percent-encoded password and only options that redis-py knows, "
    "or sentinel, sentinel_username and sentinel_password."
)


@dataclass(slots=True, frozen=True, repr=False)
class RedisUrl:
    addresses: tuple[Address, ...]
    service: str  # the name under which sentinels know the primary, if the addresses are theirs
    _server: tuple[str, str]  # what goes before and after an address
    _sentinel: tuple[str, str]

    @classmethod
    def read(cls, text: str) -> "RedisUrl":
        """Raises StoreError, which never quotes the URL: it may hold a password."""
        scheme, _, rest = text.partition("://")
        rest, _, query = rest.partition("?")
        authority, slash, database = rest.partition("/")
        user, at, hosts = authority.rpartition("@")
        options = dict(parse_qsl(query))
        service = options.pop("sentinel", "")
        name, password = (quote(options.pop(f"sentinel_{part}", ""), "") for part in ("username", "password"))
        server = (f"{scheme}://{user}{at}", f"{slash}{database}?{urlencode(options)}")
        shared = {key: value for key, value in options.items() if key not in ("db", "username", "password")}
        sentinel = (f"{scheme}://{name}:{password}@", f"?{urlencode(shared)}")
        try:
            named = [parse_url(host.join(server)) for host in hosts.split(",")]
            port = _SENTINEL_PORT if service else _PORT
            addresses = tuple((each["host"], each.get("port", port)) for each in named)
            url = cls(addresses, service, server, sentinel)
            ConnectionPool.from_url(url.of_server(addresses[0])).make_connection()  # type: ignore[no-untyped-call]
        except (KeyError, ValueError, TypeError, RedisError):
            raise StoreError(_FORM) from None
        return url

    def of_server(self, address: Address) -> str:
        return _authority(address).join(self._server)

    def of_sentinel(self, address: Address) -> str:
        return _authority(address).join(self._sentinel)


def _authority(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
