"""Skills and project rules that came in a tool result. A client sends them once, and takes them as loaded."""

import re

from proxy.history import cuts
from proxy.history.item import Item
from proxy.responses import wire
from proxy.responses.items import RECALL_TOOL, STATE_TYPES, Kind, text_of

_CALL, _RESULT = Kind.CALL, Kind.RESULT
_RULE_FILE = r"\b(?:SKILL|AGENTS(?:\.override)?|CLAUDE|GEMINI)\.md\b"
# Few results pass this test of their bytes, and only those are decoded.
_HINTS = (b"kill", b"Instructions from: ", b".md", b"description:")
_OPENING_CHARACTERS = 2000
# A shell's report, a file reader's wrapper or a line number may come first.
_PREAMBLE = r"\A(?:(?:.{0,200}\n){0,6}?(?:Output:|<content>|<file>)\n)?\s*"
_NUMBER = r"(?: *\d+[\t:|→] ?)?"
_SKILL = re.compile(
    rf"{_PREAMBLE}(?:<skill(?:_content|_instructions)?[ >]|#+ Skill: |Base directory for this skill"
    rf"|{_NUMBER}---\r?\n(?=(?:.*\n){{0,12}}?{_NUMBER}name:)(?:.*\n){{0,12}}?{_NUMBER}description:)"
    rf"|\A<path>.*{_RULE_FILE}</path>"
)
_APPENDED_RULES = re.compile(
    rf"^(?:<system-reminder>\s*(?:Instructions from: |.{{0,300}}{_RULE_FILE})"
    rf"|Instructions from: .{{0,300}}{_RULE_FILE}|# AGENTS\.md instructions)",
    re.MULTILINE,
)
_SKILL_TOOL = re.compile(r"(?:(?:load|use|read|get|activate|invoke)_?)?skills?(?:_view|_read)?", re.I)
_READ_TOOL = re.compile(r"read|view|open|cat|get_file", re.I)
_NAMES_RULE_FILE = re.compile(_RULE_FILE.encode())
_PRINTS_RULE_FILE = re.compile(
    rf"\b(?:cat|bat|nl|head|tail|sed -n|Get-Content|view)\b[^|;&>]{{0,300}}{_RULE_FILE}"
)
_LONGEST_READ_CALL = 2000  # a longer call writes something


def is_instruction(item: Item) -> bool:
    """By the result alone. `instructions_in` also finds a plain read of a file of rules."""
    return start_of_instruction(item) is not None


def start_of_instruction(item: Item) -> int | None:
    """Where it begins in the result's text: rules may be appended to a file that was read."""
    if item.kind is not _RESULT or item.type in STATE_TYPES or item.name == RECALL_TOOL:
        return None
    if max(map(bytes(item.raw).rfind, _HINTS)) < 0:  # Backwards is twice as fast.
        return None
    text = text_of(item.value())
    if _SKILL.match(text[:_OPENING_CHARACTERS]):
        return 0
    return appended.start() if (appended := _APPENDED_RULES.search(text)) else None


def instructions_in(items: list[Item]) -> dict[int, int]:
    """The index of each such result, with that of its call, oldest first. Of repeats, only the newest."""
    found: dict[tuple[str, str], tuple[int, int]] = {}
    for opener, index in cuts.partners(items):
        call, result = items[opener], items[index]
        if result.kind is not Kind.RESULT or call.key != result.key or call.name == RECALL_TOOL:
            continue
        if (start := start_of_instruction(result)) is not None or _loads_instruction(call):
            found[call.name, text_of(result.value())[start:]] = index, opener
    return dict(sorted(found.values()))


def every_instruction(items: list[Item]) -> set[Item]:
    """Also the repeats of those that their result alone gives away."""
    keys = {item.key for item in items if item.kind is _CALL and _loads_instruction(item)}
    asked = [item for item in items if item.key in keys]
    return {asked[index] for index in instructions_in(asked)} | {
        item for item in items if item.kind is _RESULT and is_instruction(item)
    }


def _loads_instruction(call: Item) -> bool:
    if _SKILL_TOOL.fullmatch(call.name):
        return True
    if len(call.raw) > _LONGEST_READ_CALL or b".md" not in (raw := bytes(call.raw)):
        return False
    if not _NAMES_RULE_FILE.search(raw):
        return False
    return bool(_READ_TOOL.search(call.name) or _PRINTS_RULE_FILE.search(wire.dumps(call.value()).decode()))
