"""What an accepted request teaches: the branch's size, the model's window, and when to prepare."""

import asyncio
from dataclasses import replace

from proxy.compaction.engine import Engine, Plan
from proxy.compaction.learned.windows import SMALLEST_GUESSED_WINDOW
from proxy.compaction.ports import Turn
from proxy.compaction.records import Mark
from proxy.history.tokens import measure_item
from proxy.responses.errors import Overflow
from proxy.responses.items import HOSTED_TYPES, WRAPPERS, Kind, classify, text_of
from proxy.responses.reply import Reply, Usage
from proxy.responses.wire import Json, as_text


async def learn(
    engine: Engine, turn: Turn, plan: Plan, reply: Reply, *, recorded_as: str, may_prepare: bool
) -> Usage:
    """Returns the usage to book: as reported, or else estimated."""
    history, position = turn.history, plan.position
    usage = reply.usage or await _estimated_usage(engine, turn, plan, reply)
    tokens, estimated = usage.input, usage.estimated
    kinds = {classify(item, WRAPPERS) for item in reply.output}
    # Usage sums every pass of a response that ran hosted tools or compacted, so it is no size.
    if Kind.COMPACTION in kinds or any(item.get("type") in HOSTED_TYPES for item in reply.output):
        tokens, estimated = min(tokens, (await engine.count(turn, plan)).tokens), True
    elif engine.windows.hidden_overflow(turn, turn.model, reply):
        engine.windows.refused(turn, turn.model, Overflow(tokens=tokens), None)
    elif not estimated:
        engine.windows.accepted(turn, turn.model, tokens)
        if true_size := await _size_if_truncated(engine, turn, plan, usage):
            engine.windows.refused(turn, turn.model, Overflow(window=tokens), None)
            tokens, estimated = true_size, True

    mark = Mark(
        fingerprint=history.fingerprint(len(history)),
        count=len(history),
        checkpoint_id=position.checkpoint_id,
        tokens=tokens,
        output_tokens=usage.output,
        estimated=estimated,
        history_tokens=tokens + plan.tokens_saved,
        prefill=position.mark.prefill if position.mark else tokens,
        context_bytes=history.context_bytes(),
        context_digest=history.context_digest(),
        model=turn.model,
        comp_hash=turn.comp_hash,
        recorded_as=recorded_as,
    )
    if turn.scope.family:
        engine.store.keep_mark(turn.scope, mark, position.last)
    if history.outline.last_opaque >= 0 or not position.last:
        _note_output_sizes(engine, turn, reply.output, usage)
    # With no call to answer the turn has ended, and there may be no next one.
    if may_prepare and tokens + usage.output >= plan.limits.early and Kind.CALL in kinds:
        engine.prepare(
            turn, replace(plan, position=replace(position, mark=mark, marked=len(history)), estimate=None)
        )
    return usage


async def _estimated_usage(engine: Engine, turn: Turn, plan: Plan, reply: Reply) -> Usage:
    written = await asyncio.to_thread(lambda: sum(measure_item(item).tokens for item in reply.output))
    return Usage((await engine.count(turn, plan)).tokens, output=written, estimated=True)


async def _size_if_truncated(engine: Engine, turn: Turn, plan: Plan, usage: Usage) -> int:
    """Ollama drops old messages and says nothing: the history grows, and its usage does not."""
    mark, history = plan.position.mark, turn.history
    if not mark or plan.window.source in ("configured", "listed") or len(history) <= mark.count:
        return 0
    if not SMALLEST_GUESSED_WINDOW <= usage.input <= mark.tokens or history.body.text("truncation") == "auto":
        return 0
    kinds = history.outline.kinds
    if Kind.COMPACTION in kinds or (plan.checkpoint and plan.checkpoint.has_ciphertext):
        return 0
    afresh = replace(plan, position=replace(plan.position, mark=None), estimate=None)
    estimate = await engine.count(turn, afresh)
    return estimate.tokens if estimate.visible > usage.input * 1.3 else 0


def _note_output_sizes(engine: Engine, turn: Turn, output: list[Json], usage: Usage) -> None:
    """Share the reported output among its items: reasoning evenly, the rest by length."""
    thoughts = [item for item in output if item.get("type") == "reasoning"]
    others = [item for item in output if item.get("type") != "reasoning"]
    lengths = [
        1 + len(text_of(item) or as_text(item.get("arguments") or item.get("input"))) for item in others
    ]
    spoken = max(0, usage.output - usage.reasoning)
    sizes = [usage.reasoning // len(thoughts) for _ in thoughts] + [
        spoken * n // sum(lengths) for n in lengths
    ]
    for item, size in zip(thoughts + others, sizes, strict=True):
        if item_id := as_text(item.get("id"))[:128]:
            engine.output_sizes[turn.scope.tenant, item_id] = size
