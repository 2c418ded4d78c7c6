"""A recorded session in one form, whatever wrote it: the model calls, each with the history it sent."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from proxy.responses import wire
from proxy.responses.items import FROM_MODEL, WRAPPERS, Kind, classify
from proxy.responses.reply import Usage
from proxy.responses.wire import Json

MAX_CALLS = 20_000
MAX_DEPTH = 100
_LATEST_SECONDS = 1e11  # A larger number counts milliseconds.

Warn = Callable[[str], None]


class Unusable(Exception):
    """A file that cannot be replayed. The message says why, and does not name it."""


class BadRecord(Exception):
    """A record to skip. The message says why."""


@dataclass(slots=True, frozen=True, eq=False)
class Node:
    """An item, and through `parent` the history before it. Calls and branches share their common past."""

    parent: "Node | None"
    raw: bytes
    kind: Kind

    @classmethod
    def after(cls, parent: "Node | None", item: Json) -> "Node":
        """Raises BadRecord."""
        return cls(parent, encoded(item), classify(item, WRAPPERS))


def history_of(newest: Node | None) -> list[Node]:
    nodes = []
    while newest:
        nodes.append(newest)
        newest = newest.parent
    return nodes[::-1]


@dataclass(slots=True)
class Call:
    time: float
    model: str
    fields: bytes  # the rest of the request, as a JSON object
    input: Node | None
    output: list[Node] = field(default_factory=list)
    usage: Usage | None = None  # as recorded
    conversation: int = 0  # its number within the file


@dataclass(slots=True)
class Transcript:
    format: str
    calls: list[Call] = field(default_factory=list)
    directory: str = ""  # where the agent worked
    has_times: bool = False
    time: float = 0  # of the newest record read

    def add(self, call: Call) -> Call:
        if len(self.calls) >= MAX_CALLS:
            raise Unusable(f"holds more than {MAX_CALLS:,} model calls, which is the limit")
        self.calls.append(call)
        return call

    def advance(self, stamp: Any) -> None:
        """A record with no readable time, or an earlier one, happens when the one before it did."""
        if (time := _seconds(stamp)) is not None:
            self.time, self.has_times = max(self.time, time), True


def _seconds(stamp: Any) -> float | None:
    if isinstance(stamp, int | float):
        seconds = stamp // 1000 if stamp > _LATEST_SECONDS else stamp
        return seconds if 0 < seconds < _LATEST_SECONDS else None
    try:
        moment = datetime.fromisoformat(stamp)
    except (TypeError, ValueError):
        return None
    return _seconds(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def begins_response(node: Node) -> bool:
    return node.kind in FROM_MODEL and not (node.parent and node.parent.kind in FROM_MODEL)


def encoded(value: Any) -> bytes:
    """Raises BadRecord."""
    level: Iterable[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [outer for outer in level if isinstance(outer, dict | list)]
        if not containers:
            return wire.dumps(value)
        level = [
            inner for outer in containers for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    raise BadRecord(f"nested more than {MAX_DEPTH} levels deep")
