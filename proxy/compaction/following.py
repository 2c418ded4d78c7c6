"""Follows a client that edits its history: its checkpoints move with it, or the change is named."""

import asyncio
import math
import time

from cachetools import LRUCache
from msgspec.structs import replace

from proxy.compaction.keep.moving import moved
from proxy.compaction.ports import Books, CheckpointStore, Found, Turn
from proxy.compaction.records import Checkpoint, Habits, Trail
from proxy.compaction.when.edits import Comparison, compare, habits_after, trail_of
from proxy.compaction.when.lineage import SEARCHED_ITEMS, needs_new_witness, witness_of, witnesses_in
from proxy.compaction.when.measure import Position
from proxy.history.fingerprint import SIZE


class Follower:
    def __init__(self, store: CheckpointStore, books: Books) -> None:
        self._store, self._books = store, books
        self._reported: LRUCache[bytes, bool] = LRUCache(10_000)

    async def habits(self, turn: Turn) -> Habits:
        return trail.habits if (trail := await self._store.trail(turn.scope)) else Habits()

    async def remember(self, turn: Turn, covered: int, begun_at: float = math.inf) -> None:
        """For each checkpoint that is stored. One that was slow to make may have been overtaken."""
        old = await self._store.trail(turn.scope)
        trail = await asyncio.to_thread(trail_of, turn.history, covered, old.habits if old else Habits())
        if old and old.made_at > begun_at and old.length > trail.length:
            return
        if old and len(old.prints) > len(trail.prints) and old.prints.startswith(trail.prints):
            trail = replace(old, uncovered=(len(old.prints) - len(trail.prints)) // SIZE)
        elif old and old.uncovered and len(old.prints) > len(trail.prints) and begun_at < math.inf:
            trail = replace(trail, displaced=old.witness)  # It leads to hidden steps made meanwhile.
        await self._keep(turn, replace(trail, made_at=time.time()))

    async def keep_hidden(self, turn: Turn, steps: Checkpoint) -> None:
        """The trail grows to reach them, so that they move with the checkpoint before them."""
        await self._store.save_hidden(turn.scope, steps)
        if old := await self._store.trail(turn.scope):
            await self._lead_to(turn, steps.covered, replace(old, witness=""))

    async def inherit(self, turn: Turn, position: Position) -> None:
        """What a parent or a fork has made or moved is on that one's trail, and must come onto this one."""
        if turn.unstored:
            return
        history, trail = turn.history, await self._store.trail(turn.scope)
        if not trail or history.fingerprint(position.covered) not in trail.prints:
            await self.remember(turn, position.covered)
            trail = await self._store.trail(turn.scope) if position.hidden else None
        if not trail:
            return
        if position.hidden and history.fingerprint(end := position.hidden[-1].start) not in trail.prints:
            await self._lead_to(turn, end, trail)
        elif _new_witness(turn) not in ("", trail.witness) and await asyncio.to_thread(
            needs_new_witness, history, trail.witness
        ):
            await self._keep(turn, trail)

    async def follow(self, turn: Turn, found: Found) -> bool:
        """Returns whether the store may now have more for this history than `found`."""
        own = await self._store.trail(turn.scope)
        has_more = await self._follow_trail(turn, found, own)
        return bool(own and own.displaced and await self._follow_displaced(turn, own.displaced)) or has_more

    async def _follow_displaced(self, turn: Turn, witness: str) -> bool:
        history, policy = turn.history, turn.policy
        if not (trail := await self._store.witnessed_trail(turn.scope, [witness])):
            return False
        change = await asyncio.to_thread(compare, trail, history, follows_pruning=policy.follow_pruning)
        if not change.lost or not await turn.provider.accepts_credential(turn.model):
            return False
        found = await self._store.find(turn.scope, history.outline.prints)
        return await self._move(turn, trail, change, found)

    async def _follow_trail(self, turn: Turn, found: Found, own: Trail | None) -> bool:
        history = turn.history
        if not (trail := own or await self._parents_trail(turn, found)):
            return False
        if history.count_at(trail.prints[-SIZE:]):
            # A twin of this request may have been moving them, one by one, while `found` was read.
            return _places(await self._store.find(turn.scope, history.outline.prints)) != _places(found)
        change = await asyncio.to_thread(compare, trail, history, follows_pruning=turn.policy.follow_pruning)
        if not (change.edit or change.lost) or not await turn.provider.accepts_credential(turn.model):
            return False
        has_moved = bool(change.lost) and await self._move(turn, trail, change, found)
        if change.edit and change.same < trail.covered:
            await self._report(turn, trail, change)
        elif has_moved and change.same * SIZE == len(trail.prints):
            await self._lead_to(turn, change.indexes[change.same - 1] + 1, trail)
        if has_moved or own or not change.lost:
            return has_moved
        # Its parent may have moved them since `found` was read.
        return _places(await self._store.find(turn.scope, history.outline.prints)) != _places(found)

    async def _parents_trail(self, turn: Turn, found: Found) -> Trail | None:
        if not turn.policy.follow_pruning or found.is_of(turn.scope):
            return None
        witnesses = await asyncio.to_thread(list, witnesses_in(turn.history, SEARCHED_ITEMS))
        return await self._store.witnessed_trail(turn.scope, witnesses)

    async def _lead_to(self, turn: Turn, end: int, old: Trail) -> None:
        trail = await asyncio.to_thread(trail_of, turn.history, end, old.habits)
        uncovered = max(0, trail.covered - old.covered)
        await self._keep(turn, replace(trail, uncovered=uncovered, witness=old.witness, made_at=old.made_at))

    async def _keep(self, turn: Turn, trail: Trail) -> None:
        if witness := _new_witness(turn):
            trail = replace(trail, witness=witness)
        await self._store.keep_trail(turn.scope, trail, for_forks=bool(witness))

    async def _move(self, turn: Turn, trail: Trail, change: Comparison, found: Found) -> bool:
        store, scope, history = self._store, turn.scope, turn.history
        floor = history.count_at(found.active[0].fingerprint) if found.active else 0
        # If it was compacted as it stands, it is another branch. One that a fork moved there was not.
        if change.indexes[min(change.lost) - 1] < floor and not found.active[0].was_moved:
            return False
        old = await store.find(scope, trail.prints[: change.same * SIZE])
        known = _places(found)

        async def news(checkpoints: list[Checkpoint], least: int) -> list[Checkpoint]:
            each = [await asyncio.to_thread(moved, c, trail, change, history) for c in checkpoints]
            return [c for c in each if c.covered >= least and (c.id, c.fingerprint) not in known]

        # One that covers no more than this history's own may be a fork's, and has nothing to add.
        active, prepared = await news(old.active, floor + 1), await news(old.prepared, floor + 1)
        # Steps that an earlier request of this history went without would now break its prefix.
        marked = history.count_at(found.mark.fingerprint) if found.mark else 0
        hidden = await news(old.hidden, max(floor, marked))
        for steps in hidden:
            await store.save_hidden(scope, steps)
        for checkpoint in prepared + active:
            await store.save(scope, checkpoint, active=checkpoint in active)
        return bool(active or prepared or hidden)

    async def _report(self, turn: Turn, trail: Trail, change: Comparison) -> None:
        if (habits := habits_after(trail, change)) != trail.habits:
            await self._store.keep_trail(turn.scope, replace(trail, habits=habits))
        if change.edit and (key := trail.prints[-SIZE:]) not in self._reported:
            turn.has_lost_checkpoint = self._reported[key] = True
            self._books.unmatched(turn, change.edit)


def _new_witness(turn: Turn) -> str:
    return witness_of(turn.history, turn.answer) if turn.policy.follow_pruning else ""


def _places(found: Found) -> set[tuple[str, bytes]]:
    return {(c.id, c.fingerprint) for c in (*found.active, *found.prepared, *found.hidden)}
