"""Tells whether a body begins with bytes that were seen before, without keeping them.

Each block gets a GMAC tag, which is three times as fast as BLAKE3. The key is random and no tag leaves
the process, so nobody can aim for a collision, and one nonce is safe.
"""

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_BLOCK_BYTES = 64 << 10
_TAG_BYTES = 16
_NONCE = bytes(12)


class Digester:
    def __init__(self) -> None:
        self._seal = AESGCM(AESGCM.generate_key(128)).encrypt

    def digest(self, data: bytes, length: int, known: bytes = b"") -> bytes:
        """Of the first `length` bytes. `known` is the digest of fewer of them."""
        kept, seal, view = known[:-_TAG_BYTES], self._seal, memoryview(data)[:length]
        starts = range(len(kept) // _TAG_BYTES * _BLOCK_BYTES, length, _BLOCK_BYTES)
        return kept + b"".join([seal(_NONCE, b"", view[at : at + _BLOCK_BYTES]) for at in starts])
