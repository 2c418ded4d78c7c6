"""Authenticated, versioned encryption under a secret that can be rotated."""

import os
from collections.abc import Iterable

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from proxy.compression import zstd

# version (1 byte) | key id (4) | salt (16) | AES-256-GCM of: compressed? (1) | content
_VERSION = b"\x01"
_HEADER_BYTES = 21
_NONCE = bytes(12)  # Each message has a key of its own, so no volume of them can repeat a nonce.
_COMPRESS_FROM_BYTES = 512


class Unsealable(ValueError):
    pass


def derive(secret: bytes, purpose: str) -> bytes:
    return blake3(secret, derive_key_context=f"compaction-proxy 1 {purpose}").digest()


def key_id(key: bytes) -> bytes:
    return derive(key, "key id")[:4]


class Cipher:
    """Seals under its first key, and opens under any that it knows."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._keys = {key_id(key): key for key in keys}
        self._sealing_id = next(iter(self._keys))

    def learn(self, keys: Iterable[bytes]) -> None:
        self._keys |= {key_id(key): key for key in keys}

    def seal(self, content: bytes, name: str) -> bytes:
        """`name` binds the result to its place: moved elsewhere, it does not open."""
        header = _VERSION + self._sealing_id + os.urandom(16)
        packed = b"z" + zstd.compress(content, 3) if len(content) >= _COMPRESS_FROM_BYTES else b"-" + content
        return header + self._algorithm(header).encrypt(_NONCE, packed, name.encode())

    def open(self, sealed: bytes, name: str) -> bytes:
        header = sealed[:_HEADER_BYTES]
        if header[:1] != _VERSION:
            raise Unsealable("it is in an unknown format")
        if header[1:5] not in self._keys:
            raise Unsealable("it was written under another COMPACTION_PROXY_SECRET")
        try:
            packed = self._algorithm(header).decrypt(_NONCE, sealed[_HEADER_BYTES:], name.encode())
        except InvalidTag:
            raise Unsealable("it is damaged or forged") from None
        return zstd.decompress(packed[1:]) if packed[:1] == b"z" else packed[1:]

    def _algorithm(self, header: bytes) -> AESGCM:
        return AESGCM(blake3(header, key=self._keys[header[1:5]]).digest())
