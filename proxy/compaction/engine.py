"""Decides what goes upstream: match a checkpoint, measure, and compact if need be."""

import asyncio
import time
from dataclasses import dataclass, replace
from functools import partial

from cachetools import FIFOCache

from proxy import faults
from proxy.compaction.keep.scene import Scene, read_scene
from proxy.compaction.learned.support import Support
from proxy.compaction.learned.windows import Window, Windows
from proxy.compaction.ports import Books, CheckpointStore, Found, HookRunner, Turn
from proxy.compaction.records import Checkpoint
from proxy.compaction.run.compactor import FREE_STRATEGIES, Compactor
from proxy.compaction.run.finalize import first_report
from proxy.compaction.run.jobs import AHEAD, Contended, Jobs, Running
from proxy.compaction.run.side_calls import Job
from proxy.compaction.when import triggers
from proxy.compaction.when.limits import Limits
from proxy.compaction.when.measure import Estimate, Position, count_request, is_compatible, upper_bound
from proxy.compaction.when.triggers import Cause
from proxy.history import cuts
from proxy.responses.errors import ProviderError, Refusal
from proxy.responses.items import WRAPPERS

_MAX_ROUNDS = 4


@dataclass(slots=True)
class Plan:
    """What one request will be sent as."""

    position: Position
    window: Window
    limits: Limits
    tokens: int  # at most this, unless `estimate` is set
    estimate: Estimate | None = None
    compacted: bool = False
    stalled: float = 0

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.position.checkpoint

    @property
    def tokens_saved(self) -> int:
        return self.checkpoint.tokens_saved if self.checkpoint else 0


class Engine:
    def __init__(
        self,
        store: CheckpointStore,
        books: Books,
        run_hook: HookRunner,
        *,
        wrappers: tuple[str, ...] = WRAPPERS,
        max_side_calls: int = 64,
        lease_seconds: float = 10,
        unused_after_seconds: float = 3600,
    ) -> None:
        self.store = store
        self.windows = Windows()
        self.support = Support(store)
        self.jobs = Jobs(store, books, lease_seconds, unused_after_seconds)
        # Sizes of the outputs that we relayed, for clients that send back only a reference.
        self.output_sizes: FIFOCache[tuple[str, str], int] = FIFOCache(100_000)
        self._books = books
        self._wrappers = wrappers
        self._slots = asyncio.Semaphore(max_side_calls)
        self._compactor = Compactor(store, books, self.support, run_hook)

    async def match(self, turn: Turn, *, use_checkpoints: bool = True) -> Plan:
        """The request under the checkpoint already in force. This compacts nothing."""
        history = turn.history
        found = await self.store.find(turn.scope, history.outline.prints) if turn.scope.family else Found()
        position = Position.of(turn, found if use_checkpoints else Found(mark=found.mark))
        window = await self.windows.of(turn, turn.model)
        prefix = position.prefix_tokens(history) if turn.policy.limit_scope != "total" else 0
        limits = Limits.of(turn.policy, window.tokens, prefix)
        bound = upper_bound(history, position)
        if bound < limits.early:
            return Plan(position, window, limits, int(bound))
        plan = Plan(position, window, limits, limits.early)
        await self.count(turn, plan)
        return plan

    async def count(self, turn: Turn, plan: Plan) -> Estimate:
        if not plan.estimate:
            size_of = partial(self._size_of, turn)
            plan.estimate = await asyncio.to_thread(count_request, turn.history, plan.position, size_of)
            plan.tokens = plan.estimate.tokens
        return plan.estimate

    async def plan(self, turn: Turn, demand: Cause | None = None) -> Plan:
        """Match, and compact if the request calls for it or `demand` does. Raises Refusal."""
        plan = await self.match(turn)
        stalled, compacted, rounds = 0.0, False, 0
        while (
            rounds < _MAX_ROUNDS and turn.scope.family and (cause := demand or await self._cause(turn, plan))
        ):
            before, began = plan.position.checkpoint_id, time.monotonic()
            try:
                waited, settled = await self._act(turn, plan, cause)
            except Refusal:
                raise
            except Exception as error:
                # The checkpoint that is already in force must still apply.
                faults.survived("planning", error)
                break
            stalled += time.monotonic() - began if waited else 0
            if waited or not settled:
                plan = await self.match(turn)
            if plan.position.checkpoint_id != before:
                compacted |= not cause.notice
                demand = None
            # Waiting on another's lease is bounded by the lease, and is no round of ours.
            rounds += not waited or plan.position.checkpoint_id != before
            if settled:
                break
        plan.compacted, plan.stalled = compacted, stalled
        return plan

    async def cause_of_refusal(self, turn: Turn, plan: Plan, error: ProviderError) -> Cause | None:
        """Learn from the provider's refusal. Returns a cause if a compaction could cure it."""
        if error.refused_ciphertext and plan.checkpoint and plan.checkpoint.has_ciphertext:
            return Cause(triggers.CIPHERTEXT_REFUSED, plain=True)
        if not (overflow := error.overflow):
            return None
        estimate = await self.count(turn, plan)
        self.windows.refused(turn, turn.model, overflow, None if estimate.unmeasured else estimate.tokens)
        window = await self.windows.of(turn, turn.model)
        # Whatever we counted, the request was larger than the window.
        return Cause(
            triggers.OVERFLOW, refused_tokens=overflow.tokens or max(estimate.tokens, window.tokens + 1)
        )

    def prepare(self, turn: Turn, plan: Plan) -> None:
        """Begin the next checkpoint in the background, unless that is under way or done."""
        position, policy = plan.position, turn.policy
        if not policy.prepare or policy.strategy in FREE_STRATEGIES or not position.last:
            return
        if not (position.prepared or position.found.leases or self.jobs.along(turn, position.covered)):
            self._start(turn, plan, Cause(triggers.CONTEXT_LIMIT, ahead=True))

    async def _cause(self, turn: Turn, plan: Plan) -> Cause | None:
        previous_window = 0
        if plan.tokens >= plan.limits.limit and (model := triggers.previous_model(plan.position)[0]):
            previous_window = (await self.windows.of(turn, model)).tokens
        return triggers.find_cause(turn, plan.position, plan.limits, plan.tokens, previous_window)

    async def _act(self, turn: Turn, plan: Plan, cause: Cause) -> tuple[bool, bool]:
        """Take one step towards a checkpoint. Returns whether the client waited, and whether to stop."""
        position = plan.position
        running, leases = self.jobs.along(turn, position.covered), position.found.leases
        preparing = (
            running.ahead if running else leases and all(holder.startswith(AHEAD) for holder in leases)
        )
        prepared = _prepared_for(turn, position, cause)
        # A compaction under way will replace it, which would cost the prompt cache a second time.
        if prepared and (preparing or not (running or leases)):
            activation = self.jobs.tasks.start(self._activate(turn, prepared, position.checkpoint))
            if refusal := await asyncio.shield(activation):
                raise refusal
            return False, False

        can_pass = cause.reason == triggers.CONTEXT_LIMIT and plan.tokens < plan.limits.hard_cap
        if preparing and can_pass:
            return False, True
        if not running and leases:
            await self.jobs.pause()
            return True, False

        running = running or self._start(turn, plan, cause)
        outcome = await asyncio.shield(running.task)
        if isinstance(outcome, Contended):
            await self.jobs.pause()
            return True, False
        if isinstance(outcome, Refusal) and not running.ahead:
            raise outcome
        # A compaction of this very history has the last word. One of an earlier state does not.
        is_ours = not running.ahead and running.fingerprint == turn.history.fingerprint(len(turn.history))
        return True, is_ours and not prepared

    async def _activate(self, turn: Turn, prepared: Checkpoint, base: Checkpoint | None) -> Refusal | None:
        try:
            await self._compactor.activate(turn, prepared, base)
        except Refusal as refusal:
            return refusal
        return None

    def _start(self, turn: Turn, plan: Plan, cause: Cause) -> Running:
        work = partial(self._compact, turn, replace(plan), cause)
        return self.jobs.start(turn, plan.position, cause.ahead, work)

    async def _compact(self, turn: Turn, plan: Plan, cause: Cause) -> Checkpoint | None:
        base = plan.checkpoint
        whole = partial(self._whole_scene, turn, plan)
        if cause.reason == triggers.CIPHERTEXT_REFUSED:
            scene = await whole()
        else:
            # Only the provider's own figure can tell how its tokens compare with ours.
            measured = (await self.count(turn, plan)).tokens if plan.position.mark else None
            scene = await self._scene(turn, plan, base, cause.refused_tokens or measured)
        if (context := scene.irreducible) * min(1.0, scene.scale) >= plan.window.tokens:
            if plan.window.source == "assumed" and not cause.is_refusal:
                return None
            raise _context_too_large(context, plan.window)
        report = first_report(turn, cause, scene)
        job = Job(turn, cause, scene, plan.limits, report, self.windows, self._books, self._slots)
        return await self._compactor.compact(job, plan.position, whole)

    async def _whole_scene(self, turn: Turn, plan: Plan) -> Scene:
        """For a provider that refuses our ciphertext, and so will refuse the reasoning of that time too."""
        scene = await self._scene(turn, plan, None, None)
        return await asyncio.to_thread(lambda: replace(scene, past=cuts.without_reasoning(scene.past)))

    async def _scene(self, turn: Turn, plan: Plan, base: Checkpoint | None, measured: int | None) -> Scene:
        return await asyncio.to_thread(
            read_scene,
            turn.history,
            base,
            at_least=plan.position.covered,
            measured=measured,
            wrappers=self._wrappers,
            ledger_paths=turn.policy.ledger_paths,
            size_of=partial(self._size_of, turn),
        )

    def _size_of(self, turn: Turn, item_id: str) -> int | None:
        return self.output_sizes.get((turn.scope.tenant, item_id))


def _prepared_for(turn: Turn, position: Position, cause: Cause) -> Checkpoint | None:
    prepared = position.prepared if cause.is_about_size and not cause.notice else None
    return prepared if prepared and is_compatible(prepared.comp_hash, turn.comp_hash) else None


def _context_too_large(tokens: int, window: Window) -> Refusal:
    message = (
        f"Your input exceeds the context window of this model. Its instructions, tools and leading context "
        f"alone take about {tokens} tokens of a {window.tokens}-token window ({window.source}), "
        f"and compaction never shortens those."
    )
    return Refusal(400, "context_length_exceeded", message, "input")
