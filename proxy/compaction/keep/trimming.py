"""What a trim would set aside, and what it leaves in view."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from proxy.compaction.keep import pointers
from proxy.compaction.keep.in_use import still_in_use
from proxy.compaction.when.rent import RECENT_CALLS, RECENT_TOKENS, SHORT_TOKENS
from proxy.history.cuts import cut_points, partners
from proxy.history.item import Item
from proxy.history.sampling import AlikeTexts
from proxy.responses.items import FROM_MODEL, RECALL_TOOL, Kind

_WORKING_TOKENS = 30_000  # Files in use fill what the recent calls leave of this.
_PLAN_TOOL = re.compile(r"plan|todo", re.IGNORECASE)
_SIZE_AND_PREVIEW = re.compile(rb"set aside: [\d,]+ tokens, ([\d,]+ lines?\..*?)\]\"")
_COMMAND_FIELDS = ("name", "arguments", "input", "action")


@dataclass(slots=True, frozen=True)
class Draft:
    items: list[Item]  # as they go upstream now
    pointers: dict[int, Item]  # by index, in order
    ages: list[int]  # for each item, how many model calls have been made after the one it belongs to
    recent_calls: int
    wanted_back: frozenset[int]  # the results that were a recall, or a second read of what was set aside

    def trimmed(self, start: int = 0) -> list[Item]:
        """With the items before `start` left as they are."""
        return [self.pointers.get(i, item) if i >= start else item for i, item in enumerate(self.items)]


def draft(items: list[Item], is_instruction: Callable[[Item], bool], care: float = 1, seen: int = 0) -> Draft:
    """Tokenizes, so call it off the event loop.

    `care`, from 1 up, keeps that many times as much in view. `seen` is the last handle of the request before.
    """
    ages, recent_calls = _ages(items), round(RECENT_CALLS * care)
    calls = {later: first for first, later in partners(items) if items[first].key == items[later].key}
    recent = _recent(items, ages, recent_calls, round(RECENT_TOKENS * care))
    recent.update(_newest_batch(items, seen) if seen else ())
    newest_calls = {item.name: at for at, item in enumerate(items) if item.name and item.kind is Kind.CALL}
    plans = {index for name, index in newest_calls.items() if _PLAN_TOOL.search(name)}
    recalls = {later for later, first in calls.items() if items[first].name == RECALL_TOOL}
    found: dict[int, Item] = {}
    count_pointer = AlikeTexts().count
    for index, item in enumerate(items):
        if item.tokens <= SHORT_TOKENS or index in recent or index in plans:
            continue
        is_hidden = index in recalls and not item.handle
        pointer = pointers.recalled_note(item) if is_hidden else pointers.set_aside(item, count_pointer)
        if pointer is not item and not is_instruction(item):
            found[index] = pointer
    room = round(_WORKING_TOKENS * care) - sum(items[index].tokens for index in recent)
    for index in still_in_use(items, ages, calls, list(found), room):
        del found[index]
    return Draft(items, found, ages, recent_calls, frozenset(recalls | _read_again(items, calls, found)))


def start_of_recent(items: list[Item], care: float) -> int:
    """Where the steps begin that no cut for economy may touch."""
    recent = _recent(items, _ages(items), round(RECENT_CALLS * care), round(RECENT_TOKENS * care))
    return max(at for at in cut_points(items) if at <= min(recent, default=0))


def _ages(items: list[Item]) -> list[int]:
    """A hop that only recalled is no call of the client's, and must not push one out of the recent ones."""
    ages, age, is_seen = [0] * len(items), 0, False
    for index, before in pairwise(range(len(items) - 1, -2, -1)):
        ages[index] = age
        if (item := items[index]).kind in FROM_MODEL:
            is_seen |= item.handle != 0
            if before < 0 or items[before].kind not in FROM_MODEL:
                age, is_seen = age + is_seen, False
    return ages


def _recent(items: list[Item], ages: list[int], calls: int, budget: int) -> set[int]:
    """The newest call's results stay whatever their size: the model has not seen them."""
    recent = set()
    for index in reversed(range(len(items))):
        if ages[index] >= calls or (ages[index] and budget <= 0):
            break
        recent.add(index)
        budget -= items[index].tokens if items[index].kind is Kind.RESULT else 0
    return recent


def _newest_batch(items: list[Item], seen: int) -> Iterator[int]:
    """Some clients put each result right after its call, so one response looks like many."""
    for index in reversed(range(len(items))):
        if items[index].kind in (Kind.CALL, Kind.RESULT):
            yield index
        if 0 < items[index].handle <= seen + 1 or items[index].kind in (Kind.REASONING, Kind.MODEL):
            return


def _read_again(items: list[Item], calls: dict[int, int], found: dict[int, Item]) -> set[int]:
    """The same call again, with a result that looks like one that had been set aside."""
    gone, again = set[tuple[str, bytes]](), set()
    for index, first in calls.items():
        if index in found and not gone:
            continue
        pointer = found.get(index, items[index])
        if not pointer.is_whole and (looks := _SIZE_AND_PREVIEW.search(pointer.raw)):
            call = items[first].value()
            read = (str([call.get(name) for name in _COMMAND_FIELDS]), bytes(looks[1]))
            if index not in found:
                gone.add(read)
            elif read in gone:
                again.add(index)
    return again
