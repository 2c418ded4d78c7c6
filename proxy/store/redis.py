"""The Redis backend, for Redis or Valkey, standalone or cluster."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence, Set
from itertools import islice
from typing import Any

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError

from proxy.compaction.records import Scope
from proxy.store import redis_scripts as scripts
from proxy.store.backend import (
    FORMAT,
    MAX_SERIES_ENTRIES,
    SORTS,
    AccountChange,
    Record,
    Slot,
    StoredAccount,
    StoreError,
    scoped_key,
)

_PREFIX = "cpx:"
_COMMANDS_AT_ONCE = 16
_SCRIPTS = {
    "find": scripts.FIND,
    "put_first": scripts.PUT_FIRST,
    "lease": scripts.LEASE,
    "read": scripts.READ,
    "count": scripts.COUNT,
    "add": scripts.ADD % ", ".join(f"'{sort}'" for sort in SORTS[1:]),
}


class RedisBackend:
    shared = True

    def __init__(self, url: str, retention_seconds: float) -> None:
        self._url = url
        self._retention_ms = max(1, int(retention_seconds * 1000))
        self._client: Any = None
        self._scripts: dict[str, Any] = {}

    async def connect(self) -> None:
        try:
            if not self._client:
                self._client = await self._new_client()
                self._scripts = {name: self._client.register_script(text) for name, text in _SCRIPTS.items()}
            version = int(await self.create("format", b"%d" % FORMAT))
        except AuthenticationError as error:
            raise StoreError("The store refused the user name or password in its URL.") from error
        if version > FORMAT:
            raise StoreError(f"The store is in format {version}; this release reads up to {FORMAT}.")

    async def _new_client(self) -> Any:
        # One retry, at once, replaces a connection that the server has closed. The caller sets the time-out.
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 1), "socket_connect_timeout": 2, "protocol": 2}
        try:
            client = Redis.from_pool(
                BlockingConnectionPool.from_url(self._url, max_connections=64, **options)
            )
        except ValueError as error:
            raise StoreError("The store's URL is not a valid redis:// or rediss:// URL.") from error
        keep = False
        try:
            keep = not (await client.info("cluster")).get("cluster_enabled")
        finally:
            if not keep:
                await client.aclose()
        # A cluster client has no queue for connections: past its maximum it fails.
        return client if keep else RedisCluster.from_url(self._url, max_connections=4096, **options)

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    async def find(
        self, scope: Scope, prints: bytes, known: Set[tuple[bytes, str]], key: str
    ) -> tuple[list[Slot], bytes | None]:
        keys = [_slots(scope), _PREFIX + (key or scoped_key(scope, "none"))]
        names = b"".join(fingerprint + name.encode() + b";" for fingerprint, name in known)
        record, *flat = await self._scripts["find"](keys, [prints, names, self._retention_ms])
        return [
            Slot(flat[i], flat[i + 1].decode(), flat[i + 2]) for i in range(0, len(flat), 3)
        ], record or None

    async def put_first(self, scope: Scope, slot: Slot, replacing: str) -> bytes:
        key = _slots(scope) + slot.fingerprint
        await self._own(scope.conversation, [key])
        return bytes(
            await self._scripts["put_first"]([key], [slot.name, slot.value, replacing, self._retention_ms])
        )

    async def lease(self, scope: Scope, fingerprint: bytes, holder: str, seconds: float) -> bool:
        return bool(
            await self._scripts["lease"]([_slots(scope) + fingerprint], [holder, int(seconds * 1000)])
        )

    async def read(self, keys: Sequence[str]) -> list[bytes | None]:
        return await _together(self._scripts["read"]([_PREFIX + key], [self._retention_ms]) for key in keys)

    async def write(self, records: Sequence[Record]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        owned = defaultdict(list)
        for record in records:
            life = self._retention_ms if record.seconds is None else int(record.seconds * 1000)
            pipeline.set(_PREFIX + record.key, record.value, px=life or None)
            if record.owner:
                owned[record.owner].append(_PREFIX + record.key)
        for owner, keys in owned.items():
            self._queue_ownership(pipeline, owner, keys)
        await pipeline.execute()

    async def _own(self, owner: str, keys: Sequence[bytes]) -> None:
        await self._queue_ownership(self._client.pipeline(transaction=False), owner, keys).execute()

    def _queue_ownership(self, pipeline: Any, owner: str, keys: Sequence[str | bytes]) -> Any:
        return pipeline.sadd(_account(owner, "owns"), *keys).pexpire(
            _account(owner, "owns"), self._retention_ms
        )

    async def create(self, key: str, value: bytes) -> bytes:
        await self._client.set(_PREFIX + key, value, nx=True)
        return bytes(await self._client.get(_PREFIX + key) or value)

    async def delete(self, key: str) -> None:
        await self._client.unlink(_PREFIX + key)

    async def count(self, key: str, amount: float, seconds: float) -> float:
        return float(await self._scripts["count"]([_PREFIX + key], [amount, int(seconds * 1000)]))

    async def add(self, changes: Sequence[AccountChange], writer: str, batch: int) -> None:
        totals = await _together(self._add(change, writer, batch) for change in changes)
        pipeline = self._client.pipeline(transaction=False)
        for column, sort in enumerate(SORTS):
            scores = {
                c.id: float([time.time(), *row][column] or 0) for c, row in zip(changes, totals, strict=True)
            }
            pipeline.zadd(_index(sort), scores)
        await pipeline.execute()

    async def _add(self, change: AccountChange, writer: str, batch: int) -> Any:
        keys = [_account(change.id, part) for part in ("totals", "points", "events", "owns", f"by:{writer}")]
        points, events = change.series.get("points", []), change.series.get("events", [])
        counters = msgspec.json.encode(
            {name: repr(amount) for name, amount in change.counters.items() if amount}
        )
        head = [batch, self._retention_ms, MAX_SERIES_ENTRIES, change.summary, change.summary_time, counters]
        return await self._scripts["add"](keys, [*head, len(points), *points, *events])

    async def accounts(
        self, sort: str, descending: bool, offset: int, limit: int
    ) -> list[StoredAccount | None]:
        names = await self._client.zrange(_index(sort), offset, offset + limit - 1, desc=descending)
        return await _together(self.account(name.decode()) for name in names)

    async def account(self, account_id: str) -> StoredAccount | None:
        fields = await self._client.hgetall(_account(account_id, "totals"))
        counters = {
            name.decode(): float(value) for name, value in fields.items() if not name.startswith(b"_")
        }
        return StoredAccount(account_id, counters, fields[b"_summary"]) if fields else None

    async def series(self, account_id: str, name: str) -> list[bytes]:
        return list(await self._client.lrange(_account(account_id, name), 0, -1))

    async def erase_conversation(self, account_id: str) -> None:
        await self._unlink(await self._client.smembers(_account(account_id, "owns")))
        await self._unlink(_account(account_id, part) for part in ("totals", "points", "events", "owns"))
        await self._unlist([account_id])

    async def erase_tenant(self, tenant: str) -> None:
        listed = [name async for name, _ in self._client.zscan_iter(_index(SORTS[0]), match=f"{tenant}-*")]
        for name in listed:
            await self.erase_conversation(name.decode())
        await self._unlink([key async for key in self._client.scan_iter(f"{_PREFIX}{tenant}:*", count=5000)])

    async def tidy(self) -> int:
        """Keys expire by themselves, but their entries in the indexes do not."""
        cutoff = time.time() - self._retention_ms / 1000
        while expired := await self._client.zrangebyscore(_index(SORTS[0]), 0, cutoff, start=0, num=1000):
            await self._unlist(expired)
        nodes = {"target_nodes": RedisCluster.PRIMARIES} if isinstance(self._client, RedisCluster) else {}
        info = await self._client.execute_command("INFO", "memory", **nodes)
        return sum(int(node["used_memory"]) for node in ([info] if "used_memory" in info else info.values()))

    async def _unlink(self, keys: Iterable[str | bytes]) -> None:
        await _together(self._client.unlink(key) for key in keys)

    async def _unlist(self, account_ids: Sequence[str | bytes]) -> None:
        await _together(self._client.zrem(_index(sort), *account_ids) for sort in SORTS)


async def _together(commands: Iterable[Awaitable[Any]]) -> list[Any]:
    results: list[Any] = []
    waiting = iter(commands)
    while batch := list(islice(waiting, _COMMANDS_AT_ONCE)):
        results += await asyncio.gather(*batch) if len(batch) > 1 else [await batch[0]]
    return results


def _slots(scope: Scope) -> bytes:
    return (_PREFIX + scoped_key(scope, "at:")).encode()


def _account(account_id: str, part: str) -> str:
    return f"{_PREFIX}account:{{{account_id}}}:{part}"


def _index(sort: str) -> str:
    return f"{_PREFIX}accounts:{sort}"
