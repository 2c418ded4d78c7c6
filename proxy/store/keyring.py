"""The keys behind a store, kept so that a change of secret loses nothing.

Each secret that has sealed data has a *ring* in the store, sealed under itself: the identity key
(for tenant ids and fingerprints), which never changes, and the data keys of the secrets before it.
"""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from proxy.store.backend import Backend, Record, StoreError
from proxy.store.cipher import Cipher, Unsealable, derive, key_id

_ORIGIN = "origin"  # the id of the store's first key, then bytes that tell this store from any other


class _Ring(msgspec.Struct):
    identity: bytes
    keys: list[bytes]


class Keyring:
    def __init__(self, secrets: Sequence[bytes]) -> None:
        """The first secret seals. The others only open."""
        self._keys = [derive(secret, "data") for secret in secrets]
        self.cipher = Cipher(self._keys)
        # Right unless the store's first secret has been retired; `load` corrects it.
        self.identity = derive(self._keys[-1], "identity")
        self.origin = b""

    async def load(self, backend: Backend) -> None:
        """Writes only what has changed, so that a full store can still be read."""
        names = [f"keyring:{key_id(key).hex()}" for key in self._keys]
        origin = await backend.create(_ORIGIN, key_id(self._keys[0]) + os.urandom(8))
        stored = zip(names, await backend.read(names), strict=True)
        rings = {name: self._opened(sealed, name) for name, sealed in stored if sealed}
        first = next((key for key in self._keys if origin.startswith(key_id(key))), None)
        if rings:
            self.identity = next(iter(rings.values())).identity
        elif not first:
            raise StoreError(
                "COMPACTION_PROXY_SECRET is not the secret that this store was written with. "
                "To rotate, list the earlier one in COMPACTION_PROXY_OTHER_SECRETS."
            )
        elif not self.origin:  # Otherwise the store was emptied under us, and our identity stands.
            self.identity = derive(first, "identity")
        used = sorted({self._keys[0], *(key for ring in rings.values() for key in ring.keys)})
        self.cipher.learn(used)
        if (ring := _Ring(self.identity, used)) != rings.get(names[0]):
            sealed = self.cipher.seal(msgspec.msgpack.encode(ring), names[0])
            await backend.write([Record(names[0], sealed, seconds=0)])
        self.origin = origin

    def _opened(self, sealed: bytes, name: str) -> _Ring:
        try:
            return msgspec.msgpack.decode(self.cipher.open(sealed, name), type=_Ring)
        except Unsealable as error:
            raise StoreError(f"The store's record {name} cannot be read: {error}.") from None


def local_secret(path: Path) -> str:
    """The secret kept beside a SQLite database, made if there is none."""
    if not path.exists():
        # Linked into place whole, so that a crash or a second process never meets half a secret.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(os.urandom(32).hex() + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text("utf-8-sig")
