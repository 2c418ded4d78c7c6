"""Text as search compares it: lower-case UTF-8. Long text goes in slices, to give other threads a turn."""

import re

SLICE = 1 << 18
_SPACES = b" \t\n\r\v\f"
_GAP = re.compile(rb"\s*")


def fold(text: str) -> bytes:
    """Character for character, so that a place in the result is a place in `text`."""
    if len(text) > SLICE:
        return b"".join([fold(text[at : at + SLICE]) for at in range(0, len(text), SLICE)])
    if not text.isascii():
        # The first has a longer lower case; the others are wide and unbreakable spaces.
        text = text.replace("\u0130", "i").replace("\u3000", " ").replace("\xa0", " ")
    return text.lower().encode(errors="replace")


def collapse(text: bytes) -> bytes:
    """One space for each run of white space, and none at the ends."""
    pieces: list[bytes] = []
    for at in range(0, len(text), SLICE):
        if piece := b" ".join(text[at : at + SLICE].split()):
            is_apart = pieces and (text[at - 1] in _SPACES or text[at] in _SPACES)
            pieces += [b" ", piece] if is_apart else [piece]
    return b"".join(pieces)


def find_phrase(text: bytes, phrase: bytes) -> int:
    """Where a collapsed phrase begins, however `text` spaces it, or -1. Linear, unlike a pattern."""
    if (at := text.find(phrase)) >= 0 or b" " not in phrase:
        return at
    if not all(word in text for word in sorted(phrase.split(), key=len, reverse=True)[:4]):
        return -1
    collapsed = collapse(text)
    if (found := collapsed.find(phrase)) < 0:
        return -1
    to_pass, at = found - collapsed.count(b" ", 0, found), 0
    while True:
        gap = _GAP.match(text, at)
        at = gap.end() if gap else at
        if not to_pass:
            return at
        passed = text[at : at + min(to_pass, SLICE)]
        at, to_pass = at + len(passed), to_pass - len(passed.translate(None, _SPACES))
