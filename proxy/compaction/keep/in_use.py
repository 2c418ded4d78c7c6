"""The old reads and edits of files that the agent is still working on. Its next edit will quote them."""

from functools import cache

from proxy.compaction.keep.ledger import paths_named_by
from proxy.history.item import Item
from proxy.history.quotes import quoted_lines
from proxy.responses.items import Kind, text_of

_LARGEST_TOKENS = 1500  # A larger one pays more rent between two trims than a recall costs.
_IN_USE_CALLS = 50
_SUPERSEDED_SHARE = 0.5  # of its lines, that a later read or edit shows too


def still_in_use(
    items: list[Item], ages: list[int], calls: dict[int, int], candidates: list[int], budget: int
) -> list[int]:
    """Those of `candidates` to keep, newest first. `calls` gives the index of each result's call."""

    @cache
    def files(index: int) -> frozenset[str]:
        # One file goes by absolute and by relative paths.
        return frozenset(path.rpartition("/")[2] for path in paths_named_by(items[index]))

    in_use: set[str] = set()
    for index, item in enumerate(items):
        if item.kind is Kind.CALL and ages[index] < _IN_USE_CALLS and quoted_lines(item.value()):
            in_use |= files(index)

    kept, in_view, old = [], set[str](), set(candidates)
    for index in reversed(range(len(items))):
        item, call = items[index], calls.get(index, index)
        if ages[index] >= _IN_USE_CALLS:
            break
        if items[call].kind is not Kind.CALL or not files(call) & in_use:
            continue
        lines = _lines(item)
        if index in old:
            is_superseded = bool(lines) and len(lines & in_view) >= _SUPERSEDED_SHARE * len(lines)
            if is_superseded or item.tokens > min(budget, _LARGEST_TOKENS):
                continue
            kept.append(index)
            budget -= item.tokens
        in_view |= lines
    return kept


def _lines(item: Item) -> set[str]:
    """Without their numbers, which an edit shifts."""
    return {line.lstrip("0123456789:|→ \t") for line in text_of(item.value()).split("\n")} - {""}
