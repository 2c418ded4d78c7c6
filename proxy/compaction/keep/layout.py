"""Putting a replacement history in order, and making sure that it fits."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from proxy.compaction.keep import shrink
from proxy.compaction.keep.retention import WORK, Kept, Wishes, retain
from proxy.compaction.keep.scene import Scene
from proxy.compaction.when.limits import Budgets
from proxy.history import cuts
from proxy.history.item import Item, total
from proxy.responses.items import Kind
from proxy.responses.wire import Json

_RESULTS = frozenset({Kind.RESULT})
_ALL = frozenset(Kind) - {Kind.TRIGGER}
_ALL_BUT_CONTEXT = _ALL - {Kind.CONTEXT}


@dataclass(slots=True)
class Draft:
    """A replacement history that no one has stored yet."""

    strategy: str
    items: list[Item]
    fresh: list[Item] = field(default_factory=list)  # what still follows it unchanged
    summary: str = ""
    summary_tokens: int = 0

    @property
    def size(self) -> int:
        return total(self.items) + total(self.fresh)


def compose(strategy: str, scene: Scene, budgets: Budgets, handoff: list[Item], wishes: Wishes) -> Draft:
    kept = retain(scene, wishes, budgets.target - total(handoff) - total(scene.fresh))
    draft = fitted(Draft(strategy, _arrange(scene, kept, handoff, wishes), scene.fresh), budgets)
    draft.summary_tokens = total(handoff)
    return draft


def _arrange(scene: Scene, kept: Kept, handoff: list[Item], wishes: Wishes) -> list[Item]:
    messages: list[Item] = []
    context: list[Item] = []
    state: list[Item] = []
    work: list[Item] = []
    unseen: list[Item] = []
    for index, item in kept.items.items():
        if index in kept.unseen_input:
            unseen.append(item)
        elif item.kind is Kind.USER:
            messages.append(item)
        elif item.kind in WORK:
            work.append(item)
        else:
            (state if wishes.remote and index in kept.state else context).append(item)
    # A provider may ignore what precedes its compaction item, so state is declared again after it.
    handoff = handoff + _merged_updates(state)
    if scene.has_new_input:
        return messages + handoff + work + context + unseen
    return messages[:-1] + context + messages[-1:] + handoff + work


def _merged_updates(state: list[Item]) -> list[Item]:
    updates = [item for item in state if item.type == "configuration_update"]
    values = [update.value() for update in updates]
    # Changes of tools are steps that refer to one another, so several are replayed and not merged.
    if len(updates) < 2 or sum(bool(value.get("tools")) for value in values) > 1:
        return state
    merged: Json = reduce(_merge, values)
    merged.pop("id", None)
    return [item for item in state if item not in updates] + [Item.of(merged)]


def _merge(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return old if new is None else new
    # A format is one choice, not a set of options.
    return old | {
        name: inner if name == "format" else _merge(old.get(name), inner) for name, inner in new.items()
    }


def fitted(draft: Draft, budgets: Budgets) -> Draft:
    """Past the ceiling, clip results, or more if need be; then give up what cannot be clipped."""
    if draft.size <= budgets.ceiling:
        return draft
    items = draft.items + draft.fresh
    # Well under the limit, or the very next request would need another compaction.
    goal = budgets.room * 3 // 4
    # Later context goes last, but it does go: a wrapper can hold the whole output of a command.
    for kinds in (_RESULTS, _ALL_BUT_CONTEXT, _ALL):
        if total([item for item in items if item.kind not in kinds]) < goal - budgets.room // 10:
            break
    items = shrink.squeezed(items, goal, kinds)
    for lost in ({Kind.REASONING}, WORK, WORK | {Kind.COMPACTION}):
        if total(items) > budgets.ceiling:
            items = _without(items, frozenset(lost))

    # The checkpoint must now cover every fresh item that changed, and no more.
    same = 0
    while same < min(len(draft.fresh), len(items)) and items[-1 - same] is draft.fresh[-1 - same]:
        same += 1
    while same < len(draft.fresh) and draft.fresh[-1 - same].kind is Kind.REASONING and same:
        same -= 1
    cut = len(items) - same
    return Draft(draft.strategy, items[:cut], items[cut:])


def _without(items: list[Item], kinds: frozenset[Kind]) -> list[Item]:
    open_calls = cuts.unanswered(items, cuts.partners(items))
    staying = [i for i, item in enumerate(items) if item.kind not in kinds]
    return list(cuts.select(items, staying + open_calls).values())
