"""The way to a Redis server or cluster: which it is, and how many commands go at once."""

import asyncio
import contextlib
import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, NoScriptError, RedisError, ResponseError

from proxy.store.backend import StoreError

Command = Sequence[str | bytes | float]

# redis-py's pools fail when they are full, so commands wait their turn here instead.
_COMMANDS_AT_ONCE = 64
_OPTIONS: dict[str, Any] = {
    "max_connections": 2 * _COMMANDS_AT_ONCE,
    # One retry, at once, replaces a connection that the server has closed.
    "retry": Retry(NoBackoff(), 1),
    # The caller sets the time-out. redis-py's own would send a slow command again, and
    # before Python 3.12 the `wait_for` behind it can swallow the caller's cancellation.
    "socket_timeout": None,
    "socket_connect_timeout": 2,
    "protocol": 2,
}


def check_url(url: str) -> None:
    """Raises StoreError, which never quotes the URL: it may hold a password."""
    try:
        if "host" not in parse_url(url):
            raise ValueError
        ConnectionPool.from_url(url).make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):
        raise StoreError(
            "store must be redis[s]://[USER:PASSWORD@]HOST[:PORT][/DB][?OPTION=VALUE], "
            "with a percent-encoded password and only options that redis-py knows."
        ) from None


class RedisLink:
    def __init__(self, url: str) -> None:
        check_url(url)
        self._url = url
        self._client: Any = None
        self._turns = asyncio.Semaphore(_COMMANDS_AT_ONCE)

    async def connect(self) -> None:
        """With a new client: after an outage the old one's connections and map of nodes may be dead."""
        await self.close()
        self._client = Redis.from_url(self._url, **_OPTIONS)
        try:
            # Unlike INFO, this is open to every user.
            is_cluster = b"cluster" in await self._client.execute_command("HELLO")
        except AuthenticationError as error:
            raise StoreError("The store refused the user name or password in its URL.") from error
        except ResponseError as error:
            if "DB index" in str(error) or "SELECT" in str(error):
                raise StoreError("The store has no database with the number in its URL.") from error
            raise
        if is_cluster:
            await self.close()
            # The URL's name stays the way in, even if every node's address changes.
            self._client = RedisCluster.from_url(self._url, dynamic_startup_nodes=False, **_OPTIONS)
            await self._client.initialize()

    async def close(self) -> None:
        if self._client:
            with contextlib.suppress(RedisError):
                await self._client.aclose()

    async def command(self, *words: str | bytes | float) -> Any:
        async with self._turns:
            return await self._client.execute_command(*words)

    async def commands(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip to each node, and not as a transaction."""
        pipeline = self._client.pipeline(transaction=False)
        for words in commands:
            pipeline.execute_command(*words)
        async with self._turns:
            replies: list[Any] = await pipeline.execute(raise_on_error=False)
        # redis-py's own raising would quote the command's arguments.
        if error := next((reply for reply in replies if isinstance(reply, Exception)), None):
            raise error
        return replies

    async def script(self, text: str, keys: Command, arguments: Command) -> Any:
        try:
            return await self.command("EVALSHA", _digest(text), len(keys), *keys, *arguments)
        except NoScriptError:
            # Not SCRIPT LOAD, which in a cluster needs every node to be up.
            return await self.command("EVAL", text, len(keys), *keys, *arguments)

    async def keys(self, pattern: str) -> list[bytes]:
        return [key async for key in self._client.scan_iter(pattern, count=1000)]

    async def members(self, key: str, pattern: str) -> list[bytes]:
        """Of a sorted set."""
        return [name async for name, _ in self._client.zscan_iter(key, pattern, count=1000)]

    async def used_memory(self) -> int:
        """Zero for a user who may not ask."""
        nodes = self._client.get_primaries() if isinstance(self._client, RedisCluster) else [self._client]
        try:
            return sum([(await node.execute_command("INFO", "memory"))["used_memory"] for node in nodes])
        except NoPermissionError:
            return 0


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
