"""The store as one thing: opened from a URL, kept flushed and tidy, closed with nothing left behind."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from proxy import faults
from proxy.store.accounts import Accounts
from proxy.store.backend import Backend, StoreError
from proxy.store.chains import Chains
from proxy.store.checkpoints import Checkpoints
from proxy.store.keyring import Keyring, local_secret
from proxy.store.sqlite import SqliteBackend
from proxy.store.vault import Unavailable, Vault

_FLUSH_SECONDS = 0.5
_TIDY_SECONDS = 60


class Store:
    def __init__(
        self,
        url: str,
        *,
        secret: str = "",
        other_secrets: Sequence[str] = (),
        retention_days: float = 30,
        max_bytes: int = 2 << 30,
        cache_bytes: int = 192 << 20,
        seconds: float = 0.25,
    ) -> None:
        """Raises StoreError."""
        retention = retention_days * 86_400
        secrets = [_parse_secret(secret, "COMPACTION_PROXY_SECRET")] if secret else []
        secrets += [_parse_secret(other, "COMPACTION_PROXY_OTHER_SECRETS") for other in other_secrets]
        backend: Backend
        if url.startswith(("redis://", "rediss://")):
            if not secret:
                raise StoreError(
                    "A shared store needs COMPACTION_PROXY_SECRET. Make one with: openssl rand -hex 32"
                )
            from proxy.store.redis import RedisBackend  # A third of a second that most users can skip.

            backend = RedisBackend(url, retention)
        else:
            path = _sqlite_path(url)
            kept = _secret_beside(path, make=not secret)
            secrets = secrets + kept if secret else kept + secrets
            backend = SqliteBackend(path, retention, max_bytes)
        self.vault = Vault(backend, Keyring(secrets), seconds)
        self.checkpoints = Checkpoints(self.vault, cache_bytes * 2 // 3)
        self.chains = Chains(self.vault, max(1, cache_bytes // 3))
        self.accounts = Accounts(self.vault)
        self.size = 0
        self._tidy_seconds = min(_TIDY_SECONDS, retention / 4)
        self._upkeep: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Raises StoreError. A shared store that is merely down is no error."""
        try:
            await self.vault.connect()
        except StoreError:
            await self.vault.backend.close()
            raise
        self._upkeep = asyncio.create_task(self._keep_up())

    async def close(self) -> None:
        if self._upkeep:
            self._upkeep.cancel()
            await asyncio.wait([self._upkeep])
        with contextlib.suppress(Unavailable):
            await self.flush()
        try:
            await self.vault.backend.close()
        except Exception as error:
            faults.survived("store", error)

    async def flush(self) -> None:
        """Raises Unavailable."""
        await self.checkpoints.flush()
        await self.accounts.flush()
        await self.vault.flush()

    async def erase_conversation(self, account_id: str) -> None:
        await self.flush()
        await self.vault.ask(self.vault.backend.erase_conversation, account_id, patient=True)
        self._forget(account_id)

    async def erase_tenant(self, tenant: str) -> None:
        await self.flush()
        await self.vault.ask(self.vault.backend.erase_tenant, tenant, patient=True)
        self._forget(f"{tenant}-")

    def _forget(self, owner_prefix: str) -> None:
        self.checkpoints.forget(owner_prefix)
        self.chains.forget()

    async def _keep_up(self) -> None:
        tidy_at = 0.0
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            try:
                if not self.vault.is_up:
                    await self.vault.connect()
                # Before the flush, which a full disk fails until something has expired.
                if time.monotonic() >= tidy_at and self.vault.is_up:
                    tidy_at = time.monotonic() + self._tidy_seconds
                    self.size = await self.vault.ask(self.vault.backend.tidy, patient=True)
                await self.flush()
            except Unavailable:
                pass
            except StoreError as error:
                self.vault.complain(str(error))
            except Exception as error:
                faults.survived("store", error)


def _parse_secret(text: str, source: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise StoreError(f"{source} must hold 64 hex digits. Make a secret with: openssl rand -hex 32")
    return bytes.fromhex(text.strip())


def _sqlite_path(url: str) -> Path:
    if not url:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return Path(state) / "compaction-proxy" / "store.db"
    if "://" in url.removeprefix("sqlite://"):
        raise StoreError("The store must be a path, sqlite://PATH, redis://… or rediss://….")
    return Path(url.removeprefix("sqlite://")).expanduser()


def _secret_beside(database: Path, *, make: bool) -> list[bytes]:
    path = database.with_name(database.name + ".secret")
    try:
        database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return [_parse_secret(local_secret(path), str(path))] if make or path.exists() else []
    except (OSError, UnicodeError) as error:
        raise StoreError(f"The store at {database} cannot be opened: {error}") from error
