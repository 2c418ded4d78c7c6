"""Lays a request open for its compaction. That tokenizes, so it happens on a thread."""

import asyncio
from dataclasses import replace
from functools import partial

from proxy.compaction.following import Follower
from proxy.compaction.keep.scene import Scene, read_scene
from proxy.compaction.learned.support import Support
from proxy.compaction.learned.windows import Windows
from proxy.compaction.matching import Matcher
from proxy.compaction.ports import Books, Turn
from proxy.compaction.run.finalize import first_report
from proxy.compaction.strategies.side_calls import Compaction
from proxy.compaction.when.edits import settled_count
from proxy.compaction.when.limits import Window
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.triggers import CIPHERTEXT_REFUSED, Cause
from proxy.history import cuts
from proxy.responses.errors import Refusal

_AFRESH = Cause("", afresh=True)


class Stage:
    def __init__(
        self,
        matcher: Matcher,
        windows: Windows,
        support: Support,
        follower: Follower,
        books: Books,
        wrappers: tuple[str, ...],
        max_side_calls: int,
    ) -> None:
        self._matcher, self._windows, self._books, self._wrappers = matcher, windows, books, wrappers
        self._support, self._follower = support, follower
        self._slots = asyncio.Semaphore(max_side_calls)

    async def set(self, turn: Turn, plan: Plan, cause: Cause) -> Compaction | None:
        """None if nothing could be gained, and the provider should judge. Raises Refusal."""
        if cause.afresh or cause.reason == CIPHERTEXT_REFUSED:
            scene = await self.whole_scene(turn, plan)
        else:
            # Only the provider's own figure can tell how its tokens compare with ours.
            is_measured = plan.position.mark or plan.position.scale > 1
            measured = (await self._matcher.estimate(turn, plan)).tokens if is_measured else None
            # A trim that is lost costs nothing to make again.
            is_free = cause.trims or cause.notice
            settled = None if is_free else settled_count(turn.history, await self._follower.habits(turn))
            scene = await self._scene(turn, plan, cause.refused_tokens or measured, cause, settled)
        if (context := scene.irreducible) * min(1.0, scene.scale) >= plan.window.tokens:
            # Only the provider can show that a guess was too low.
            if plan.window.source in ("assumed", "learned") and not cause.is_refusal:
                return None
            raise _context_too_large(context, plan.window)
        report = first_report(turn, cause, scene)
        return Compaction(
            turn,
            cause,
            scene,
            plan.limits,
            plan.position.offer,
            report,
            self._windows,
            self._books,
            self._slots,
            is_strict=await self._support.takes_loose_turns(turn) is False,
        )

    async def whole_scene(self, turn: Turn, plan: Plan) -> Scene:
        """From the originals. A provider that refuses our ciphertext will refuse their reasoning too."""
        scene = await self._scene(turn, plan, None, _AFRESH)
        return await asyncio.to_thread(lambda: replace(scene, past=cuts.without_reasoning(scene.past)))

    async def _scene(
        self, turn: Turn, plan: Plan, measured: int | None, cause: Cause, settled: int | None = None
    ) -> Scene:
        # A notice loses nothing, and must not cost the cache.
        offer = plan.position.offer if cause.notice else await self._support.offer(turn)
        return await asyncio.to_thread(
            read_scene,
            turn.history,
            plan.position,
            is_afresh=cause.afresh,
            measured=measured,
            unsettled=0 if settled is None else len(turn.history) - settled,
            most_unsettled_tokens=plan.limits.limit * 2 // 5,
            wrappers=self._wrappers,
            ledger_paths=None if cause.trims else turn.policy.ledger_paths,
            can_recall=offer is not None,
            size_of=partial(self._matcher.size_of, turn),
        )


def _context_too_large(tokens: int, window: Window) -> Refusal:
    message = (
        f"Your input exceeds the context window of this model. Its instructions, tools and leading context "
        f"alone take about {tokens} tokens of a {window.tokens}-token window ({window.source}), "
        f"and compaction never shortens those."
    )
    return Refusal(400, "context_length_exceeded", message, "input")
