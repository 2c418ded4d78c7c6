"""The items of the request in hand, by handle. Nothing is decoded until a recall asks for it."""

import re
from collections.abc import Sequence
from functools import cached_property

from proxy.history.handles import handles_of
from proxy.history.outline import History
from proxy.recall.folding import fold
from proxy.recall.record import Record
from proxy.responses import wire
from proxy.responses.items import Kind, pair_key
from proxy.responses.wire import as_text

_NOT_A_NAME = re.compile(r"[^\w.-]")
_LONGEST_NAME = 48
_ARGUMENT_CHARACTERS = 80


class Originals:
    def __init__(self, history: History, out_of_view: Sequence[int]) -> None:
        self._history = history
        self._out_of_view = out_of_view
        self._folded: dict[int, bytes] = {}
        self._keys: dict[int, str] = {}

    @cached_property
    def _indexes(self) -> list[int]:
        return [index for index, handle in enumerate(handles_of(self._history)) if handle]

    @property
    def last(self) -> int:
        """Handles run from 1 to this."""
        return len(self._indexes)

    @cached_property
    def out_of_view(self) -> list[int]:
        last = self.last
        return sorted({handle for handle in self._out_of_view if 0 < handle <= last})

    def record(self, handle: int) -> Record:
        return self._record_at(self._indexes[handle - 1])

    def folded(self, handle: int) -> bytes:
        if handle not in self._folded:
            self._folded[handle] = fold(self.record(handle).said())
        return self._folded[handle]

    def title(self, handle: int, record: Record) -> str:
        """Handle, kind and call, on one line. Whatever the history supplies is a bare name or in quotes."""
        index, name = self._indexes[handle - 1], _name(record)
        kind = self._history.outline.kinds[index]
        if record.type == "message":
            return f"#{handle} {_bare(as_text(record.item.get('role')))} message"
        if kind == Kind.CALL:
            return f"#{handle} call of {name}"
        if kind != Kind.RESULT:
            return f"#{handle} {_bare(record.type)} item" + (f" {name}" if record.item.get("name") else "")
        if not (call := self._call_before(index, pair_key(record.item))):
            return f"#{handle} tool result"
        arguments = " ".join(call.said()[: 4 * _ARGUMENT_CHARACTERS].replace('"', "'").split())
        shown = "".join(filter(str.isprintable, arguments[:_ARGUMENT_CHARACTERS]))
        return f'#{handle} result of {_name(call)} "{shown}{"…" * (len(arguments) > _ARGUMENT_CHARACTERS)}"'

    def _record_at(self, index: int) -> Record:
        return Record(wire.loads(self._history.body.item(index)))

    def _call_before(self, index: int, key: str) -> Record | None:
        while key and (index := self._history.outline.kinds.rfind(Kind.CALL, 0, index)) >= 0:
            if index not in self._keys:
                self._keys[index] = pair_key(self._history.value(index))
            if self._keys[index] == key:
                return self._record_at(index)
        return None


def _name(record: Record) -> str:
    return _bare(as_text(record.item.get("name")) or record.type.removesuffix("_call"))


def _bare(name: str) -> str:
    return _NOT_A_NAME.sub("_", name[:_LONGEST_NAME])
