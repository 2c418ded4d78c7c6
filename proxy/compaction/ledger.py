"""The files and the plan that tool calls named. Code keeps these better than a summary does."""

import re
from collections.abc import Iterator
from typing import Any

from proxy.compaction.records import Ledger
from proxy.history.item import Item
from proxy.history.tokens import count_text
from proxy.responses import wire
from proxy.responses.items import Kind

_PLAN_TOOLS = frozenset({"update_plan", "todowrite", "todo_write", "write_todos"})
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")
_WORD = re.compile(r"[\w@~./+:-]+")
_FILE_NAME = re.compile(r"[\w@+-][\w@.+-]*\.([a-zA-Z][a-zA-Z0-9]{0,7})")
# With no slash, `os.path` looks like a file too; only a familiar ending tells them apart.
_ENDINGS = re.compile(
    r"py|pyi|js|jsx|mjs|ts|tsx|go|mod|sum|rs|c|h|cc|cpp|hpp|java|kt|rb|php|cs|swift|sh|sql|md|rst|txt"
    r"|json|jsonl|toml|yaml|yml|ini|cfg|lock|html|css|xml|csv|proto|tf"
)
_PATCH_FILE = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
_MAX_PATH_CHARACTERS = 200
_MAX_PLAN_CHARACTERS = 4000


def paths_named_by(call: Item) -> list[str]:
    value = call.value()
    texts = [text for name in _ARGUMENT_FIELDS for text in _strings(_arguments(value.get(name)))]
    return list(dict.fromkeys(path for text in texts for path in _paths(text)))


def updated(ledger: Ledger, items: list[Item], max_paths: int) -> Ledger:
    paths: dict[str, None] = {}
    plan = ""
    for item in reversed(items):
        if item.kind is not Kind.CALL:
            continue
        if not plan and item.name.lower() in _PLAN_TOOLS:
            plan = wire.as_text(item.value().get("arguments"))[:_MAX_PLAN_CHARACTERS]
        if len(paths) < max_paths:
            paths.update(dict.fromkeys(paths_named_by(item)))
    paths.update(dict.fromkeys(ledger.paths))
    return Ledger(tuple(paths)[:max_paths], plan or ledger.plan)


def render(ledger: Ledger, budget: int) -> str:
    plan = f"LATEST PLAN\n{ledger.plan}" if ledger.plan else ""
    if count_text(plan) > budget // 2:
        plan = ""
    heading = "FILES NAMED IN TOOL CALLS, NEWEST FIRST"
    budget -= count_text(plan) + count_text(heading)
    lines = []
    for path in ledger.paths:
        if (budget := budget - count_text(path) - 1) < 0:
            break
        lines.append(path)
    return "\n".join(filter(None, [heading if lines else "", *lines, plan]))


def _arguments(value: Any) -> Any:
    return (wire.load_object(value.encode()) or value) if isinstance(value, str) else value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _paths(text: str) -> Iterator[str]:
    # A patch's body is file content, and what it mentions is not what the agent touched.
    if patched := _PATCH_FILE.findall(text):
        yield from (path.strip() for path in patched if len(path) <= _MAX_PATH_CHARACTERS)
        return
    for word in _WORD.findall(text):
        if "://" in word or len(word) > _MAX_PATH_CHARACTERS:
            continue
        for piece in word.split(":"):
            path = piece.rstrip(".").removeprefix("./")
            name = _FILE_NAME.fullmatch(path.rpartition("/")[2])
            if name and ("/" in path or _ENDINGS.fullmatch(name[1])):
                yield path
