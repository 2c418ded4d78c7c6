"""A digest that is extended notices a change anywhere, however its blocks have merged."""

import random

from proxy.history.digests import Digester


def test_an_extended_digest_is_that_of_the_whole_and_misses_no_byte():
    dice, digester, digest, length = random.Random(1), Digester(), {}, 0
    data = dice.randbytes(10 << 20)
    while (length := length + int(2 ** dice.uniform(0, 21))) < len(data):
        digest = digester.digest(data, length, digest)
        assert digest == digester.digest(data, length, {})
        assert digester.matches(data[:length] + b"other", digest)
        for at in (0, dice.randrange(length), length - 1):
            assert not digester.matches(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 : length], digest)
