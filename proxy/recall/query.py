"""A query as things to look for. It may be words, quoted phrases, or code that has quotes of its own."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from proxy.recall.escapes import unescaped
from proxy.recall.folding import collapse, fold

# Each term and phrase is one pass over the history.
_MOST_CHARACTERS = 2000
_MOST_TERMS = 12
_MOST_PHRASES = 6
_PHRASE = re.compile(r'(?<!\S)["“「](.+?)["”」](?![^\s,])', re.DOTALL)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(rf"[^\W{_UNSPACED}]+")
_COMPOUND = re.compile(rf"{_WORD.pattern}(?:[-./:@]+{_WORD.pattern})*")  # a path, a version, an address
_PART = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")


@dataclass(slots=True, frozen=True)
class Query:
    literals: list[bytes]  # readings of the whole query, the most literal first
    phrases: list[bytes]  # if there are any, a hit holds one of them or a literal
    lines: list[bytes]  # of a query that has several, since a listing may number each
    terms: list[list[bytes]]  # each with the other spellings to try if no item has the first


def read_query(text: str) -> Query:
    text = text[:_MOST_CHARACTERS]
    is_wrapped = len(text) > 2 and text[0] in "\"'`“「" and text[-1] in "\"'`”」"
    inner = text[1:-1] if is_wrapped else text
    plain = unescaped(inner)
    words = _words(plain if "\n" in plain else inner)
    terms = {fold(word): _spellings(word) for word in words}
    literals = _folded([text, inner, plain, _escaped(inner)])
    lines = _folded(plain.split("\n")) if "\n" in plain.strip() else []
    return Query(
        literals=[literal for literal in literals if literal not in terms],
        phrases=_folded(_PHRASE.findall(text))[:_MOST_PHRASES],
        lines=sorted(lines, key=len, reverse=True)[:_MOST_PHRASES],
        terms=list(terms.values())[: _MOST_TERMS - min(len(lines), _MOST_PHRASES)],
    )


def _words(text: str) -> list[str]:
    """The most telling first."""
    runs = _UNSPACED_RUN.findall(text)
    words = sorted(
        runs + _COMPOUND.findall(text) + _WORD.findall(text),
        key=lambda word: -len(word.encode(errors="replace")),
    )
    # These scripts do not mark where words end, so pairs of characters stand in.
    pairs = [run[at : at + 2] for start in (0, 1) for run in runs for at in range(start, len(run) - 1, 2)]
    return [word for word in words if len(word) > 1 or not word.isascii() or word.isdigit()] + pairs


def _spellings(word: str) -> list[bytes]:
    if not word.isascii():
        return _folded([word, _escaped(word)])
    parts = _PART.findall(word) if word.isidentifier() else []
    return _folded([word, *(joint.join(parts) for joint in ("_", "", "-"))])


def _escaped(text: str) -> str:
    """As JSON within other text has it."""
    return text if text.isascii() else json.dumps(text)[1:-1]


def _folded(texts: Iterable[str]) -> list[bytes]:
    return [text for text in dict.fromkeys(collapse(fold(text)) for text in texts) if text]
