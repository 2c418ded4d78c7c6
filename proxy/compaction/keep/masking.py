"""Making room with no model: markers for old results, and as a last resort no old steps at all."""

from dataclasses import replace

from proxy.compaction import prompts
from proxy.compaction.keep import ledger, shrink
from proxy.compaction.keep.layout import Draft, fitted
from proxy.compaction.keep.retention import WORK, Wishes, retain
from proxy.compaction.keep.scene import Scene
from proxy.compaction.policy import Policy
from proxy.compaction.when.limits import Budgets
from proxy.history.item import Item, total
from proxy.responses.items import HANDOFFS, STATE_TYPES, Kind, message


def mask(scene: Scene, budgets: Budgets, policy: Policy, *, must_shrink: bool) -> Draft:
    """Mask old results. If that is not enough and `must_shrink`, drop the oldest steps, then clip."""
    past = masked_past(scene, min(policy.tail_tokens, budgets.target // 2), policy.tail_items)
    draft = Draft("mask", past, scene.fresh)
    if not must_shrink or draft.size <= budgets.room - budgets.least_gain:
        return draft
    return _drop_oldest(replace(scene, past=past), budgets, policy)


def masked_past(scene: Scene, recent_tokens: int, recent_items: int) -> list[Item]:
    past = scene.past
    recent = scene.unseen_step
    recent_tokens -= total(past[recent:])
    while (
        recent > max(0, len(past) - recent_items)
        and (recent_tokens := recent_tokens - past[recent - 1].tokens) >= 0
    ):
        recent -= 1
    inputs = [item for item in past if item.kind is Kind.USER]
    live_task = None if scene.has_new_input or not inputs else inputs[-1]
    return [item if item is live_task else _masked(item) for item in past[:recent]] + past[recent:]


def _masked(item: Item) -> Item:
    if item.kind is Kind.RESULT and item.type not in STATE_TYPES:
        return shrink.masked(item, text=True)
    return shrink.masked(item, text=False) if item.images and item.kind is not Kind.CONTEXT else item


def _drop_oldest(scene: Scene, budgets: Budgets, policy: Policy) -> Draft:
    past = scene.past
    text = "\n".join(filter(None, (prompts.DROPPED_NOTE, ledger.render(scene.ledger, budgets.ledger))))
    note = Item.of(message("user", prompts.notice(text)))
    # The last handoff is all that remains of earlier windows.
    handoff = {i: item for i, item in enumerate(past) if item.kind in HANDOFFS}
    handoff = dict(list(handoff.items())[-1:])
    wishes = Wishes(policy.user_message_tokens, budgets.target, len(past), tail_spans_turns=True)
    kept = retain(scene, wishes, budgets.target - total([note, *handoff.values(), *scene.fresh]))
    chosen = dict(sorted((kept.items | handoff).items()))
    items = list(chosen.values())
    if len(items) < len(past):
        items.insert(next((at for at, item in enumerate(items) if item.kind in WORK), len(items)), note)
    return fitted(Draft("mask", items, scene.fresh), budgets)
