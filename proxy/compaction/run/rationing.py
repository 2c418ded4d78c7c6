"""Whether a summary may be paid for, and whether a checkpoint could ever match again."""

import asyncio

from proxy.compaction.ports import Books
from proxy.compaction.run.guards import Breaker, RedoBudget, anchors_of
from proxy.compaction.run.worth import needs_model
from proxy.compaction.strategies.side_calls import Compaction
from proxy.compaction.when.measure import Position
from proxy.compaction.when.triggers import ECONOMY

UNSTABLE = "unstable_history"
PAUSED = "summarizer_paused"


class Rations:
    def __init__(self, books: Books) -> None:
        self.breaker = Breaker()
        self._books = books
        self._redos = RedoBudget()

    async def reason_not_to_pay(self, compaction: Compaction, position: Position) -> str:
        turn = compaction.turn
        if not needs_model(compaction):
            return ""
        if self.breaker.is_open(turn):
            return PAUSED
        if await self._books.has_spent_cap(turn):
            return "spend_cap"
        return UNSTABLE if await self.is_one_redo_too_many(compaction, position) else ""

    async def is_one_redo_too_many(self, compaction: Compaction, position: Position) -> bool:
        """A compaction that makes no progress on an earlier one draws on a small allowance."""
        turn, scene = compaction.turn, compaction.scene
        anchors = await asyncio.to_thread(anchors_of, turn, scene.past)
        if position.mark:  # We have seen this branch grow.
            has_predecessor = bool(scene.inherited) or not position.checkpoint
        else:  # It builds on a checkpoint, unless a later one was made and no longer matches.
            since = await asyncio.to_thread(anchors_of, turn, scene.past[scene.inherited :])
            has_predecessor = bool(scene.inherited) and not self._redos.knows(since)
        draws = self._redos.follow(anchors)
        is_progress = compaction.cause.reason == ECONOMY or scene.progress >= compaction.budgets.room // 10
        return not (has_predecessor and is_progress) and not draws.take(turn.policy.redos_per_hour)
