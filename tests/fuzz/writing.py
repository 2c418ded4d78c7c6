"""Turns a fuzzer's bytes into JSON, spelt in every way that the grammar allows, and some beyond."""

import json
import re

_FRAGMENTS = (
    *(b"a", b"input", b'\\"input\\":[', b"]}", b"},{", b",", b'\\"', b"\\\\", b"\\n", b"\\/", b"\\u0000"),
    *(b"\\ud83d", b"\\ude00", b"\\uD83D\\uDE00", b"ud83d", b"\\u0061", "é😀\u2028".encode(), b"data: "),
    *(b"padding " * 20, b'.completed\\"', b"error"),
)
_SCALARS = (b"null", b"true", b"false", b"0", b"1", b"12", b"-0.0", b"1.10", b"1E3", b"9" * 30)
_SPACES = (b"", b"", b"", b" ", b"\n", b"\t \r\n")
_NAMES = ("input", "type", "id", "content", "text", "role", "error", "response")
_DAMAGE = (b"", b'"', b"\\", b",", b"]", b"}", b"{", b"[", b":", b"1", b"\xff", b"\x0c", b"\n", b"e999")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Writer:
    def __init__(self, data):
        self._choices = iter(data)

    def below(self, count):
        return next(self._choices, 0) % count

    def rarely(self, one_in=16):
        return self.below(one_in) == 1

    def pick(self, options):
        return options[self.below(len(options))]

    def place_in(self, data):
        return (self.below(256) * 256 + self.below(256)) % (len(data) + 1)

    def space(self):
        return self.pick(_SPACES)

    def word(self, text):
        if text and self.rarely():
            at = self.below(len(text))
            text = f"{text[:at]}\\u{ord(text[at]):04x}{text[at + 1 :]}"
        return f'"{text}"'.encode()

    def string(self):
        return b'"%s"' % b"".join(self.pick(_FRAGMENTS) for _ in range(self.below(6)))

    def value(self, depth=2):
        kind = self.below(4 if depth else 2)
        if kind < 2:
            return self.pick(_SCALARS) if kind else self.string()
        inner = [self.value(depth - 1) for _ in range(self.below(4))]
        return self.array(inner) if kind == 2 else self.object([(self.pick(_NAMES), v) for v in inner])

    def array(self, values):
        return b"[%s%s]" % (b",".join(self.space() + value + self.space() for value in values), self.space())

    def members(self, pairs):
        return [self.space() + self.word(name) + self.space() + b":" + self.space() + v for name, v in pairs]

    def object(self, pairs):
        return b"{%s%s}" % (b",".join(self.members(pairs)), self.space())

    def damaged(self, data):
        at = self.place_in(data)
        return data[:at] + self.pick(_DAMAGE) + data[at + self.below(3) :]

    def chunks(self, data):
        while data:
            size = self.pick((len(data), 1, 1, 2, 3, 7, 60, 400))
            yield data[:size]
            data = data[size:]


def plainly(data, **options):
    """The reference. Raises ValueError. A lone surrogate reads as U+FFFD, as it does to a provider."""

    def finite(text):
        if float(text) - float(text) != 0:
            raise ValueError(f"{text} is no number")
        return float(text)

    value = json.loads(bytes(data).decode(), parse_float=finite, parse_constant=finite, **options)
    return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))


def with_a_value_changed(writer, value):
    """A copy of some JSON in which one value, at any depth, is gone or is something else."""
    places = [*value] if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not places or writer.rarely(5):
        return plainly(writer.value())
    changed, place = value.copy(), writer.pick(places)
    if writer.rarely(5):
        del changed[place]
    else:
        changed[place] = with_a_value_changed(writer, value[place])
    return changed
