"""Carries out what `when/decide.py` says, until the request can go upstream."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from proxy import faults
from proxy.compaction.matching import Matcher
from proxy.compaction.ports import Turn
from proxy.compaction.records import Checkpoint
from proxy.compaction.run.compactor import Compactor
from proxy.compaction.run.jobs import Contended, Job, Jobs
from proxy.compaction.strategies.table import strategy_of
from proxy.compaction.when.decide import Compact, Pass, Use, Wait, decide
from proxy.compaction.when.plan import Plan
from proxy.compaction.when.triggers import CONTEXT_LIMIT, Cause
from proxy.responses.errors import Refusal

_MAX_ROUNDS = 4


class Engine:
    def __init__(self, matcher: Matcher, jobs: Jobs, compactor: Compactor) -> None:
        self._matcher, self._jobs, self._compactor = matcher, jobs, compactor

    async def plan(self, turn: Turn, demand: Cause | None = None) -> Plan:
        """Match, and compact if the request calls for it or `demand` does. Raises Refusal."""
        plan, is_due = await self._matcher.match(turn), strategy_of(turn.policy).is_due
        waited, compacted, rounds, is_settled = 0.0, False, 0, False
        while rounds < _MAX_ROUNDS and not is_settled:
            underway = self._jobs.underway(turn, plan.position)
            decision = decide(turn, plan, is_due, demand=demand, underway=underway, waited=waited)
            if isinstance(decision, Pass):
                break
            before, began = plan, time.monotonic()
            try:
                is_settled = await self._carry_out(turn, plan, decision)
            except Refusal:
                raise
            except Exception as error:
                # The checkpoint that is already in force must still apply.
                faults.survived("planning", error)
                break
            waited += 0 if isinstance(decision, Use) else time.monotonic() - began
            plan = await self._matcher.match(turn)
            if has_changed := plan.position.checkpoint_id != before.position.checkpoint_id:
                compacted |= not (plan.checkpoint and plan.checkpoint.notices)
                demand = None
            # A wait that changed nothing is bounded by time, and is no round.
            rounds += has_changed or isinstance(decision, Use)
        return replace(plan, compacted=compacted, stalled=waited) if compacted or waited else plan

    def prepare(self, turn: Turn, plan: Plan) -> None:
        """Begin the next checkpoint in the background, unless that is under way or done."""
        position, policy = plan.position, turn.policy
        if not (policy.prepare and strategy_of(policy).calls_model and position.last):
            return
        if not (position.prepared or self._jobs.underway(turn, position)):
            self._start(turn, plan, Compact(Cause(CONTEXT_LIMIT, ahead=True)))

    async def _carry_out(self, turn: Turn, plan: Plan, decision: Use | Wait | Compact) -> bool:
        """Returns whether that was the last word on this history. The work outlives the request."""
        if isinstance(decision, Use):
            activation = self._jobs.tasks.start(self._activate(turn, decision.checkpoint, plan.checkpoint))
            if refusal := await asyncio.shield(activation):
                raise refusal
            return False
        job = self._jobs.along(turn, plan.position.covered)
        if is_new := isinstance(decision, Compact):
            job = self._start(turn, plan, decision)
        outcome = await self._jobs.outcome_of(job) if job else Contended()
        if not job or isinstance(outcome, Contended):
            await self._jobs.pause()
            return False
        if isinstance(outcome, Refusal) and not job.ahead:
            raise outcome
        # A compaction of an earlier state of the history may not be enough, or a prepared one may yet serve.
        is_of_this_history = job.fingerprint == turn.history.fingerprint(len(turn.history))
        return is_of_this_history and not job.ahead and (is_new or not plan.position.prepared)

    async def _activate(self, turn: Turn, prepared: Checkpoint, base: Checkpoint | None) -> Refusal | None:
        try:
            await self._compactor.activate(turn, prepared, base)
        except Refusal as refusal:
            return refusal
        return None

    def _start(self, turn: Turn, plan: Plan, decision: Compact) -> Job:
        work = partial(self._compactor.compact, turn, plan, decision.cause)
        return self._jobs.start(turn, plan.position, decision, work)
