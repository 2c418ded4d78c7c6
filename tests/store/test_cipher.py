import os

import pytest

from proxy.store.cipher import Cipher, Unsealable

KEY = bytes(range(32))


@pytest.mark.parametrize("content", [b"", b"short", b"long " * 1000, os.urandom(2000)], ids=len)
def test_what_is_sealed_opens_and_never_looks_the_same_twice(content):
    first, second = (Cipher([KEY]).seal(content, "place") for _ in range(2))
    assert first != second and Cipher([KEY]).open(first, "place") == content


def test_any_changed_or_missing_byte_is_noticed():
    cipher = Cipher([KEY])
    sealed = cipher.seal(b"content", "place")
    for at in range(len(sealed)):
        for spoiled in (sealed[:at], sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :]):
            with pytest.raises(Unsealable):
                cipher.open(spoiled, "place")


def test_a_record_does_not_open_in_another_place_or_under_another_key():
    sealed = Cipher([KEY]).seal(b"content", "one tenant")
    with pytest.raises(Unsealable, match="damaged or forged"):
        Cipher([KEY]).open(sealed, "another tenant")
    with pytest.raises(Unsealable, match="another COMPACTION_PROXY_SECRET"):
        Cipher([bytes(32)]).open(sealed, "one tenant")
