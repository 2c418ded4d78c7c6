"""One compaction from start to end: generate, validate, persist. A failure changes nothing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import msgspec

from proxy import faults
from proxy.compaction.keep.layout import Draft
from proxy.compaction.keep.notices import with_notice
from proxy.compaction.keep.scene import Scene
from proxy.compaction.learned.support import Support
from proxy.compaction.policy import Hook
from proxy.compaction.ports import Books, CheckpointStore, HookRunner, Turn
from proxy.compaction.records import Checkpoint, Report
from proxy.compaction.run.asking import ask_model
from proxy.compaction.run.finalize import checkpoint_from, first_report, new_id
from proxy.compaction.run.guards import Breaker, RedoBudget, anchors_of
from proxy.compaction.run.staging import Stage
from proxy.compaction.run.worth import is_pointless, is_worthwhile, needs_model
from proxy.compaction.strategies.mask import MASK
from proxy.compaction.strategies.side_calls import Compaction, Failed
from proxy.compaction.strategies.table import strategy_of
from proxy.compaction.when.measure import Position
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.triggers import CIPHERTEXT_REFUSED, Cause
from proxy.responses.errors import Refusal

Rebuild = Callable[[], Awaitable[Scene]]


class Compactor:
    def __init__(
        self, store: CheckpointStore, books: Books, support: Support, stage: Stage, run_hook: HookRunner
    ) -> None:
        self._store = store
        self._books = books
        self._support = support
        self._stage = stage
        self._run_hook = run_hook
        self._breaker = Breaker()
        self._redos = RedoBudget()

    async def compact(self, turn: Turn, plan: Plan, cause: Cause) -> Checkpoint | None:
        """Returns the stored checkpoint. Raises Refusal."""
        if not (compaction := await self._stage.set(turn, plan, cause)):
            return None
        return await self._make(compaction, plan.position, partial(self._stage.whole_scene, turn, plan))

    async def _make(self, compaction: Compaction, position: Position, rebuild: Rebuild) -> Checkpoint | None:
        turn, cause, report = compaction.turn, compaction.cause, compaction.report
        if cause.notice:
            return await self._give_notice(compaction, position)

        if not await asyncio.to_thread(is_worthwhile, compaction):
            return self._skip(compaction, "too_little_gain")
        unpaid = await self._reason_not_to_pay(compaction, position)
        if unpaid:
            self._skip(compaction, unpaid)
            # A paused summarizer may be back in time, so the history waits while it fits.
            waits = unpaid == "summarizer_paused" or not cause.is_about_size
            if cause.ahead or (waits and not compaction.must_shrink):
                return None
        decision = await self._hook(turn, turn.policy.pre_compact, "pre_compact", report)
        if decision != "continue":
            self._skip(compaction, f"hook_{decision}")
            if decision == "stop" and not cause.ahead:
                raise _stopped("pre_compact")
            return None

        draft = None
        if not unpaid and needs_model(compaction):
            draft = await self._paid_draft(compaction, rebuild)
            if not draft and (cause.ahead or not compaction.must_shrink):
                return None
        elif cause.ahead:
            return None
        return (
            await self._persist(compaction, position, draft)
            if draft
            else await self._compact_free(compaction, position)
        )

    async def activate(self, turn: Turn, checkpoint: Checkpoint, base: Checkpoint | None) -> Checkpoint:
        """The one way in which a checkpoint comes into force."""
        made = msgspec.structs.replace(checkpoint.report, status="completed")
        # Replicas may race to activate one prepared checkpoint. The ticket tells which did.
        ticket = new_id()
        winner = await self._store.save(
            turn.scope, msgspec.structs.replace(checkpoint, report=made, ticket=ticket), active=True
        )
        if winner.ticket == ticket:
            self._books.installed(turn, winner, base)
            if await self._hook(turn, turn.policy.post_compact, "post_compact", made) == "stop":
                raise _stopped("post_compact")
        elif winner.id != checkpoint.id and not made.prepared:
            self._books.ended(turn, msgspec.structs.replace(made, status="superseded"))
        return winner

    async def _give_notice(self, compaction: Compaction, position: Position) -> Checkpoint | None:
        turn, scene, policy = compaction.turn, compaction.scene, compaction.turn.policy
        # Put before items that have already been sent, a notice would break the prompt cache.
        if not scene.progress or scene.covered < position.marked:
            return None
        if not await turn.provider.accepts_credential(turn.model):
            return None
        text, window = compaction.cause.notice_text, compaction.limits.window
        noted = await asyncio.to_thread(with_notice, policy.strategy, scene, text, window)
        return await self._store.save(turn.scope, checkpoint_from(compaction, noted, position), active=True)

    async def _reason_not_to_pay(self, compaction: Compaction, position: Position) -> str:
        turn = compaction.turn
        if not needs_model(compaction):
            return ""
        if self._breaker.is_open(turn):
            return "summarizer_paused"
        if await self._books.has_spent_cap(turn):
            return "spend_cap"
        scene = compaction.scene
        anchors = await asyncio.to_thread(anchors_of, turn, scene.past)
        if position.mark:  # We have seen this branch grow.
            has_predecessor = bool(scene.inherited) or not position.checkpoint
        else:  # It builds on a checkpoint, unless a later one was made and no longer matches.
            since = await asyncio.to_thread(anchors_of, turn, scene.past[scene.inherited :])
            has_predecessor = bool(scene.inherited) and not self._redos.knows(since)
        draws = self._redos.follow(anchors)
        if has_predecessor and scene.progress >= compaction.budgets.room // 10:
            return ""
        return "" if draws.take(turn.policy.redos_per_hour) else "unstable_history"

    async def _paid_draft(self, compaction: Compaction, rebuild: Rebuild) -> Draft | None:
        self._begin(compaction)
        try:
            try:
                draft = await ask_model(compaction, self._support)
            except Failed as failure:
                if not (failure.error and failure.error.refused_ciphertext and compaction.scene.inherited):
                    raise
                compaction.cause = replace(compaction.cause, reason=CIPHERTEXT_REFUSED, plain=True)
                compaction.scene = await rebuild()
                draft = await ask_model(compaction, self._support)
            if compaction.cause.is_about_size and draft.size >= compaction.scene.size:
                raise Failed("the replacement was no smaller")
        except asyncio.CancelledError:
            self._end(compaction, "interrupted")
            raise
        except Exception as error:
            compaction.report.error = str(error) if isinstance(error, Failed) else faults.describe(error)
            if isinstance(error, Failed):
                faults.survived("summarizer", str(error))
            else:
                faults.survived("planning", error)
            self._end(compaction, "failed")
            compaction.was_denied = (
                isinstance(error, Failed) and error.error is not None and error.error.refused_credential
            )
            if not compaction.was_denied:  # Or a forged token could pause the tenant that it names.
                self._breaker.failed(compaction.turn)
            compaction.report = first_report(compaction.turn, compaction.cause, compaction.scene)
            return None
        self._breaker.succeeded(compaction.turn)
        return draft

    async def _compact_free(self, compaction: Compaction, position: Position) -> Checkpoint | None:
        turn = compaction.turn
        if compaction.was_denied or not await turn.provider.accepts_credential(turn.model):
            return None
        strategy = strategy_of(turn.policy)
        draft = await (MASK if strategy.calls_model else strategy).draft(compaction)
        if is_pointless(compaction, draft):
            return self._skip(compaction, "too_little_gain")
        compaction.report.strategy = draft.strategy
        self._begin(compaction)
        return await self._persist(compaction, position, draft)

    async def _persist(self, compaction: Compaction, position: Position, draft: Draft) -> Checkpoint:
        compaction.report.seconds = time.time() - compaction.report.started_at
        checkpoint = await asyncio.to_thread(checkpoint_from, compaction, draft, position)
        if not compaction.cause.ahead:
            return await self.activate(compaction.turn, checkpoint, position.checkpoint)
        winner = await self._store.save(compaction.turn.scope, checkpoint, active=False)
        self._end(compaction, "prepared" if winner.id == checkpoint.id else "superseded")
        return winner

    def _begin(self, compaction: Compaction) -> None:
        compaction.report.started_at = time.time()
        self._books.started(compaction.turn, compaction.report)

    def _end(self, compaction: Compaction, status: str) -> None:
        compaction.report.status, compaction.report.seconds = (
            status,
            time.time() - compaction.report.started_at,
        )
        self._books.ended(compaction.turn, compaction.report)

    def _skip(self, compaction: Compaction, cause: str) -> Checkpoint | None:
        self._books.skipped(compaction.turn, cause)
        return None

    async def _hook(self, turn: Turn, hook: Hook | None, name: str, report: Report) -> str:
        if not hook:
            return "continue"
        about = {"event": name, "conversation": turn.scope.conversation, "tenant": turn.scope.tenant}
        return await self._run_hook(hook, about | {"team": turn.policy.team} | msgspec.to_builtins(report))


def _stopped(hook: str) -> Refusal:
    return Refusal(400, "compaction_stopped", f"The proxy's {hook} hook stopped this request.")
