"""Which of the past stays beside a handoff. Every choice is a set of indexes into it."""

import re
from dataclasses import dataclass

from proxy.compaction.keep import shrink
from proxy.compaction.keep.scene import Scene
from proxy.history import cuts
from proxy.history.fingerprint import meaning
from proxy.history.item import Item
from proxy.responses.items import FROM_MODEL, STATE_TYPES, Kind, text_of, texts

WORK = FROM_MODEL | {Kind.RESULT, Kind.UNKNOWN}
_TAG = re.compile(r"\s*(<[\w -]{1,60}|# AGENTS\.md)")
_MAX_LATER_CONTEXT_TOKENS = 10_000
_MAX_AGENT_MESSAGE_TOKENS = 10_000
_FINAL_AGENT_MESSAGE = "Message Type: FINAL_ANSWER"
_LEAST_USEFUL_CLIP = 64


@dataclass(slots=True, frozen=True)
class Wishes:
    """The most that a strategy would keep, room permitting."""

    message_tokens: int = 0
    tail_tokens: int = 0
    tail_items: int = 0
    tail_spans_turns: bool = False
    remote: bool = False  # a provider's compaction item is the handoff


@dataclass(slots=True)
class Kept:
    items: dict[int, Item]  # by index in the past, in order
    state: set[int]  # items that carry state, with their partners
    tail: set[int]
    unseen_input: set[int]


def retain(scene: Scene, wishes: Wishes, budget: int) -> Kept:
    """Keep what must stay, whatever it takes; then spend what is left of `budget`, newest first."""
    past, answered, unseen_step = scene.past, scene.answered, scene.unseen_step
    inputs = [i for i, item in enumerate(past) if item.kind is Kind.USER]
    unseen_input = {i for i in inputs if i >= answered}
    live_task = set() if scene.has_new_input else set(inputs[-1:])
    tail = {i for i in range(unseen_step, len(past)) if past[i].kind in WORK}
    open_calls = {i for i in cuts.unanswered(past, cuts.partners(past)) if past[i].is_async}
    # An async call whose result comes after the cut must still be there to be answered.
    open_calls |= {i for i, item in enumerate(past) if item.kind is Kind.CALL and _answers(scene.fresh, item)}
    context, spare_context = _later_context(past)
    select = cuts.Selector(past).select
    state = set(select(i for i in context if past[i].type in STATE_TYPES))

    def cost(indexes: set[int]) -> int:
        return sum(past[i].tokens for i in indexes)

    chosen = set(select(unseen_input | live_task | tail | open_calls | context))
    budget -= cost(chosen)
    chosen |= (extra := _newest_within(past, spare_context, min(_MAX_LATER_CONTEXT_TOKENS, budget // 10)))
    budget -= cost(extra)

    older = [i for i in inputs if i not in chosen and (not wishes.remote or _suits_remote(past[i]))]
    message_budget = wishes.message_tokens - cost(live_task)
    reserved = min(message_budget, cost(set(older)), budget // 2)
    tail_budget = min(wishes.tail_tokens - cost(tail), budget - max(0, reserved))
    earliest = 0 if wishes.tail_spans_turns else max((i for i in inputs if i < answered), default=0)
    extra = _recent_steps(past, earliest, unseen_step, tail_budget, wishes.tail_items - len(tail))
    budget -= cost(extra - chosen)
    tail |= extra

    messages = bounded_messages({i: past[i] for i in older}, min(message_budget, budget))
    items = select(chosen | tail | messages.keys())
    return Kept(items | messages, state, tail, unseen_input)


def bounded_messages(messages: dict[int, Item], budget: int) -> dict[int, Item]:
    """Newest first. The oldest that partly fits is clipped."""
    kept = {}
    for index, item in reversed(messages.items()):
        if item.tokens > budget:
            if budget >= _LEAST_USEFUL_CLIP and (part := shrink.clipped(item, budget)).tokens <= budget:
                kept[index] = part
            break
        kept[index] = item
        budget -= item.tokens
    return dict(reversed(kept.items()))


def _answers(fresh: list[Item], call: Item) -> bool:
    return call.is_async and any(item.key == call.key for item in fresh)


def _suits_remote(item: Item) -> bool:
    if item.type != "agent_message":
        return True
    return item.tokens <= _MAX_AGENT_MESSAGE_TOKENS and not text_of(item.value()).startswith(
        _FINAL_AGENT_MESSAGE
    )


def _later_context(past: list[Item]) -> tuple[set[int], list[int]]:
    """What must stay, and what may. Later context is often a diff, so the newest alone is not enough."""
    required, optional = set(), []
    seen: set[bytes] = set()
    topics: set[str] = set()
    for index in range(len(past) - 1, -1, -1):
        item = past[index]
        if item.kind is not Kind.CONTEXT and item.type not in STATE_TYPES:
            continue
        value = item.value()
        if (content := meaning(value)) in seen:
            continue
        seen.add(content)
        own = {tag[1] if (tag := _TAG.match(text)) else "" for text in texts(value)} or {item.type}
        if item.type in STATE_TYPES or not own <= topics:
            required.add(index)
        else:
            optional.append(index)
        topics |= own
    return required, optional


def _newest_within(past: list[Item], newest_first: list[int], budget: int) -> set[int]:
    kept = set()
    for index in newest_first:
        if (budget := budget - past[index].tokens) < 0:
            break
        kept.add(index)
    return kept


def _recent_steps(past: list[Item], start: int, end: int, tokens: int, count: int) -> set[int]:
    kept: set[int] = set()
    openers = {later: first for first, later in cuts.partners(past)}
    for step in reversed(cuts.steps(past[:end])):
        work = {i for i in step if past[i].kind in WORK}
        # A late result brings its async call along.
        tokens -= sum(past[i].tokens for i in work | {openers[i] for i in work if i in openers})
        count -= len(work)
        if step.start < start or tokens < 0 or count < 0:
            break
        kept |= work
    return kept
