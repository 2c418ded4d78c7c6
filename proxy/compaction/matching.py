"""Finds a request's place among the checkpoints, and measures it. This compacts nothing."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from proxy import faults
from proxy.bounded import Bounded
from proxy.compaction.following import Follower
from proxy.compaction.keep.turn_order import in_strict_turns
from proxy.compaction.keep.withdrawing import withdrawn, without_breakpoints
from proxy.compaction.learned.support import Support
from proxy.compaction.learned.windows import Windows
from proxy.compaction.ports import CheckpointStore, Found, Turn
from proxy.compaction.records import Checkpoint
from proxy.compaction.when.limits import Limits
from proxy.compaction.when.load import UNLIMITED, load_of
from proxy.compaction.when.measure import Estimate, Position, count_request, in_force, upper_bound
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.rent import calls_in
from proxy.compaction.when.triggers import previous_model

_VARIANT_BYTES = 32 << 20


class Matcher:
    def __init__(
        self,
        store: CheckpointStore,
        windows: Windows,
        support: Support,
        follower: Follower,
        wrappers: tuple[str, ...],
        memory_seconds: float,
    ) -> None:
        self.follower = follower
        self._store = store
        self._windows = windows
        self._support = support
        self._wrappers = wrappers
        self._variants: Bounded[str, Checkpoint] = Bounded(_VARIANT_BYTES, memory_seconds, _memory)
        # Sizes of the outputs that we relayed, for clients that send back only a reference.
        self.output_sizes: Bounded[tuple[str, str], int] = Bounded(100_000, memory_seconds)

    async def match(self, turn: Turn, *, use_checkpoints: bool = True) -> Plan:
        """The request under the checkpoint already in force."""
        history, found, turn.found = turn.history, turn.found, None
        if not found:
            found = (
                await self._store.find(turn.scope, history.outline.prints) if turn.scope.family else Found()
            )
        position = await self._position(turn, found if use_checkpoints else Found(mark=found.mark))
        if use_checkpoints and _may_be_edited(turn, position) and await self.follow(turn, found):
            position = await self._position(turn, await self._store.find(turn.scope, history.outline.prints))
        window = await self._windows.of(turn, turn.model)
        prefix = position.prefix_tokens(history) if turn.policy.limit_scope != "total" else 0
        limits = Limits.of(turn.policy, window.tokens, prefix)
        most = self._windows.most(turn, turn.model)
        is_overloaded = load_of(history, position, counts_images=most.images < UNLIMITED).exceeds(most)
        if (bound := upper_bound(history, position)) < limits.early:
            return Plan(position, window, limits, int(bound), is_overloaded=is_overloaded)
        estimate = await self.count(turn, position)
        plan = Plan(position, window, limits, estimate.tokens, estimate, is_overloaded=is_overloaded)
        if estimate.tokens >= limits.limit and (model := previous_model(position)[0]):
            return replace(plan, previous_window=(await self._windows.of(turn, model)).tokens)
        return plan

    async def look_ahead(self, turn: Turn, key: str) -> bytes | None:
        """Ask the store what the next match would, and with that for another record, as `Found.beside`."""
        turn.found = await self._store.find(turn.scope, turn.history.outline.prints, key)
        return turn.found.beside

    async def follow(self, turn: Turn, found: Found) -> bool:
        """Whether a checkpoint was moved onto this history. A request looks once."""
        if turn.was_followed:
            return False
        turn.was_followed = True
        try:
            return await self.follower.follow(turn, found)
        except Exception as error:
            faults.survived("planning", error)
            return False

    async def estimate(self, turn: Turn, plan: Plan) -> Estimate:
        return plan.estimate or await self.count(turn, plan.position)

    async def count(self, turn: Turn, position: Position) -> Estimate:
        return await asyncio.to_thread(count_request, turn.history, position, partial(self.size_of, turn))

    def size_of(self, turn: Turn, item_id: str) -> int | None:
        return self.output_sizes.peek((turn.scope.tenant, item_id))

    async def _position(self, turn: Turn, found: Found) -> Position:
        checkpoint, offer, takes_breakpoints = in_force(turn, found), None, None
        if checkpoint and checkpoint.declaration and not (offer := await self._support.offer(turn)):
            # The client's own compaction must fit the window, and nothing can be compacted for it.
            restores = not turn.is_parting
            make = partial(withdrawn, checkpoint, turn.history, self._wrappers, restores)
            checkpoint = await self._variant(checkpoint, f"withdrawn {restores}", make)
        if checkpoint and checkpoint.has_breakpoints:
            takes_breakpoints = await self._support.takes_breakpoints(turn)
            if takes_breakpoints is False:
                make = partial(without_breakpoints, checkpoint, self._wrappers)
                checkpoint = await self._variant(checkpoint, f"bare {bool(checkpoint.declaration)}", make)
        takes_loose_turns = await self._support.takes_loose_turns(turn) if checkpoint else True
        if checkpoint and takes_loose_turns is False:
            make = partial(in_strict_turns, checkpoint, turn.history, self._wrappers)
            checkpoint = await self._variant(checkpoint, "in turns", make)
        position = Position.of(turn, found, checkpoint, offer)
        position.takes_loose_turns = takes_loose_turns
        position.tries_breakpoints = bool(checkpoint and checkpoint.has_breakpoints and not takes_breakpoints)
        return position

    async def _variant(self, of: Checkpoint, how: str, make: Callable[[], Checkpoint]) -> Checkpoint:
        # A copy that was moved while the store failed may since have given way to another replica's.
        key = f"{of.id} {of.fingerprint.hex()} {hash(of.replacement)} {how}"
        if not (variant := self._variants.get(key)):
            variant = self._variants[key] = await asyncio.to_thread(make)
        return variant


def _may_be_edited(turn: Turn, position: Position) -> bool:
    if position.is_edited or position.found.is_of(turn.scope) or not turn.scope.family:
        return position.is_edited
    # A fork's first request may already differ from its parent's last.
    return not position.follows_its_mark(turn.history) and calls_in(turn.history.outline.kinds) > 0


def _memory(checkpoint: Checkpoint) -> int:
    return 8000 + len(checkpoint.replacement)
