"""One item, with a pointer in place of its bulk. It stays a valid item of its type."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from proxy.compaction.when.rent import SHORT_TOKENS
from proxy.history.item import Item
from proxy.history.tokens import BLANK_IMAGE, ITEM_OVERHEAD, count_text
from proxy.responses import wire
from proxy.responses.items import HOSTED_TYPES, STATE_TYPES, Kind, is_media
from proxy.responses.wire import Json, as_list, as_object, as_text

RECALLED = "[What was recalled here is set aside again.]"
_POINTER = re.compile(rb"\[#\d+ set aside: ")

_CALL, _RESULT = Kind.CALL, Kind.RESULT
_LONG_ARGUMENT_CHARACTERS = 300
_PREVIEW_CHARACTERS = 40
_PREVIEW_LINES = 40  # searched for one that says something
_LINE_CHARACTERS = 1000
_MAX_DEPTH = 20

_TEXT_FIELDS = frozenset(
    {"output", "result", "content", "text", "stdout", "stderr", "logs", "results", "outputs"}
)
_PLAIN_FIELDS = frozenset({"type", "id", "call_id", "status", "output"})  # of nearly every result
# The provider acts on these again, or checks them against its own record.
_UNTOUCHED = STATE_TYPES | {"program", "mcp_approval_request", "mcp_approval_response", "tool_search_call"}
_BOILERPLATE = re.compile(
    r"(?:Command|Chunk ID|Wall time|Original token count|Total output lines):|Output:$|Exit code: 0$"
    r"|Process (?:exited with code 0$|running with)|Script completed|\*\*\* Begin Patch|</?\w+>$|```|#!/"
)
_LINE_NUMBER = re.compile(r"^L?\d+(?:\t|[:|→] ?)\s*")
_WORD = re.compile(r"\w\w")


def set_aside(item: Item, count_pointer: Callable[[str], int] = count_text) -> Item:
    """The item itself if it is short, is a pointer already, or could not be recalled."""
    if item.tokens <= SHORT_TOKENS or not item.handle or item.type in _UNTOUCHED or is_pointer(item):
        return item
    if item.kind is _CALL:
        short = _with_short_arguments(value := item.value(), item.handle)
        return item if short == value else _if_smaller(item, item.changed_to(short))
    if item.kind is _RESULT or item.type in HOSTED_TYPES:
        value = item.value()
        if (
            item.kind is _RESULT
            and value.keys() <= _PLAIN_FIELDS
            and isinstance(text := value.get("output"), str)
        ):
            value["output"] = pointer = _pointer(item.handle, item.tokens, text)
            size = ITEM_OVERHEAD + count_pointer(pointer)
            return _if_smaller(item, replace(item, raw=wire.dumps(value), tokens=size, is_whole=False))
        pointer = _pointer(item.handle, item.tokens, "\n".join(_texts(value)), item.images)
        return _if_smaller(item, item.changed_to(_holding(value, pointer), count_pointer))
    return item


def recalled_note(result: Item) -> Item:
    """A recall's result has no handle, but what it quoted still has."""
    if result.tokens <= SHORT_TOKENS:
        return result
    return result.changed_to(result.value() | {"output": RECALLED})


def is_pointer(item: Item) -> bool:
    return not item.is_whole and _POINTER.search(item.raw) is not None


def _if_smaller(item: Item, changed: Item) -> Item:
    return changed if item.tokens - changed.tokens >= SHORT_TOKENS // 2 else item


def _pointer(handle: int, tokens: int, text: str, images: int = 0) -> str:
    lines = text.count("\n") + (not text.endswith("\n")) if text else 0
    size = _counted(tokens, "token")
    for count, unit in (lines, "line"), (images, "image"):
        if count:
            size = f"{size}, {_counted(count, unit)}"
    return f"[#{handle} set aside: {size}.{_preview(text)}]"


@lru_cache(maxsize=1024)
def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"


def _preview(text: str) -> str:
    """Quoted and escaped, so that it reads as data and can close nothing."""
    if text.startswith('{"output":'):  # A shell's result, wrapped with its exit code.
        text = as_text(wire.load_object(text.encode(errors="replace")).get("output")) or text
    start = 0
    for _ in range(_PREVIEW_LINES):
        end = text.find("\n", start) + 1 or len(text)
        line, start = text[start : min(end, start + _LINE_CHARACTERS)].strip(), end
        line = " ".join((line[number.end() :] if (number := _LINE_NUMBER.match(line)) else line).split())
        if _WORD.search(line) and not _BOILERPLATE.match(line):
            if len(line) > _PREVIEW_CHARACTERS:
                # The end of a line is often the name of a file.
                line = f"{line[: _PREVIEW_CHARACTERS // 2]}…{line[-_PREVIEW_CHARACTERS // 2 :]}"
            line = line if line.isprintable() else "".join(filter(str.isprintable, line))
            quoted = wire.dumps(line).decode()
            return " " + quoted.replace("<", "\\u003c").replace(">", "\\u003e")
        if start == len(text):
            break
    return ""


def _texts(value: Json | list[Any], depth: int = 0) -> Iterator[str]:
    """Those that are not empty."""
    if isinstance(value, dict):
        value = [] if is_media(value) else [inner for name, inner in value.items() if name in _TEXT_FIELDS]
        depth += 1
    for inner in value if depth < _MAX_DEPTH else ():
        if isinstance(inner, list | dict):
            yield from _texts(inner, depth + 1)
        elif isinstance(inner, str) and inner:
            yield inner


def _holding(value: Json, pointer: str) -> Json:
    """With `pointer` for its result. A shape that is not known stays as it is."""
    name, output = value.get("type"), value.get("output")
    if name == "image_generation_call":
        return value | {"result": BLANK_IMAGE}
    if as_object(output).get("type") == "computer_screenshot":  # Nothing else may stand here.
        blank = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{BLANK_IMAGE}"}
        return value | {"output": blank}
    if name == "shell_call_output" and isinstance(output, list):
        chunks = [as_object(chunk) | {"stdout": "", "stderr": ""} for chunk in output]
        return value | {"output": [chunk | {"stdout": pointer} for chunk in chunks[:1]] + chunks[1:]}
    if name == "code_interpreter_call" and value.get("outputs"):
        return value | {"outputs": [{"type": "logs", "logs": pointer}]}
    if name == "file_search_call" and (results := as_list(value.get("results"))):
        return value | {"results": [as_object(results[0]) | {"text": pointer}]}
    if isinstance(output, str) or (
        isinstance(output, list) and name in ("function_call_output", "custom_tool_call_output")
    ):
        return value | {"output": pointer}
    return value | {"result": pointer} if isinstance(value.get("result"), str) else value


def _with_short_arguments(value: Json, handle: int) -> Json:
    changed: Json = {
        name: _shortened(value[name], handle) for name in ("input", "action", "operation") if name in value
    }
    if isinstance(arguments := value.get("arguments"), str):
        changed["arguments"] = _short_json(arguments, handle)
    return value | changed


def _short_json(arguments: str, handle: int) -> str:
    """Servers parse arguments as a JSON object. The short ones, such as a path, are kept."""
    with suppress(wire.Unreadable, RecursionError):
        if isinstance(parsed := wire.loads(arguments.encode(errors="replace")), dict):
            shortened = _shortened(parsed, handle)
            text = arguments if shortened == parsed else wire.dumps(shortened).decode()
            if len(text) <= 6 * _LONG_ARGUMENT_CHARACTERS:
                return text
    if len(arguments) <= _LONG_ARGUMENT_CHARACTERS:
        return arguments
    return wire.dumps({"set_aside": _shortened(arguments, handle)}).decode()


def _shortened(value: Any, handle: int, depth: int = 0) -> Any:
    if isinstance(value, str) and len(value) > _LONG_ARGUMENT_CHARACTERS:
        return _pointer(handle, count_text(value), value)
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [_shortened(inner, handle, depth + 1) for inner in value]
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {name: _shortened(inner, handle, depth + 1) for name, inner in value.items()}
    return value
