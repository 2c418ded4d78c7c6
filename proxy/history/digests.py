"""Tells whether a body begins with bytes that were seen before, without keeping them.

XXH3 is six times as fast as any cryptographic hash here, and that is safe: the seed is random, no digest
leaves the process, and a body is only compared with its own tenant's. Whoever could craft a collision
would have to send both bodies, and would mislead the proxy about nothing but their own history.
"""

import secrets

from xxhash import xxh3_128


class Digester:
    """Of ever longer beginnings of one body, each byte of which is read once."""

    _SEED = secrets.randbits(64)

    def __init__(self, data: bytes) -> None:
        self._data, self._read = memoryview(data), 0
        self._hasher = xxh3_128(seed=self._SEED)

    def digest(self, length: int) -> bytes:
        if length < self._read:
            self._hasher.reset()
            self._read = 0
        self._hasher.update(self._data[self._read : length])
        self._read = length
        return self._hasher.digest()
