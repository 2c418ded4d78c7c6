"""What an error says, judged by its words and not by who sent it. New wordings will keep coming."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from proxy.responses import wire

Measure = Literal["bytes", "images", "items"]

_MAX_TEXTS = 64
_MAX_CHARACTERS = 4000
_MAX_DEPTH = 24  # Each gateway on the way adds four.
_ECHOES = frozenset({"input", "request", "body", "messages", "prompt", "stack", "traceback"})


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_TOO_MUCH = _any_of(
    r"exceed|surpass|overflow|outgr[eo]w|too (?:long|large|big|many|much)",
    r"(?:longer|larger|greater|more) than|(?:reduce|shorten) (?:the|your)|at most",
    r"\b(?:over|above|beyond|past) (?:the |its |this |your )?(?:[\w'-]+ ){0,3}(?:limit|max|window|capacity)",
    r"(?:not|n't|cannot) fit|out of (?:context|room)|(?:window|context) is full",
    r"must (?:be|have) (?:<|less|fewer|at)",
    r"(?:reached|hit) (?:the |its |your )?(?:\w+ ){0,3}(?:limit|max)|limit (?:was |has been )?reached",
    r"max(?:imum)? (?:\w+ ){1,3}(?:is|of) |is only \d|only \d[\d,]* tokens",
    r"\d ?> ?\d|range of input length|trying to keep the first|超过|超出|过长|超え",
)
_CONTEXT = _any_of(
    r"context ?(?:window|length|size|limit)|max model len|n ctx|sequence length|max seq|上下文|コンテキスト",
    r"(?:input|prompt) (?:token|length)|model maximum|trying to keep the first",
)
# Not as the start of a path to one field, such as `messages.2.content`.
_INPUT = _any_of(
    r"\b(?:context|input|prompt|messages?|conversation|history|tokens?)\b(?![.\[]\d)|输入|トークン"
)
_TOKENS = _any_of(r"token|context")
_IMAGES = _any_of(
    r"(?:number of|many|than \d+|most \d+|\d+) (?:\w+ )?image|image count|images? (?:per|limit)"
)
_ITEMS = _any_of(
    r"'input': array too long|(?:number of|many|than \d+|most \d+) (?:input )?(?:items|messages)"
)
_BYTES = _any_of(
    r"payload|entity|\bbody\b|content.length|request (?:size|(?:is )?too (?:large|big))|bytes|\d ?[mk]i?b\b"
)
_RATE = _any_of(
    r"rate.?limit|per (?:min|hour|day|sec)|\b[tr]p[md]\b|throttl|many requests|quota",
    r"please wait|try again in|usage limit|spend|credit|billing|concurren",
    r"budget has been|max budget|time.?out|timed out|deadline|retries",
)
_OUTPUT_CAP = _any_of(r"max ?(?:output|completion|new)? ?tokens|(?:output|completion) tokens?")
# One value is at fault, so no shorter history would help.
_ONE_VALUE = _any_of(
    r"string too long|'(?!input')[\w.\[\] ]+': array too long|many (?:tools|functions)",
    r"image (?:size |dimensions? )?(?:exceed|is too)|string should have at most",
    r"(?:name|id|key|description|metadata|schema|url)'? (?:is |was )?(?:too long|exceeds)",
)
_TURNS = _any_of(
    r"(?:must|should|to) alternate|alternating|unexpected role|after role|consecutive (?:user|assistant)",
    r"system message must|expected last role|(?:order|sequence) of (?:roles|messages)|(?:role|message) order",
)
_ANOTHER_MATTER = _any_of(
    r"\btool|function|call id|reasoning|\brole|not found|not exist|unsupported|not support|unknown|unrecogni",
    r"missing|required|invalid '|expected|schema|policy|filter|flagged|moderation|safety",
    r"encrypted|api key|must be|image|audio|pdf|file (?:data|id|type|url)|download|base64|messages\.\d",
)
_NUMBER = r"(?<![\w.,-])(\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\w-]|[.,]\d)"
_STATED_WINDOW = _any_of(
    r"(?:maximum (?:context|prompt) length is|max model len(?: of)?|model maximum|context size|n ctx"
    rf"|context length (?:of|is)(?: only)?)[ (:=]+{_NUMBER}"
)
_STATED_SIZE = _any_of(rf"(?:prompt length|prompt tokens|resulted in|you passed|request has)[ (:=]+{_NUMBER}")
_STATED_OUTPUT = _any_of(
    rf"{_NUMBER} (?:in the (?:output|completion)|output tokens|tokens for the completion)"
)
_STATED_MEGABYTES = _any_of(r"(\d{1,6}(?:\.\d+)?) ?([mk])i?b\b")
_WAIT = _any_of(r"(?:try again|retry) (?:in|after) (\d{1,6}(?:\.\d+)?) ?(ms|milli|s|m)")
_STATUSES = (400, 413, 422, 500)


@dataclass(slots=True, frozen=True)
class Overflow:
    """The input had too many tokens. Zero stands for a figure that the provider did not give."""

    window: int = 0
    tokens: int = 0
    output: int = 0  # the cap on output, which this provider counts against the window


@dataclass(slots=True, frozen=True)
class Excess:
    """The request had too much of something else."""

    of: Measure
    most: int = 0


def statements_in(document: Any) -> list[str]:
    """Each text of an error, with JSON inside a text opened too, and names spelt as words."""
    texts = (text[:_MAX_CHARACTERS] for text in islice(_texts(document, _MAX_DEPTH), _MAX_TEXTS))
    return [re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", text) for text in texts]


def _texts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        nested = value.lstrip().startswith("{") and wire.load_object(value.encode(errors="replace"))
        yield from _texts(nested, depth - 1) if nested and depth else [value]
    elif depth and isinstance(value, list):
        for inner in value[:_MAX_TEXTS]:
            yield from _texts(inner, depth - 1)
    elif depth and isinstance(value, dict):
        if {"n_ctx", "n_prompt_tokens"} <= value.keys():
            yield f"prompt tokens {value['n_prompt_tokens']} exceed n_ctx {value['n_ctx']}"
        for name, inner in islice(value.items(), _MAX_TEXTS):
            yield from () if name in _ECHOES else _texts(inner, depth - 1)


def too_much_in(status: int, statements: list[str]) -> Overflow | Excess | None:
    if status in (401, 402, 403, 429):
        return None
    found: list[Overflow | Excess] = []
    for text in filter(_TOO_MUCH.search, statements):
        is_of_context = bool(_CONTEXT.search(text))
        if _RATE.search(text) and not is_of_context:
            return None
        if not is_of_context and (_OUTPUT_CAP.search(text) or _ONE_VALUE.search(text)):
            continue
        if not is_of_context and status >= 500:
            continue
        if excess := None if is_of_context else _excess(text):
            found.append(excess)
        elif is_of_context or _INPUT.search(text):
            found.append(_overflow(text))
    if not found and status == 413 and not any(map(_RATE.search, statements)):
        return Excess("bytes")
    # A code such as `request_too_large` says less than the message beside it.
    return max(found, key=_detail, default=None)


def _detail(found: Overflow | Excess) -> tuple[bool, bool, bool]:
    if isinstance(found, Overflow):
        return bool(found.window), bool(found.tokens), True
    return found.of != "bytes" or bool(found.most), found.of != "bytes", False


def _excess(text: str) -> Excess | None:
    if _IMAGES.search(text):
        return Excess("images", min(_numbers(text), default=0))
    if _ITEMS.search(text):
        return Excess("items", min(_numbers(text), default=0))
    if not _BYTES.search(text) or _TOKENS.search(text):
        return None
    sizes = [int(float(n) * (1e6 if unit in "mM" else 1e3)) for n, unit in _STATED_MEGABYTES.findall(text)]
    return Excess(
        "bytes", min(sizes + [n for n in _numbers(text) if n > 10_000 and "bytes" in text], default=0)
    )


def _overflow(text: str) -> Overflow:
    window, tokens, output = (_stated(each, text) for each in (_STATED_WINDOW, _STATED_SIZE, _STATED_OUTPUT))
    figures = sorted({number for number in _numbers(text) if number >= 256})
    # In any language, a refusal with two figures gives the limit and what went over it.
    if len(figures) == 2 and not output and not _OUTPUT_CAP.search(text) and " by " not in text:
        window, tokens = window or figures[0], tokens or figures[1]
    return Overflow(window, tokens if tokens != window else 0, output)


def _numbers(text: str) -> list[int]:
    numbers = (int(digits.replace(",", "")) for digits in re.findall(_NUMBER, text))
    return [number for number in numbers if number and number not in _STATUSES]


def _stated(pattern: re.Pattern[str], text: str) -> int:
    return int(found[1].replace(",", "")) if (found := pattern.search(text)) else 0


def is_about_turns(statements: list[str]) -> bool:
    return any(map(_TURNS.search, statements))


def is_vague(statements: list[str]) -> bool:
    """It names nothing that is wrong, so the size may be."""
    matters = (_RATE, _OUTPUT_CAP, _ONE_VALUE, _TURNS, _ANOTHER_MATTER)
    return not any(matter.search(text) for text in statements for matter in matters)


def wait_in(statements: list[str]) -> float:
    """In seconds."""
    found = next(filter(None, map(_WAIT.search, statements)), None)
    return float(found[1]) * {"s": 1, "m": 60}.get(found[2].lower(), 0.001) if found else 0
