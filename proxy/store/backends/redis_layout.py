"""Finds the servers that take writes now, by asking every node or sentinel that is known."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import AuthenticationError, ReadOnlyError, ResponseError

from proxy.store.backend import StoreError
from proxy.store.backends.redis_url import Address, RedisUrl

_STRAGGLER_SECONDS = 0.25


@dataclass(slots=True, frozen=True)
class Layout:
    entry: Address  # the server to connect to
    primaries: frozenset[Address] = frozenset()  # of a cluster
    others: frozenset[Address] = field(default=frozenset(), compare=False)  # who else could be asked


class Scout:
    def __init__(self, url: RedisUrl, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self._discovered: frozenset[Address] = frozenset()

    async def look(self) -> list[Layout]:
        """What each that answers says. The URL's own come first, since a name may outlast every address."""
        asked = dict.fromkeys([*self._url.addresses, *sorted(self._discovered)])
        ask = self._ask_sentinel if self._url.service else self._ask_server
        layouts = await _answers(ask, list(asked))
        self._discovered = frozenset().union(*(layout.others for layout in layouts))
        return layouts

    async def _ask_server(self, address: Address) -> Layout:
        async with Redis.from_url(self._url.of_server(address), **self._options) as client:
            about = await _hello(client, "The store refused the user name or password in its URL.")
            if about[b"mode"] == b"sentinel":
                raise StoreError("The store's URL names a sentinel. Add ?sentinel=NAME, its primary's name.")
            if about[b"mode"] != b"cluster":
                if about[b"role"] != b"master":
                    raise ReadOnlyError("the server is a read-only replica")
                return Layout(address)
            # Each range is its first and last slot, its primary, and then its replicas.
            ranges = [
                [(host.decode() if host else address[0], port) for host, port, *_ in nodes]
                for _, _, *nodes in await _raw(client, "CLUSTER", "SLOTS")
            ]
            everyone = frozenset(node for nodes in ranges for node in nodes)
            return Layout(address, frozenset(nodes[0] for nodes in ranges), everyone)

    async def _ask_sentinel(self, address: Address) -> Layout:
        service = self._url.service
        async with Redis.from_url(self._url.of_sentinel(address), **self._options) as client:
            about = await _hello(client, "A sentinel refused the sentinel_password in the store's URL.")
            if about[b"mode"] != b"sentinel":
                raise StoreError("With ?sentinel=NAME, the hosts in the store's URL must be sentinels.")
            if not (primary := await _raw(client, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)):
                raise StoreError("The sentinels know no primary by the name in the store's URL.")
            peers = map(_fields, await _raw(client, "SENTINEL", "SENTINELS", service))
            others = frozenset({address, *((peer[b"ip"].decode(), int(peer[b"port"])) for peer in peers)})
        # A sentinel may be behind the times, so the server itself has the last word.
        layout = await self._ask_server((primary[0].decode(), int(primary[1])))
        return Layout(layout.entry, others=others)


async def _answers(ask: Callable[[Address], Awaitable[Layout]], addresses: list[Address]) -> list[Layout]:
    """All are asked at once, because one that has stalled never says so. Raises what the first raised."""
    tasks = [asyncio.ensure_future(ask(address)) for address in addresses]

    def answers() -> list[Layout]:
        return [task.result() for task in tasks if task.done() and not task.exception()]

    try:
        waiting = set(tasks)
        while waiting and not answers():
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        if waiting:
            await asyncio.wait(waiting, timeout=_STRAGGLER_SECONDS)
        incurable = (task for task in tasks if isinstance(task.exception(), StoreError))
        return answers() or [next(incurable, tasks[0]).result()]
    finally:
        for task in tasks:
            task.cancel()


async def _hello(client: Redis, refusal: str) -> dict[bytes, Any]:
    """Unlike INFO, this is open to every user."""
    try:
        return _fields(await _raw(client, "HELLO"))
    except AuthenticationError as error:
        raise StoreError(refusal) from error
    except ResponseError as error:
        if "DB index" in str(error) or "SELECT" in str(error):
            raise StoreError("The store has no database with the number in its URL.") from error
        raise


async def _raw(client: Any, *words: str) -> Any:
    """Given word by word, a command's reply is not reshaped by redis-py."""
    return await client.execute_command(*words)


def _fields(flat: list[Any]) -> dict[bytes, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))
