"""Ranks items for a query.

It scans, because each request brings its own history and no index can be built in time. For 4 MB of real
tool results, SQLite's FTS5 took 135 ms to index words and 1,400 ms for trigrams, which parts of identifiers
and Chinese need; splitting them into words for a Python ranker took 345 ms. A scan takes 4 ms a term.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.recall.folding import SLICE, find_phrase
from proxy.recall.originals import Originals
from proxy.recall.query import Query

_K1, _B = 1.2, 0.3  # BM25's. Length counts for little: a long result is most often a file, not a ramble.
_WITHIN_A_WORD = 0.5
_PHRASE_WEIGHT = 10.0
_LOOKED_AT_CLOSELY = 20
_PLACES_PER_TERM = 30
_NEAR_BYTES = 200


@dataclass(slots=True, frozen=True)
class _Clue:
    """Something that was looked for, and where each item that holds it first does."""

    needle: bytes
    weight: float
    firsts: dict[int, int]
    pattern: re.Pattern[bytes] | None = None  # if it must stand alone


@dataclass(slots=True, frozen=True)
class Found:
    handles: list[int]  # the best first
    places: dict[int, list[int]]  # for the first of them, offsets in the folded text, the best first


def search(query: Query, originals: Originals, among: Sequence[int]) -> Found:
    texts = {handle: originals.folded(handle) for handle in among}
    words = [clue for spellings in query.terms for clue in _term_clues(spellings, texts)]
    phrases = {
        phrase: _phrase_clue(phrase, texts, words)
        for phrase in dict.fromkeys(query.literals + query.phrases + query.lines)
    }
    clues = [*phrases.values(), *words]

    scores: defaultdict[int, float] = defaultdict(float)
    for clue in clues:
        for handle in clue.firsts:
            scores[handle] += clue.weight
    verbatim = {handle for literal in query.literals for handle in phrases[literal].firsts}
    quoted = Counter(handle for phrase in query.phrases for handle in phrases[phrase].firsts)
    lines = Counter(handle for line in query.lines for handle in phrases[line].firsts)
    usual = sum(map(len, texts.values())) / max(1, len(texts))
    ranks = {
        handle: (
            handle in verbatim,
            quoted[handle],
            score + score * (_K1 + 1) / (1 + _K1 * (1 - _B + _B * len(texts[handle]) / usual)),
            handle,  # Of equals, the newest is the likeliest to be still true.
        )
        for handle, score in scores.items()
        if not query.phrases or handle in verbatim or quoted[handle] or 0 < lines[handle] == len(query.lines)
    }
    ranked = sorted(ranks, key=ranks.__getitem__, reverse=True)

    places = {}
    for handle in ranked[:_LOOKED_AT_CLOSELY]:
        weighed = _places(texts[handle], handle, clues)
        places[handle] = [at for weight, at in weighed if weight >= weighed[0][0] / 3]
        is_verbatim, held, score, _ = ranks[handle]
        ranks[handle] = is_verbatim, held, score + weighed[0][0], handle  # Words on one line belong together.
    return Found(sorted(places, key=ranks.__getitem__, reverse=True) + ranked[len(places) :], places)


def _term_clues(spellings: list[bytes], texts: dict[int, bytes]) -> list[_Clue]:
    """One for the term anywhere, which finds parts of identifiers, and one for it standing alone."""
    for needle in spellings:
        if firsts := {handle: at for handle, text in texts.items() if (at := text.find(needle)) >= 0}:
            break
    else:
        return [_Clue(spellings[0], 0, {})]
    before, after = (b"[0-9]" if edge.isdigit() else b"[a-z]" for edge in (needle[:1], needle[-1:]))
    # The literal comes first, which lets the engine skip ahead to it.
    pattern = re.compile(b"%s(?!%s)(?<!%s.{%d})" % (re.escape(needle), after, before, len(needle)))
    alone = {
        handle: at for handle, first in firsts.items() if (at := _find(pattern, texts[handle], first)) >= 0
    }
    return [
        _Clue(needle, _WITHIN_A_WORD * _rarity(len(firsts), len(texts)), firsts),
        _Clue(needle, (1 - _WITHIN_A_WORD) * _rarity(len(alone), len(texts)), alone, pattern),
    ]


def _phrase_clue(phrase: bytes, texts: dict[int, bytes], words: list[_Clue]) -> _Clue:
    holders = set(texts)
    for word in words:
        if not word.pattern and word.needle in phrase:
            holders &= word.firsts.keys()
    firsts = {handle: at for handle in holders if (at := find_phrase(texts[handle], phrase)) >= 0}
    return _Clue(phrase, _PHRASE_WEIGHT * min(1, len(phrase) / 10), firsts)


def _rarity(holders: int, items: int) -> float:
    return math.log(1 + (items - holders + 0.5) / (holders + 0.5))


def _find(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    for at in range(start, len(text), SLICE):
        match = pattern.search(text, at, at + SLICE + len(pattern.pattern))
        if match and match.start() < at + SLICE:
            return match.start()
    return -1


def _places(text: bytes, handle: int, clues: list[_Clue]) -> list[tuple[float, int]]:
    """The weight of each matching line, or stretch of a long one, and where its best clue is."""
    held = sorted((clue for clue in clues if handle in clue.firsts), key=lambda clue: -clue.weight)
    places: dict[int, tuple[float, int]] = {}
    for clue in held:
        at = clue.firsts[handle]
        for _ in range(_PLACES_PER_TERM):
            near = max(0, at - _NEAR_BYTES)
            start = text.rfind(b"\n", near, at) + 1 or near
            end = at + len(clue.needle) + _NEAR_BYTES
            end = end if (line_end := text.find(b"\n", at, end)) < 0 else line_end
            if start not in places:
                line = text[start:end]
                others = (other for other in held if other is not clue and other.needle in line)
                weight = sum(
                    other.weight for other in others if not other.pattern or other.pattern.search(line)
                )
                places[start] = clue.weight + weight, at
            at = _find(clue.pattern, text, end) if clue.pattern else text.find(clue.needle, end)
            if at < 0:
                break
    return sorted(places.values(), key=lambda place: (-place[0], place[1]))
