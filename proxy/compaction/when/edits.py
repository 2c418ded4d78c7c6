"""How a history differs from the one that a checkpoint was made for. All of it parses, so use a thread."""

import re
from dataclasses import dataclass, field

import msgspec
from blake3 import blake3

from proxy.compaction.records import Edit, Habits, Trail
from proxy.history import fingerprint
from proxy.history.fingerprint import SIZE
from proxy.history.outline import History
from proxy.history.traits import traits_of
from proxy.responses import wire
from proxy.responses.items import FROM_MODEL, Kind, is_media, is_reminder_text, pair_key, text_of
from proxy.responses.wire import Json, as_list

_RESULT = Kind.RESULT
_MOST_UNSETTLED = 40
_APPENDIX_START = re.compile(r"\n+|<(?=\w)")
_LONGEST_APPENDIX = 20_000  # characters
_LONGEST_MESSAGE = 1_000_000
_MOST_STEMS = 200
# A counter, such as `call_12` or `functions.read:12`, is also the id of another conversation's call.
_LONG_RUN = re.compile(r"[A-Za-z0-9]{8}")
_COUNTER = re.compile(r"(?:.*[^A-Za-z0-9])?[a-z]*+(?:[A-Z][a-z]{2,}+)*+0*+\d{0,6}")


@dataclass(slots=True)
class Comparison:
    indexes: list[int]  # in the history, of the item with each handle
    same: int = 0  # how many items are as they were, or have only lost output
    lost: dict[int, int] = field(default_factory=dict)  # the weight that went, by handle
    edit: Edit | None = None  # what ended them
    lost_appendix: bool = False  # the end has come off what was the user's newest message


def indexes_of(history: History) -> list[int]:
    kinds, reasoning = history.outline.kinds, Kind.REASONING
    return [index for index in range(history.outline.leading, len(kinds)) if kinds[index] != reasoning]


def trail_of(history: History, covered: int, habits: Habits) -> Trail:
    kinds, numbered = history.outline.kinds, list(enumerate(indexes_of(history), 1))
    message = next((each for each in reversed(numbered) if kinds[each[1]] == Kind.USER), None)
    within = [(handle, index) for handle, index in numbered if index < covered]
    results = (handle for handle, index in within if kinds[index] == _RESULT)
    traits, prints, leading = history.outline.traits, history.outline.prints, history.outline.leading
    starts = [(index - leading) * SIZE for _, index in within]
    return Trail(
        prints=b"".join([prints[at : at + SIZE] for at in starts]),
        results=dict(zip(results, zip(traits[::2], traits[1::2], strict=True), strict=False)),
        length=len(numbered),
        newest_step=next((h for h, index in reversed(numbered) if kinds[index] in FROM_MODEL), 0),
        newest_message=message[0] if message else 0,
        stems=_stems(history.value(message[1])) if message else {},
        habits=habits,
    )


def compare(trail: Trail, history: History, *, follows_pruning: bool) -> Comparison:
    found, kinds = Comparison(indexes_of(history)), history.outline.kinds
    answered = max(kinds.rfind(kind) for kind in FROM_MODEL)
    placeholders: set[str] = set()
    not_shorter: dict[int, str] = {}
    for handle, index in enumerate(found.indexes[: len(trail.prints) // SIZE], 1):
        if _is_unchanged(trail, history, handle, index):
            pass
        elif handle == trail.newest_message and follows_pruning:
            is_tagged = trail.stems.get(_stem(item := history.value(index), text_of(item)))
            found.lost_appendix = is_tagged is not None and kinds[index] == Kind.USER
            if not found.lost_appendix or not (is_tagged or trail.habits.appends_to_newest_message):
                found.edit = _edit_at(history, handle, index)
                break
            found.lost[handle] = 0
        else:
            item, old = history.value(index), trail.results.get(handle)
            call, weight = traits_of(item)
            if not (follows_pruning and old and old[0] == call and index < answered):
                found.edit = _edit_at(history, handle, index)
                break
            if weight < (old[1] if is_issued(pair_key(item)) else old[1] // 2):
                placeholders.add(text_of(item))
            else:
                not_shorter[handle] = text_of(item)
            found.lost[handle] = max(0, old[1] - weight)
        found.same = handle
    # A client that blanks results does so to "ok" too, with the words that it uses for the long ones.
    if first := next((handle for handle, text in not_shorter.items() if text not in placeholders), 0):
        found.same, found.edit = first - 1, _edit_at(history, first, found.indexes[first - 1])
    return found


def habits_after(trail: Trail, found: Comparison) -> Habits:
    """Only a history that went on shows a habit. One that got shorter was rolled back."""
    if not (edit := found.edit) or len(found.indexes) <= trail.length:
        return trail.habits
    if edit.position == trail.newest_message and found.lost_appendix:
        return msgspec.structs.replace(trail.habits, appends_to_newest_message=True)
    if edit.position == trail.newest_message:
        return msgspec.structs.replace(trail.habits, edits_newest_message=True)
    if trail.habits.unsettled < (depth := trail.length - edit.position + 1) <= _MOST_UNSETTLED:
        return msgspec.structs.replace(trail.habits, unsettled=depth)
    return trail.habits


def settled_count(history: History, habits: Habits) -> int:
    """How many items this client is not going to change."""
    count = len(history)
    if habits.unsettled:
        count = indexes_of(history)[-habits.unsettled :][0]
    if habits.edits_newest_message and Kind.USER in history.outline.kinds:
        count = min(count, history.outline.kinds.rfind(Kind.USER))
    return count


def is_issued(call_id: str) -> bool:
    return bool(_LONG_RUN.search(call_id)) and not _COUNTER.fullmatch(call_id[-100:])


def _is_unchanged(trail: Trail, history: History, handle: int, index: int) -> bool:
    """After the first change the chains differ, so an item is hashed onto the old one."""
    start = (handle - 1) * SIZE
    wanted, before = trail.prints[start : start + SIZE], trail.prints[max(0, start - SIZE) : start]
    return wanted == history.fingerprint(index + 1) or wanted == fingerprint.extend(
        history.outline.key, before, history.value(index)
    )


def _stems(message: Json) -> dict[bytes, bool]:
    text = text_of(message)
    starts = [*_APPENDIX_START.finditer(text, max(0, len(text) - _LONGEST_APPENDIX))]
    stems: dict[bytes, bool] = {}
    for start in starts[-_MOST_STEMS:] if len(text) <= _LONGEST_MESSAGE else ():
        stems.setdefault(_stem(message, text[: start.start()]), is_reminder_text(text[start.start() :]))
    return stems


def _stem(message: Json, text: str) -> bytes:
    media = sum(map(is_media, as_list(message.get("content"))))
    return blake3(wire.canonical([text.rstrip(), media])).digest(8)


def _edit_at(history: History, handle: int, index: int) -> Edit:
    return Edit(handle, Kind(history.outline.kinds[index]).name.lower())
