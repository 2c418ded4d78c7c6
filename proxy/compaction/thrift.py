"""Finds the cuts that would pay, where they are safe."""

from cachetools import LRUCache

from proxy.background import offload
from proxy.compaction.learned.support import Support
from proxy.compaction.ports import Turn
from proxy.compaction.strategies.table import strategy_of
from proxy.compaction.when import rent
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.rent import Cut
from proxy.compaction.when.situation import situation_of

_INLINE_ITEMS = 5000


class Thrift:
    def __init__(self, support: Support) -> None:
        self._support = support
        # One try at a summary for each checkpoint, so that one which fails does not hold up the trims.
        self._summarized: LRUCache[tuple[bytes, str], bool] = LRUCache(50_000)

    async def cut(self, turn: Turn, plan: Plan, tokens: int) -> Cut | None:
        if not turn.may_trim or tokens < min(rent.SHORT_CONVERSATION_TOKENS, plan.limits.early):
            return None
        may_summarize = (
            turn.policy.prepare
            and strategy_of(turn.policy).calls_model
            and _key(turn, plan) not in self._summarized
        )
        now = situation_of(turn, plan, tokens, may_summarize=may_summarize)
        cut = await offload(len(turn.history) - plan.position.marked > _INLINE_ITEMS, rent.decide, now)
        return cut if cut and await self._support.offer(turn) else None

    def summarizing(self, turn: Turn, plan: Plan) -> None:
        self._summarized[_key(turn, plan)] = True


def _key(turn: Turn, plan: Plan) -> tuple[bytes, str]:
    return turn.scope.family, plan.position.checkpoint_id
