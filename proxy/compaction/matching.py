"""Finds a request's place among the checkpoints, and measures it. This compacts nothing."""

import asyncio
from dataclasses import replace
from functools import partial

from cachetools import FIFOCache

from proxy.compaction.learned.windows import Windows
from proxy.compaction.ports import CheckpointStore, Found, Turn
from proxy.compaction.when.limits import Limits
from proxy.compaction.when.measure import Estimate, Position, count_request, upper_bound
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.triggers import previous_model


class Matcher:
    def __init__(self, store: CheckpointStore, windows: Windows) -> None:
        self._store = store
        self._windows = windows
        # Sizes of the outputs that we relayed, for clients that send back only a reference.
        self.output_sizes: FIFOCache[tuple[str, str], int] = FIFOCache(100_000)

    async def match(self, turn: Turn, *, use_checkpoints: bool = True) -> Plan:
        """The request under the checkpoint already in force."""
        history = turn.history
        found = await self._store.find(turn.scope, history.outline.prints) if turn.scope.family else Found()
        position = Position.of(turn, found if use_checkpoints else Found(mark=found.mark))
        window = await self._windows.of(turn, turn.model)
        prefix = position.prefix_tokens(history) if turn.policy.limit_scope != "total" else 0
        limits = Limits.of(turn.policy, window.tokens, prefix)
        if (bound := upper_bound(history, position)) < limits.early:
            return Plan(position, window, limits, int(bound))
        estimate = await self.count(turn, position)
        plan = Plan(position, window, limits, estimate.tokens, estimate)
        if estimate.tokens >= limits.limit and (model := previous_model(position)[0]):
            return replace(plan, previous_window=(await self._windows.of(turn, model)).tokens)
        return plan

    async def estimate(self, turn: Turn, plan: Plan) -> Estimate:
        return plan.estimate or await self.count(turn, plan.position)

    async def count(self, turn: Turn, position: Position) -> Estimate:
        return await asyncio.to_thread(count_request, turn.history, position, partial(self.size_of, turn))

    def size_of(self, turn: Turn, item_id: str) -> int | None:
        return self.output_sizes.get((turn.scope.tenant, item_id))
