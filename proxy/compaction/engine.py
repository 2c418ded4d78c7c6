"""Carries out what `when/decide.py` says, until the request can go upstream."""

import asyncio
import time
from functools import partial

from cachetools import LRUCache
from msgspec.structs import replace

from proxy import faults
from proxy.compaction.matching import Matcher
from proxy.compaction.ports import Turn
from proxy.compaction.records import Checkpoint
from proxy.compaction.rivals import Rivals
from proxy.compaction.run.compactor import Compactor
from proxy.compaction.run.finalize import as_sent_now
from proxy.compaction.run.installing import UNSTORED
from proxy.compaction.run.jobs import Contended, Job, Jobs
from proxy.compaction.strategies.table import strategy_of
from proxy.compaction.thrift import Thrift
from proxy.compaction.when.decide import Compact, Pass, Use, Wait, decide
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.situation import size_of
from proxy.compaction.when.triggers import CONTEXT_LIMIT, ECONOMY, USER_REQUESTED, Cause
from proxy.responses.errors import Refusal

_MAX_ROUNDS = 4


class Engine:
    def __init__(
        self, matcher: Matcher, thrift: Thrift, rivals: Rivals, jobs: Jobs, compactor: Compactor
    ) -> None:
        self._rivals = rivals
        self._rebuilt: LRUCache[str, bool] = LRUCache(1000)  # One that fails is not tried on every request.
        self._matcher, self._thrift, self._jobs, self._compactor = matcher, thrift, jobs, compactor

    async def plan(self, turn: Turn, demand: Cause | None = None) -> Plan:
        """Match, and compact if the request calls for it or `demand` does. Raises Refusal."""
        may_follow, is_due = not turn.was_followed, strategy_of(turn.policy).is_due
        plan = await self._with_cut(turn, await self._matcher.match(turn))
        if not plan.position.last:
            self._rivals.new_branch(turn)
        # An older mark and checkpoint may match although the newest, or its hidden steps, no longer do.
        is_large = plan.cut or plan.at_most >= plan.limits.limit
        may_be_behind = (plan.checkpoint or plan.position.found.is_overtaken) and plan.position.marked
        if (
            (is_large or may_be_behind)
            and not plan.position.follows_its_mark(turn.history)
            and await self._matcher.follow(turn, plan.position.found)
        ):
            plan = await self._with_cut(turn, await self._matcher.match(turn))
        if plan.position.found.rebuilds:
            demand = self._rebuild(plan) or demand
        waited, compacted, was_trim_declined, rounds, is_settled = 0.0, False, False, 0, False
        while rounds < _MAX_ROUNDS and not is_settled:
            underway = self._jobs.underway(turn, plan.position)
            decision = decide(turn, plan, is_due, demand=demand, underway=underway, waited=waited)
            if isinstance(decision, Pass):
                break
            before, began = plan, time.monotonic()
            is_trim = isinstance(decision, Compact) and decision.cause.trims
            try:
                is_settled = await self._carry_out(turn, plan, decision) and not is_trim
            except Refusal:
                raise
            except Exception as error:
                # The checkpoint that is already in force must still apply.
                faults.survived("planning", error)
                is_settled = not is_trim
            waited += 0 if is_trim or isinstance(decision, Use) else time.monotonic() - began
            plan = await self._matcher.match(turn)  # It has no cut, so a request tries one trim at most.
            if may_follow and isinstance(decision, Wait) and not self._jobs.underway(turn, plan.position):
                # What it waited for may have been made for this history as it was before an edit.
                turn.was_followed = False
                if await self._matcher.follow(turn, plan.position.found):
                    plan = await self._matcher.match(turn)
            if has_changed := plan.position.checkpoint_id != before.position.checkpoint_id:
                compacted |= not (plan.checkpoint and plan.checkpoint.notices)
                demand = None
            was_trim_declined |= is_trim and not has_changed
            # A wait that changed nothing is bounded by time, and is no round.
            rounds += has_changed or isinstance(decision, Use)
        if compacted and plan.checkpoint and plan.checkpoint.report.strategy != "trim":
            self._rivals.reached_our_limit(turn)
        if compacted or waited or was_trim_declined:
            return replace(plan, compacted=compacted, stalled=waited, was_trim_declined=was_trim_declined)
        return plan

    async def prepare(self, turn: Turn, plan: Plan, tokens: int) -> None:
        """Begin a summary in the background, if one is due. `tokens` counts the reply in."""
        position, policy = plan.position, turn.policy
        if not (policy.prepare and strategy_of(policy).calls_model and position.found.mark):
            return
        if position.prepared or self._jobs.underway(turn, position) or self._rivals.compacts_first(turn):
            return
        if tokens >= plan.limits.early:
            # The next request's trim may make it needless.
            if plan.was_trim_declined or not await self._thrift.cut(turn, plan, tokens):
                self._start(turn, plan, Compact(Cause(CONTEXT_LIMIT, ahead=True)))
        elif plan.cut and plan.cut.kind == "summary":
            self._thrift.summarizing(turn, plan)
            self._start(turn, plan, Compact(Cause(ECONOMY, ahead=True, why=plan.cut.why)))

    def _rebuild(self, plan: Plan) -> Cause | None:
        for asked in plan.position.found.rebuilds:
            if asked.base_id == plan.position.checkpoint_id and asked.id not in self._rebuilt:
                self._rebuilt[asked.id] = True
                return Cause(USER_REQUESTED, afresh=True, plain=True, why="rebuilt on request")
        return None

    async def _with_cut(self, turn: Turn, plan: Plan) -> Plan:
        try:
            cut = await self._thrift.cut(turn, plan, size_of(turn, plan)) if turn.may_trim else None
        except Exception as error:
            faults.survived("planning", error)
            return plan
        return replace(plan, cut=cut) if cut else plan

    async def _carry_out(self, turn: Turn, plan: Plan, decision: Use | Wait | Compact) -> bool:
        """Returns whether that was the last word on this history. The work outlives the request."""
        if isinstance(decision, Use):
            prepared = as_sent_now(decision.checkpoint, (await self._matcher.estimate(turn, plan)).tokens)
            activation = self._jobs.tasks.start(self._activate(turn, prepared, plan.checkpoint))
            if refusal := await asyncio.shield(activation):
                raise refusal
            return False
        job = self._jobs.along(turn, plan.position.covered)
        if is_new := isinstance(decision, Compact):
            job = self._start(turn, plan, decision)
        outcome = await self._jobs.outcome_of(job) if job else Contended()
        if not job or isinstance(outcome, Contended):
            if not (isinstance(decision, Compact) and decision.cause.trims):
                await self._jobs.pause()
            return False
        if isinstance(outcome, Refusal) and not job.ahead:
            raise outcome
        # A compaction of an earlier state of the history may not be enough, or a prepared one may yet serve.
        is_of_this_history = job.history == turn.history.fingerprint(len(turn.history))
        if is_of_this_history and isinstance(outcome, Checkpoint) and outcome.ticket == UNSTORED:
            turn.unstored = outcome
        return is_of_this_history and not job.ahead and (is_new or not plan.position.prepared)

    async def _activate(self, turn: Turn, prepared: Checkpoint, base: Checkpoint | None) -> Refusal | None:
        self._jobs.used(prepared)
        try:
            await self._compactor.installer.activate(turn, prepared, base)
        except Refusal as refusal:
            return refusal
        return None

    def _start(self, turn: Turn, plan: Plan, decision: Compact) -> Job:
        if decision.cause.ahead:
            self._rivals.preparing(turn)
        work = partial(self._compactor.compact, turn, plan, decision.cause)
        return self._jobs.start(turn, plan.position, decision, work)
