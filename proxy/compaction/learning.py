"""What the provider's answer teaches: the branch's size, the model's window, and when to prepare."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from proxy.compaction.engine import Engine
from proxy.compaction.learned.windows import SMALLEST_GUESSED_WINDOW, Windows
from proxy.compaction.matching import Matcher
from proxy.compaction.ports import CheckpointStore, Turn
from proxy.compaction.records import Mark
from proxy.compaction.when.lineage import is_time_to_renew
from proxy.compaction.when.load import load_of
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.triggers import CIPHERTEXT_REFUSED, OVERFLOW, REQUEST_LIMIT, Cause
from proxy.history.tokens import measure_item
from proxy.responses.errors import Overflow, ProviderError
from proxy.responses.items import HOSTED_TYPES, WRAPPERS, Kind, classify, text_of
from proxy.responses.reply import Reply, Usage
from proxy.responses.wire import Json, as_count, as_text

_MAX_SCALE = 3
_PLAIN_OUTPUTS = ("function_call", "reasoning", "message", "custom_tool_call")


class Learner:
    def __init__(self, store: CheckpointStore, windows: Windows, matcher: Matcher, engine: Engine) -> None:
        self._store, self._windows, self._matcher, self._engine = store, windows, matcher, engine

    async def accepted(
        self, turn: Turn, plan: Plan, reply: Reply, *, recorded_as: str, may_prepare: bool
    ) -> Usage:
        """Returns the usage to book: as reported, or else estimated."""
        history, position = turn.history, plan.position
        usage = reply.usage or await self._estimated_usage(turn, plan, reply)
        kinds = {classify(item, WRAPPERS) for item in reply.output if item.get("type") != "message"}
        tokens, estimated = await self._size_of_request(turn, plan, reply, usage, Kind.COMPACTION in kinds)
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
            conversation=turn.scope.conversation,
            recorded_as=recorded_as,
            time=turn.clock(),
            shadow=plan.shadow,
            scale=position.scale if estimated else _scale(plan, tokens),
            has_compacted=plan.compacted,
        )
        if turn.scope.family:
            self._store.keep_mark(turn.scope, mark, position.last)
        turn.answer = reply.output
        if position.checkpoint and not _goes_on(turn, plan):
            await self._matcher.follower.inherit(turn, position)
        if history.outline.last_opaque >= 0 or not position.last:
            for item_id, size in _output_sizes(reply.output, usage):
                self._matcher.output_sizes[turn.scope.tenant, item_id] = size
        # With no call to answer the turn has ended, and there may be no next one.
        grown = tokens + usage.output
        if may_prepare and _may_be_due(plan, grown) and Kind.CALL in kinds:
            marked = replace(position, mark=mark, marked=len(history))
            await self._engine.prepare(turn, replace(plan, position=marked, estimate=None), grown)
        return usage

    def is_routine(self, turn: Turn, plan: Plan, reply: Reply) -> bool:
        """Whether `accepted` will wait for nothing: it has nothing to count, to store or to begin."""
        mark, usage = plan.position.mark, reply.usage
        if not (mark and usage and usage.input > mark.tokens and _goes_on(turn, plan)):
            return False
        is_plain = all(item.get("type") in _PLAIN_OUTPUTS for item in reply.output)
        return is_plain and not _may_be_due(plan, usage.input + usage.output)

    async def refused(self, turn: Turn, plan: Plan, error: ProviderError) -> Cause | None:
        """Returns a cause if a compaction could cure the refusal."""
        if error.refused_ciphertext and plan.checkpoint and plan.checkpoint.has_ciphertext:
            return Cause(CIPHERTEXT_REFUSED, plain=True)
        if error.excess:
            self._windows.exceeded(turn, turn.model, error.excess, load_of(turn.history, plan.position))
            return Cause(REQUEST_LIMIT)
        if not (overflow := error.overflow):
            return await self._guess(turn, plan) if error.is_vague else None
        estimate = await self._matcher.estimate(turn, plan)
        self._windows.refused(turn, turn.model, overflow, None if estimate.unmeasured else estimate.tokens)
        window = await self._windows.of(turn, turn.model)
        cap = overflow.output or as_count(turn.history.body.get("max_output_tokens"))
        whole = (await self._windows.of(turn, turn.model, is_side_call=True)).tokens
        if cap > whole - SMALLEST_GUESSED_WINDOW and estimate.tokens < min(cap, whole):
            return None  # The cap leaves no room for any history.
        stated = overflow.tokens if window.tokens == whole else 0  # Otherwise it may include the cap.
        # Whatever we counted, the request was larger than the window.
        return Cause(OVERFLOW, refused_tokens=stated or max(estimate.tokens, window.tokens + 1))

    def guessed_right(self, turn: Turn, plan: Plan) -> None:
        if plan.checkpoint:
            self._windows.refused(turn, turn.model, Overflow(), plan.checkpoint.report.tokens_before)

    def mend_usage(self, turn: Turn, reply: Reply) -> None:
        self._windows.mend_usage(turn, turn.model, reply)

    async def _guess(self, turn: Turn, plan: Plan) -> Cause | None:
        least = max(SMALLEST_GUESSED_WINDOW, self._windows.largest_accepted(turn, turn.model))
        if plan.at_most <= least or (await self._matcher.estimate(turn, plan)).tokens <= least:
            return None
        return Cause(OVERFLOW, is_guess=True)

    async def _size_of_request(
        self, turn: Turn, plan: Plan, reply: Reply, usage: Usage, has_compacted: bool
    ) -> tuple[int, bool]:
        """In tokens, and whether that is an estimate."""
        windows, tokens = self._windows, usage.input
        # Usage sums every pass of a response that ran hosted tools or compacted, so it is no size.
        if has_compacted or any(item.get("type") in HOSTED_TYPES for item in reply.output):
            return min(tokens, (await self._matcher.estimate(turn, plan)).tokens), True
        if windows.hidden_overflow(turn, turn.model, reply):
            windows.refused(turn, turn.model, Overflow(tokens=tokens), None)
        elif not usage.estimated:
            windows.accepted(turn, turn.model, tokens)
            if true_size := await self._size_if_truncated(turn, plan, usage):
                windows.refused(turn, turn.model, Overflow(window=tokens), None)
                return true_size, True
        return tokens, usage.estimated

    async def _estimated_usage(self, turn: Turn, plan: Plan, reply: Reply) -> Usage:
        written = await asyncio.to_thread(lambda: sum(measure_item(item).tokens for item in reply.output))
        return Usage((await self._matcher.estimate(turn, plan)).tokens, output=written, estimated=True)

    async def _size_if_truncated(self, turn: Turn, plan: Plan, usage: Usage) -> int:
        """Ollama drops old messages and says nothing: the history grows, and its usage does not."""
        mark, history = plan.position.mark, turn.history
        if not mark or plan.window.source in ("configured", "listed") or len(history) <= mark.count:
            return 0
        has_stopped_growing = SMALLEST_GUESSED_WINDOW <= usage.input <= mark.tokens
        if not has_stopped_growing or history.body.text("truncation") == "auto":
            return 0
        if Kind.COMPACTION in history.outline.kinds or (plan.checkpoint and plan.checkpoint.has_ciphertext):
            return 0
        estimate = await self._matcher.count(turn, replace(plan.position, mark=None))
        return estimate.tokens if estimate.visible > usage.input * 1.3 else 0


def _goes_on(turn: Turn, plan: Plan) -> bool:
    """From this conversation's last request and under the same checkpoint, so that its trail can stay."""
    position = plan.position
    if not position.mark or position.marked >= len(turn.history) or not position.found.is_of(turn.scope):
        return False
    return not (position.checkpoint and is_time_to_renew(turn.history, position.marked))


def _may_be_due(plan: Plan, tokens: int) -> bool:
    return bool(plan.cut) or tokens >= plan.limits.early


def _scale(plan: Plan, tokens: int) -> float:
    position = plan.position
    if position.mark or not plan.estimate:
        return position.scale
    return min(_MAX_SCALE, max(1, tokens * position.scale / max(1, plan.estimate.tokens)))


def _output_sizes(output: list[Json], usage: Usage) -> Iterator[tuple[str, int]]:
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
            yield item_id, size
