"""The files that a conversation named, and its plan. Code keeps these better than a summary does."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from proxy.compaction.ledger_record import Ledger
from proxy.history.item import Item
from proxy.history.tokens import count_text
from proxy.responses import wire
from proxy.responses.items import Kind, text_of

_HEADING = "FILES NAMED IN TOOL CALLS, NEWEST FIRST, THEN OTHERS THAT CAME UP"
_PLAN_TOOLS = frozenset({"update_plan", "todowrite", "todo_write", "write_todos"})
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation")
_PATH_ARGUMENTS = frozenset({"path", "file", "file_path", "filePath", "filename"})
_WORD = re.compile(r"[\w@~./+:-]+")
_FILE_NAME = re.compile(r"\.?[\w@+-][\w@.+-]*\.([a-zA-Z][a-zA-Z0-9]{0,7})")
_ANY_ENDING = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]{0,7}$")
# With no slash, `os.path` looks like a file too; only a familiar ending tells them apart.
_ENDINGS = re.compile(
    r"py|pyi|js|jsx|mjs|ts|tsx|go|mod|sum|rs|c|h|cc|cpp|hpp|java|kt|rb|php|cs|swift|sh|sql|md|rst|txt"
    r"|json|jsonl|toml|yaml|yml|ini|cfg|lock|html|css|xml|csv|proto|tf|vue|svelte|scss|dart|lua|scala|ipynb"
)
_WHOLE_NAMES = frozenset({"Makefile", "Dockerfile", "Gemfile", ".gitignore", ".env"})
# In a script, the patch is a string literal and its line ends are escaped.
_PATCH_FILE = re.compile(
    r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$"
    r"|\\n\*\*\* (?:(?:Add|Update|Delete) File|Move to): ([^\\\n]+)",
    re.MULTILINE,
)
_DIFF_SIDE = re.compile(r"^[ab]/")
_MAX_PATH_CHARACTERS = 200
_MAX_PLAN_CHARACTERS = 4000
_MAX_SEARCHED_CHARACTERS = 1_000_000  # for mentions, newest first


def paths_named_by(call: Item) -> list[str]:
    value = call.value()
    strings = chain.from_iterable(_strings(_arguments(value.get(name))) for name in _ARGUMENT_FIELDS)
    return list(dict.fromkeys(path for name, text in strings for path in _paths_in_argument(name, text)))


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
    if (room := max_paths - len(paths)) > 0:
        # The next file that an agent opens is often one that a listing, a search or a review showed it.
        # Such mentions share the room with the last ledger, so that neither crowds the other out.
        earlier = [path for path in ledger.paths if path not in paths]
        paths.update(dict.fromkeys(chain(earlier[: (room + 1) // 2], _mentioned(items), earlier)))
    return Ledger(_distinct(paths, max_paths), plan or ledger.plan)


def render(ledger: Ledger, budget: int) -> str:
    plan = f"LATEST PLAN\n{ledger.plan}" if ledger.plan else ""
    if count_text(plan) > budget // 2:
        plan = ""
    budget -= count_text(plan) + count_text(_HEADING) + 1
    lines = []
    for path in ledger.paths:
        if (budget := budget - count_text(path) - 1) < 0:
            break
        lines.append(path)
    return "\n".join(filter(None, [_HEADING if lines else "", *lines, plan]))


def _mentioned(items: list[Item]) -> list[str]:
    """Paths in results and messages: those that most items name first, and of equals the newest."""
    mentions: Counter[str] = Counter()
    left = _MAX_SEARCHED_CHARACTERS
    for item in reversed(items):
        if left and item.kind in (Kind.RESULT, Kind.MODEL, Kind.USER):
            # Many results are JSON, in which a path may follow an escaped line end.
            text = text_of(item.value())[:left]
            left -= len(text)
            found = _paths_in(text.replace("\\n", "\n"), any_ending=False)
            mentions.update(dict.fromkeys((_DIFF_SIDE.sub("", path) for path in found), 1))
    return [path for path, _ in mentions.most_common()]


def _distinct(paths: dict[str, None], most: int) -> tuple[str, ...]:
    """The first `most`, without a relative path that only repeats an absolute one before it."""
    kept: list[str] = []
    ends: set[str] = set()
    for path in paths:
        if len(kept) >= most:
            break
        # A bare name may well be another file, as README.md is beside docs/README.md.
        if path not in ends or "/" not in path:
            kept.append(path)
        if path.startswith("/"):
            ends.update(path[at + 1 :] for at, character in enumerate(path) if character == "/")
    return tuple(kept)


def _arguments(value: Any) -> Any:
    return (wire.load_object(value.encode()) or value) if isinstance(value, str) else value


def _strings(value: Any) -> Iterator[tuple[str, str]]:
    """Each with the name of its argument. Not recursive: a model can nest arguments to any depth."""
    pending = [("", value)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, str):
            yield name, value
        elif isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            pending += ((name, inner) for inner in reversed(value))


def _paths_in_argument(name: str, text: str) -> Iterator[str]:
    # A patch's body is file content, and what it mentions is not what the agent touched.
    if patched := [(plain or escaped).strip() for plain, escaped in _PATCH_FILE.findall(text)]:
        yield from filter(_fits_a_line, patched)
    elif name in _PATH_ARGUMENTS and _fits_a_line(text) and _ANY_ENDING.search(text):
        yield text.removeprefix("./")  # Whole, with any spaces and backslashes.
    else:
        yield from _paths_in(text, any_ending=True)


def _fits_a_line(path: str) -> bool:
    return 0 < len(path) <= _MAX_PATH_CHARACTERS and path.isprintable()


def _paths_in(text: str, *, any_ending: bool) -> Iterator[str]:
    for match in _WORD.finditer(text):
        word = match[0]
        if ("." not in word and "file" not in word) or "://" in word or len(word) > _MAX_PATH_CHARACTERS:
            continue
        for piece in word.split(":"):
            path = piece.rstrip(".").removeprefix("./")
            last = path.rpartition("/")[2]
            name = _FILE_NAME.fullmatch(last)
            if last in _WHOLE_NAMES or (
                name and ((any_ending and "/" in path) or _ENDINGS.fullmatch(name[1]))
            ):
                yield path
