"""A measured request as the rule of rent sees it, for real or in shadow mode."""

from dataclasses import replace

from proxy.compaction.ports import Turn
from proxy.compaction.records import ShadowTrims, Tally
from proxy.compaction.when import rent
from proxy.compaction.when.caches import cache_of
from proxy.compaction.when.measure import rough_size
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.rent import Situation

_BYTES_PER_TOKEN = 4


def size_of(turn: Turn, plan: Plan) -> int:
    return plan.estimate.tokens if plan.estimate else rough_size(turn.history, plan.position)


def situation_of(turn: Turn, plan: Plan, tokens: int, *, may_summarize: bool = False) -> Situation:
    history, position, checkpoint = turn.history, plan.position, plan.checkpoint
    last, changed = position.last, ""
    if last and last.model != turn.model:
        changed = "model"
    elif last and last.context_digest != history.context_digest():
        changed = "instructions or tools"
    return Situation(
        history=history,
        cache=cache_of(turn.model, turn.models, history.body, turn.provider.url),
        tokens=tokens,
        limit=plan.limits.early,
        window=plan.window.tokens,
        covered=position.covered,
        marked=position.marked,
        tally=checkpoint.tally if checkpoint else None,
        tokens_saved=max(0, plan.tokens_saved),
        idle_seconds=turn.clock() - last.time if last and last.time else None,
        recalled=tuple((hidden.start, hidden.tokens) for hidden in position.hidden),
        changed=changed,
        is_declared=bool(checkpoint and checkpoint.declaration),
        may_summarize=may_summarize,
    )


def shadow_trims(turn: Turn, plan: Plan) -> ShadowTrims:
    """The same rule on estimated sizes. It takes four fifths of each, since a real trim spares some."""
    last, size = plan.position.last, size_of(turn, plan)
    before = last.shadow if last and last.shadow else ShadowTrims()
    now = situation_of(turn, plan, size - before.tokens_saved)
    now = replace(now, tally=before.tally or now.tally, tokens_saved=before.tokens_saved)
    if not (cut := rent.decide(now)):
        return ShadowTrims(before.tally, before.tokens_saved)
    density = min(1, size * _BYTES_PER_TOKEN / len(turn.history.body.data))
    freed = int(cut.deal.freed * density * 4 / 5)
    tally = Tally(
        calls=now.calls,
        edge=max(0, now.calls - rent.RECENT_CALLS),
        saved=int(now.saved - rent.miss_of(now, cut.deal)),
        has_breakpoint=now.cache.takes_breakpoints,
    )
    return ShadowTrims(tally, before.tokens_saved + freed, 0 if now.is_cold else cut.deal.rewritten)
