"""Opaque content that only the organisation it was issued to can send back."""

import hashlib
import secrets

PREFIX = "gAAAAA"
# Marks a compaction item that supersedes what precedes it, as `context_management` makes them.
SUPERSEDING = PREFIX + "Z"


def _signature(organisation, payload):
    return hashlib.blake2b(f"{organisation}|{payload}".encode(), digest_size=8).hexdigest()


def seal(organisation="", *, size=64, prefix=PREFIX):
    payload = prefix + secrets.token_hex(size // 2)
    return payload + _signature(organisation, payload)


def opens(organisation, ciphertext):
    return ciphertext[-16:] == _signature(organisation, ciphertext[:-16])
