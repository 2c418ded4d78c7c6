"""The JSON objects in a file: one document, one a line, or pretty-printed one after another."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from proxy.responses import wire
from proxy.responses.wire import Json


class Record(NamedTuple):
    place: str
    value: Json
    fault: str = ""  # why there is no value


def records_in(data: bytes) -> Iterator[Record]:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        document = wire.loads(data)
    except wire.Unreadable:
        for number, text in _pieces(data):
            yield _parsed(f"line {number}", text)
        return
    for number, value in enumerate(document if isinstance(document, list) else [document], 1):
        yield _record(f"entry {number}", value)


def _pieces(data: bytes) -> Iterator[tuple[int, str]]:
    """Each line, but a lone `{` goes with the indented lines after it and the `}` that ends them."""
    block: list[str] = []
    start = 0
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape"), 1):
        if block and line[0] in " \t\n}":
            block.append(line)
            continue
        if block:
            yield start, "".join(block)
        start, block = number, [line] if line.rstrip() == "{" else []
        if not block and line.strip():
            yield number, line
    if block:
        yield start, "".join(block)


def _parsed(place: str, text: str) -> Record:
    try:
        return _record(place, wire.loads(text.removeprefix("\ufeff").encode()))
    except UnicodeEncodeError:
        return Record(place, {}, "not UTF-8 text")
    except wire.Unreadable as error:
        return Record(place, {}, "nested too deeply" if str(error) == "RecursionError" else "not valid JSON")


def _record(place: str, value: Any) -> Record:
    return Record(place, value) if isinstance(value, dict) else Record(place, {}, "not a JSON object")
