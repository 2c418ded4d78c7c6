"""The `summary` strategy: a model writes a handoff, in several passes if the history needs them."""

import asyncio
from bisect import bisect_right
from itertools import accumulate

from proxy.compaction import prompts
from proxy.compaction.keep import ledger, shrink
from proxy.compaction.keep.layout import Draft, compose
from proxy.compaction.keep.masking import masked_past
from proxy.compaction.keep.retention import Wishes
from proxy.compaction.strategies.interface import Strategy
from proxy.compaction.strategies.side_calls import Compaction, Failed, Fields, Unsupported
from proxy.history import cuts
from proxy.history.item import Item, total
from proxy.history.tokens import count_text
from proxy.responses import wire
from proxy.responses.items import Kind, message, text_of
from proxy.responses.reply import Reply

_MAX_PASSES = 32
_CLIENT_TOOLS = frozenset({"function", "custom", "namespace"})
_CLIPPABLE = frozenset(Kind) - {Kind.REASONING}
_HANDOFF_WRAPPING_TOKENS = 80


def wishes_of(compaction: Compaction) -> Wishes:
    policy = compaction.turn.policy
    # What arrives before a prepared checkpoint is used stays verbatim, so it is part of the tail.
    to_come = (
        max(0, compaction.limits.limit - compaction.report.tokens_before) if compaction.cause.ahead else 0
    )
    return Wishes(policy.user_message_tokens, max(0, policy.tail_tokens - to_come), policy.tail_items)


async def summarize(compaction: Compaction) -> Draft:
    policy, budgets = compaction.turn.policy, compaction.budgets
    # A summary is read back by the next pass, so it must suit the summarizer's window too.
    allowed = min(budgets.summary, compaction.capacity // 4)
    prompt = Item.of(message("user", prompts.summary_request(policy.compact_prompt, allowed)))
    summary = ""
    for chunk in await asyncio.to_thread(_chunks, compaction, prompt, allowed):
        so_far = [Item.of(message(policy.summary_role, prompts.handoff(summary, "")))] if summary else []
        summary = await _ask(compaction, [*compaction.scene.leading, *so_far, *chunk, prompt], allowed)
    return await asyncio.to_thread(_draft, compaction, summary)


def _draft(compaction: Compaction, summary: str) -> Draft:
    text = prompts.handoff(summary, ledger.render(compaction.scene.ledger, compaction.budgets.ledger))
    handoff = Item.of(message(compaction.turn.policy.summary_role, text))
    draft = compose("summary", compaction.scene, compaction.budgets, [handoff], wishes_of(compaction))
    draft.summary, draft.summary_tokens = summary, count_text(summary)
    return draft


def _chunks(compaction: Compaction, prompt: Item, allowed: int) -> list[list[Item]]:
    """The past in pieces that the summarizer can take, oldest first. Usually there is one."""
    scene = compaction.scene
    answered = scene.answered
    room = (
        compaction.capacity - scene.fixed - prompt.tokens - min(allowed, max(256, compaction.capacity // 25))
    )
    # Results that the model has yet to see stay after the summary, so it can do without them.
    for end in (len(scene.past), scene.unseen_step):
        past = [item for i, item in enumerate(scene.past[:end]) if i < answered or item.kind is not Kind.USER]
        if total(past) <= room:
            return [past]

    room -= allowed + _HANDOFF_WRAPPING_TOKENS
    if room < allowed:
        raise Failed("the context leaves a summarizer no room")
    if total(past) > room * _MAX_PASSES:
        past = masked_past(scene, room, len(past))[: scene.unseen_step]
    spans = _spans(past, room)
    if len(spans) > _MAX_PASSES:
        spans = spans[:1] + spans[1 - _MAX_PASSES :]
    select = cuts.Selector(past).select
    return [shrink.squeezed(list(select(span).values()), room, _CLIPPABLE) for span in spans]


def _spans(items: list[Item], room: int) -> list[range]:
    ends = [step.stop for step in cuts.steps(items)]
    sizes = [0, *accumulate(item.tokens for item in items)]
    spans, start = [], 0
    while start < len(items):
        fitting = bisect_right(ends, sizes[start] + room, key=sizes.__getitem__) - 1
        end = ends[max(fitting, bisect_right(ends, start))]
        spans.append(range(start, end))
        start = end
    return spans


async def _ask(compaction: Compaction, items: list[Item], allowed: int) -> str:
    body, retries = compaction.turn.history.body, compaction.turn.policy.retries
    fields: Fields = compaction.streaming_fields()
    if compaction.model == compaction.turn.policy.summary_model != compaction.turn.model:
        fields |= {"reasoning": None, "text": None, "include": None}  # Another model may not take them.
    window = (await compaction.windows.of(compaction.turn, compaction.model)).tokens

    def read(reply: Reply) -> str:
        return _validated(reply, allowed, window)

    tools = wire.as_list(body.get("tools"))
    if not tools and not any(item.type in ("additional_tools", "tool_search_output") for item in items):
        return await compaction.ask("/responses", fields, items, read, retries)
    try:
        return await compaction.ask("/responses", fields | {"tool_choice": b'"none"'}, items, read, retries)
    except Unsupported as refusal:
        if not refusal.error or "tool_choice" not in refusal.error.message:
            raise
    # The provider cannot be told not to act, so take away the tools that it would run itself.
    if tools:
        fields["tools"] = wire.dumps([t for t in tools if wire.as_object(t).get("type") in _CLIENT_TOOLS])
    return await compaction.ask("/responses", fields, items, read, retries)


def _validated(reply: Reply, allowed: int, window: int) -> str:
    messages = [item for item in reply.output if item.get("type") == "message"]
    parts = [wire.as_object(part) for item in messages for part in wire.as_list(item.get("content"))]
    finals = [item for item in messages if item.get("phase") != "commentary"] or messages
    text = "\n".join(map(text_of, finals)).strip()
    called = any(wire.as_text(item.get("type")).endswith("_call") for item in reply.output)
    if any(part.get("type") == "refusal" for part in parts):
        raise Failed("the summarizer refused")
    if called and prompts.HEADING not in text:
        raise Failed("the summarizer called a tool instead", passing=True)
    if not text:
        raise Failed("the summary was empty", passing=True)
    # llama.cpp reports an answer that ran into the window's end as completed.
    ran_out = reply.usage is not None and 0 <= window - reply.usage.input - reply.usage.output <= 1
    if ran_out or any(item.get("status") == "incomplete" for item in messages):
        raise Failed("the summary was cut off", passing=True)
    if count_text(text) > allowed:
        raise Failed("the summary was too long", passing=True)
    return text


SUMMARY = Strategy("summary", summarize)
