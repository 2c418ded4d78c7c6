"""One compaction from start to end: generate, validate, persist. A failure changes nothing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from proxy import faults
from proxy.compaction.keep.layout import Draft, compose
from proxy.compaction.keep.scene import Scene
from proxy.compaction.learned.support import Support
from proxy.compaction.policy import Hook
from proxy.compaction.ports import Books, CheckpointStore, HookRunner, Turn
from proxy.compaction.records import Checkpoint, Report
from proxy.compaction.run import asking as strategies
from proxy.compaction.run.finalize import checkpoint_from, first_report, new_id
from proxy.compaction.run.guards import Breaker, RedoBudget, anchors_of
from proxy.compaction.run.side_calls import Failed, Job
from proxy.compaction.strategies import mask as free
from proxy.compaction.strategies import summary
from proxy.compaction.when.measure import Position
from proxy.compaction.when.triggers import CIPHERTEXT_REFUSED, MODEL_REQUESTED, USER_REQUESTED
from proxy.history.item import total
from proxy.responses.errors import Refusal
from proxy.responses.items import FROM_MODEL, Kind

FREE_STRATEGIES = ("reset", "mask")
Rebuild = Callable[[], Awaitable[Scene]]


class Compactor:
    def __init__(self, store: CheckpointStore, books: Books, support: Support, run_hook: HookRunner) -> None:
        self._store = store
        self._books = books
        self._support = support
        self._run_hook = run_hook
        self._breaker = Breaker()
        self._redos = RedoBudget()

    async def compact(self, job: Job, position: Position, rebuild: Rebuild) -> Checkpoint | None:
        """Returns the stored checkpoint. `rebuild` reads the scene from the client's whole history."""
        turn, cause, report = job.turn, job.cause, job.report
        if cause.notice:
            return await self._give_notice(job, position)

        if not await asyncio.to_thread(_is_worthwhile, job):
            return self._skip(job, "too_little_gain")
        unpaid = await self._reason_not_to_pay(job, position)
        if unpaid:
            self._skip(job, unpaid)
            # A paused summarizer may be back in time, so the history waits while it fits.
            waits = unpaid == "summarizer_paused" or not cause.is_about_size
            if cause.ahead or (waits and not _must_shrink(job)):
                return None
        decision = await self._hook(turn, turn.policy.pre_compact, "pre_compact", report)
        if decision != "continue":
            self._skip(job, f"hook_{decision}")
            if decision == "stop" and not cause.ahead:
                raise _stopped("pre_compact")
            return None

        draft = None
        if not unpaid and _needs_model(job):
            draft = await self._paid_draft(job, rebuild)
            if not draft and (cause.ahead or not _must_shrink(job)):
                return None
        elif cause.ahead:
            return None
        return await self._persist(job, position, draft) if draft else await self._compact_free(job, position)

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

    async def _give_notice(self, job: Job, position: Position) -> Checkpoint | None:
        turn, scene, policy = job.turn, job.scene, job.turn.policy
        # Put before items that have already been sent, a notice would break the prompt cache.
        if not scene.progress or scene.covered < position.marked:
            return None
        if not await turn.provider.accepts_credential(turn.model):
            return None
        text = policy.reset_reminder if job.cause.notice == "reminder" else policy.reset_fallback_prompt
        noted = await asyncio.to_thread(free.with_notice, scene, text, job.limits.window)
        return await self._store.save(turn.scope, checkpoint_from(job, noted, position), active=True)

    async def _reason_not_to_pay(self, job: Job, position: Position) -> str:
        turn = job.turn
        if not _needs_model(job):
            return ""
        if self._breaker.is_open(turn):
            return "summarizer_paused"
        if await self._books.has_spent_cap(turn):
            return "spend_cap"
        scene = job.scene
        anchors = await asyncio.to_thread(anchors_of, turn, scene.past)
        if position.mark:  # We have seen this branch grow.
            has_predecessor = bool(scene.inherited) or not position.checkpoint
        else:  # It builds on a checkpoint, unless a later one was made and no longer matches.
            since = await asyncio.to_thread(anchors_of, turn, scene.past[scene.inherited :])
            has_predecessor = bool(scene.inherited) and not self._redos.knows(since)
        draws = self._redos.follow(anchors)
        if has_predecessor and scene.progress >= job.budgets.room // 10:
            return ""
        return "" if draws.take(turn.policy.redos_per_hour) else "unstable_history"

    async def _paid_draft(self, job: Job, rebuild: Rebuild) -> Draft | None:
        self._begin(job)
        try:
            try:
                draft = await strategies.ask_model(job, self._support)
            except Failed as failure:
                if not (failure.error and failure.error.refused_ciphertext and job.scene.inherited):
                    raise
                job.cause = replace(job.cause, reason=CIPHERTEXT_REFUSED, plain=True)
                job.scene = await rebuild()
                draft = await strategies.ask_model(job, self._support)
            if job.cause.is_about_size and draft.size >= job.scene.size:
                raise Failed("the replacement was no smaller")
        except asyncio.CancelledError:
            self._end(job, "interrupted")
            raise
        except Exception as error:
            job.report.error = str(error) if isinstance(error, Failed) else faults.describe(error)
            faults.survived("summarizer" if isinstance(error, Failed) else "planning", job.report.error)
            self._end(job, "failed")
            job.was_denied = (
                isinstance(error, Failed) and error.error is not None and error.error.refused_credential
            )
            if not job.was_denied:  # Or a forged token could pause the tenant that it names.
                self._breaker.failed(job.turn)
            job.report = first_report(job.turn, job.cause, job.scene)
            return None
        self._breaker.succeeded(job.turn)
        return draft

    async def _compact_free(self, job: Job, position: Position) -> Checkpoint | None:
        turn = job.turn
        if job.was_denied or not await turn.provider.accepts_credential(turn.model):
            return None
        draft = await asyncio.to_thread(_free_draft, job)
        gain = job.scene.size - draft.size
        needed = 1 if _must_shrink(job) or _is_over_cap(job) else job.budgets.least_gain
        is_pointless = gain < needed if job.cause.is_about_size else _changes_nothing(job, draft)
        if is_pointless or not draft.items + draft.fresh:
            return self._skip(job, "too_little_gain")
        job.report.strategy = draft.strategy
        self._begin(job)
        return await self._persist(job, position, draft)

    async def _persist(self, job: Job, position: Position, draft: Draft) -> Checkpoint:
        job.report.seconds = time.time() - job.report.started_at
        checkpoint = await asyncio.to_thread(checkpoint_from, job, draft, position)
        if not job.cause.ahead:
            return await self.activate(job.turn, checkpoint, position.checkpoint)
        winner = await self._store.save(job.turn.scope, checkpoint, active=False)
        self._end(job, "prepared" if winner.id == checkpoint.id else "superseded")
        return winner

    def _begin(self, job: Job) -> None:
        job.report.started_at = time.time()
        self._books.started(job.turn, job.report)

    def _end(self, job: Job, status: str) -> None:
        job.report.status, job.report.seconds = status, time.time() - job.report.started_at
        self._books.ended(job.turn, job.report)

    def _skip(self, job: Job, cause: str) -> Checkpoint | None:
        self._books.skipped(job.turn, cause)
        return None

    async def _hook(self, turn: Turn, hook: Hook | None, name: str, report: Report) -> str:
        if not hook:
            return "continue"
        about = {"event": name, "conversation": turn.scope.conversation, "tenant": turn.scope.tenant}
        return await self._run_hook(hook, about | {"team": turn.policy.team} | msgspec.to_builtins(report))


def _stopped(hook: str) -> Refusal:
    return Refusal(400, "compaction_stopped", f"The proxy's {hook} hook stopped this request.")


def _measured(job: Job) -> float:
    return (job.scene.fixed + job.scene.size) * job.scene.scale


def _must_shrink(job: Job) -> bool:
    return job.cause.is_refusal or _measured(job) > job.limits.fits


def _is_over_cap(job: Job) -> bool:
    return _measured(job) > job.limits.hard_cap


def _changes_nothing(job: Job, draft: Draft) -> bool:
    """A checkpoint that is refused, or of another hash, must be succeeded even by the same items."""
    is_optional = job.cause.reason in (USER_REQUESTED, MODEL_REQUESTED)
    return is_optional and draft.items + draft.fresh == job.scene.past + job.scene.fresh


def _needs_model(job: Job) -> bool:
    """Not if all that the model has done is the step that stays anyway."""
    scene = job.scene
    done = scene.past[: scene.unseen_step] if job.cause.is_about_size else scene.past
    has_work = any(item.kind in FROM_MODEL | {Kind.COMPACTION} for item in done)
    is_bulky = total(done) > job.budgets.summary or not job.cause.is_about_size
    return job.turn.policy.strategy not in FREE_STRATEGIES and has_work and is_bulky


def _is_worthwhile(job: Job) -> bool:
    scene, budgets = job.scene, job.budgets
    if _must_shrink(job):
        return True
    if not job.cause.is_about_size:
        return bool(scene.progress or (scene.past and (job.cause.trigger == "auto" or job.cause.plain)))
    if not scene.past or job.turn.policy.strategy in FREE_STRATEGIES:
        return bool(scene.past)
    # Judged before paying, with a handoff of half its budget.
    handoff = budgets.summary // 2
    draft = compose(
        "summary", scene, replace(budgets, target=budgets.target - handoff), [], summary.wishes_of(job)
    )
    return scene.size - draft.size - handoff >= budgets.least_gain


def _free_draft(job: Job) -> Draft:
    if job.turn.policy.strategy == "reset":
        return free.reset(job.scene, job.budgets)
    return free.mask(
        job.scene, job.budgets, job.turn.policy, must_shrink=_must_shrink(job) or _is_over_cap(job)
    )
