"""Explicit cache breakpoints on pointers, so that the next trim rewrites only what follows them.

A request writes its latest three beside the implicit one, and ignores the rest. So one that has been
placed is left where it is: the bytes before a trim's first change stay the same.
"""

import re

from msgspec.structs import replace

from proxy.compaction.keep.pointers import is_pointer
from proxy.history.item import Item
from proxy.responses import wire
from proxy.responses.wire import Json, as_list, as_object

_FIELD = "prompt_cache_breakpoint"
_KEY = re.compile(rb'"prompt_cache_breakpoint"\s*:\s*\{')  # Inside a string, its quotes would be escaped.
_WRITTEN = 3
_TAKE_PARTS = ("function_call_output", "custom_tool_call_output")


def has_breakpoint(data: wire.Bytes) -> bool:
    return _KEY.search(data) is not None


def any_ours(items: list[Item]) -> bool:
    return any(_KEY.search(item.raw) and is_pointer(item) for item in items if not item.is_whole)


def live(items: list[Item]) -> list[int]:
    """The indexes of those that the last request wrote."""
    return [index for index, item in enumerate(items) if has_breakpoint(item.raw)][-_WRITTEN:]


def added(items: list[Item], start: int = 0) -> list[Item]:
    """With one on the last pointer from `start` on, unless it could displace one of the client's."""
    if any(item.is_whole and has_breakpoint(item.raw) for item in items):
        return items
    for index in reversed(range(start, len(items))):
        item = items[index]
        if item.type in _TAKE_PARTS and is_pointer(item):
            value = item.value()
            if not isinstance(value.get("output"), str):
                break  # It has one.
            part = {"type": "input_text", "text": value["output"], _FIELD: {"mode": "explicit"}}
            return [*items[:index], _with_output(item, value, [part]), *items[index + 1 :]]
    return items


def removed(items: list[Item]) -> list[Item]:
    """Without ours, for a provider that refuses them. The client's own stay."""
    return [_bare(item) if is_pointer(item) and has_breakpoint(item.raw) else item for item in items]


def _bare(item: Item) -> Item:
    value = item.value()
    parts = as_list(value.get("output"))
    return _with_output(item, value, as_object(parts[0]).get("text")) if len(parts) == 1 else item


def _with_output(item: Item, value: Json, output: object) -> Item:
    return replace(item, raw=wire.dumps(value | {"output": output}))
