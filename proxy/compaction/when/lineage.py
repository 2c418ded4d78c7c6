"""Which responses a history descends from. A fork has a new label, but holds the ids that its parent got.

A *witness* is a keyed digest of one such id. A branch that parted before that response cannot show it.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from blake3 import blake3

from proxy.compaction.when.edits import is_issued
from proxy.history.outline import History
from proxy.recall.hidden import is_recall
from proxy.responses.items import Kind, pair_key
from proxy.responses.wire import Json, as_text

SEARCHED_ITEMS = 256  # of the model's, for a witness
_RENEWED_ITEMS = 128  # Each look is a round trip to the store.
_FRESH_ITEMS = 96  # A witness among these is still found at the next look.
_SPOKEN = (Kind.CALL, Kind.MODEL)  # Clients drop reasoning.


def witness_of(history: History, output: Sequence[Json]) -> str:
    """For a response to `history`. Empty if it has no id that is its own."""
    shown = (item for item in reversed(output) if item.get("type") != "reasoning" and not is_recall(item))
    return next(filter(None, (_witness(history, item) for item in shown)), "")


def witnesses_in(history: History, most: int) -> Iterator[str]:
    """Among so many of the model's items, newest first. It parses them, so use a thread."""
    kinds = history.outline.kinds
    spoken = (index for index in reversed(range(len(kinds))) if kinds[index] in _SPOKEN)
    return filter(None, (_witness(history, history.value(index)) for index in islice(spoken, most)))


def is_time_to_renew(history: History, marked: int) -> bool:
    """Now and then as a history grows, so that its witness stays among the items that are searched."""
    return marked // _RENEWED_ITEMS != len(history) // _RENEWED_ITEMS


def needs_new_witness(history: History, witness: str) -> bool:
    """It is old, or was discarded by a retry. For a client that drops ids, no other would do better."""
    newest = list(witnesses_in(history, _FRESH_ITEMS))
    return bool(newest) and witness not in newest


def _witness(history: History, item: Json) -> str:
    name = pair_key(item) or as_text(item.get("id"))
    return blake3(name.encode(), key=history.outline.key).hexdigest(8) if is_issued(name) else ""
