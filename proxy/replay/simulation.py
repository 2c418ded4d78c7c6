"""Sends a transcript's calls down the proxy's own path: match, compact, splice, learn and account."""

import asyncio
import contextlib
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from proxy import faults
from proxy.accounting.bill import Sawtooth, entry_of
from proxy.accounting.books import Books
from proxy.accounting.prices import cost, prices_of
from proxy.background import Tasks
from proxy.compaction.engine import Engine, Plan
from proxy.compaction.learning import learn
from proxy.compaction.policy import Hook, Policy
from proxy.compaction.ports import Turn
from proxy.compaction.records import Scope
from proxy.config import DEFAULT_UPSTREAM, Config
from proxy.history.memo import Memo
from proxy.replay import paths, sizes, stand_ins
from proxy.replay.meter import Meter
from proxy.replay.outcome import Course, Figures, FileOutcome, Run
from proxy.replay.provider import SimulatedProvider
from proxy.replay.transcript import Call, Transcript
from proxy.responses import wire
from proxy.responses.body import read_body
from proxy.responses.errors import Refusal
from proxy.responses.reply import Usage
from proxy.responses.wire import Json
from proxy.store.accounts import Point
from proxy.store.store import Store

_TENANT = "replay"
_TENANT_KEY = bytes(32)
_PATIENCE_SECONDS = 3600  # No client is waiting, so a slow machine must not change the result.


async def replay_file(
    name: str,
    transcript: Transcript,
    config: Config,
    limits: list[int],
    cache_minutes: float,
    on_call: Callable[[], None],
) -> FileOutcome:
    token_counts: dict[int, int] = {}
    runs = []
    for limit in limits:
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compaction-proxy-replay-")))
            # The secret is never written, so nothing in the store can be read once we end.
            store = Store(str(folder / "store.db"), secret=os.urandom(32).hex(), seconds=_PATIENCE_SECONDS)
            await store.open()
            stack.push_async_callback(store.close)
            simulation = _Simulation(transcript, config, limit, store, Meter(cache_minutes, token_counts))
            faults.listeners.append(simulation.note_fault)
            stack.callback(faults.listeners.remove, simulation.note_fault)
            runs.append(await simulation.run(on_call))
    return FileOutcome(
        file=name,
        format=transcript.format,
        models=list(dict.fromkeys(call.model for call in transcript.calls)),
        recorded_cost_usd=_recorded_cost(transcript.calls, config),
        runs=runs,
    )


def _recorded_cost(calls: list[Call], config: Config) -> float | None:
    priced = [(prices_of(call.model, config.models), call.usage) for call in calls]
    costs = [cost(prices, usage) for prices, usage in priced if prices and usage]
    return sum(costs) if len(costs) == len(calls) else None


async def _run_no_hook(hook: Hook, event: Json) -> str:
    return "continue"


class _Simulation:
    def __init__(
        self, transcript: Transcript, config: Config, limit: int, store: Store, meter: Meter
    ) -> None:
        self._transcript, self._config = transcript, config
        wrappers = config.settings.context_wrappers
        self._tasks = Tasks("observing")
        self._books = Books(store, self._tasks)
        self._engine = Engine(
            store.checkpoints, self._books, _run_no_hook, wrappers=wrappers, lease_seconds=_PATIENCE_SECONDS
        )
        self._memo = Memo(config.settings.memo_bytes, wrappers)
        self._provider = SimulatedProvider(meter)
        self._tools = sizes.unrecorded_tools(transcript)
        self._figures = Figures(limit=limit)
        self._courses: defaultdict[int, Course] = defaultdict(Course)
        self._notes: dict[str, None] = {}
        if not transcript.has_times:
            self._notes["No times are recorded, so the prompt cache is taken never to expire."] = None
        self._mishaps: Counter[str] = Counter()

    def note_fault(self, cause: str) -> None:
        self._mishaps[f"The proxy survived a fault ({cause})"] += 1

    async def run(self, on_call: Callable[[], None]) -> Run:
        for index, call in enumerate(self._transcript.calls):
            try:
                await self._replay(index, call)
            except Refusal:
                self._mishaps[
                    "A call is left out, as its instructions and tools alone overflow the window"
                ] += 1
            # A checkpoint that is prepared in the background is ready by the next call.
            await self._engine.jobs.tasks.finish(_PATIENCE_SECONDS)
            await asyncio.sleep(0)  # for Ctrl-C
            on_call()
        await self._tasks.finish(_PATIENCE_SECONDS)
        figures, books = self._figures, self._books.totals
        figures.compactions = int(books["compactions"])
        figures.input_tokens = int(books["input"] + books["compaction_input"])
        figures.cached_tokens = int(books["cached"] + books["compaction_cached"])
        figures.output_tokens = int(books["output"] + books["compaction_output"])
        figures.cost_usd = books["cost"] + books["compaction_cost"]
        figures.compaction_cost_usd = books["compaction_cost"] + books["cache_miss_cost"]
        figures.baseline_cost_usd = books["baseline_cost"]
        mishaps = [f"{text}: {count:,} times." for text, count in self._mishaps.items()]
        return Run(figures, list(self._courses.values()), [*self._notes, *mishaps])

    async def _replay(self, index: int, call: Call) -> None:
        engine, provider, models = self._engine, self._provider, self._config.models
        label = str(call.conversation)
        history = await self._memo.read(sizes.request_of(call, self._tools), _TENANT_KEY, label)
        scope = Scope(_TENANT, history.family, f"{_TENANT}-{label}")
        turn = Turn(history, scope, call.model, self._policy(call.model), models, provider, label)
        window, prices = await engine.windows.of(turn, call.model), prices_of(call.model, models)
        provider.now, provider.bills_writes = call.time, bool(prices and prices.cache_write is not None)
        provider.summary_tokens = min(
            stand_ins.summary_size(min(turn.policy.limit, window.tokens)), turn.policy.summary_tokens // 2
        )

        plan = await engine.plan(turn)
        sent = history.body
        if plan.checkpoint:
            sent = read_body(
                sent.with_input(history.spliced(plan.checkpoint.replacement, plan.position.covered))
            )
        output = [wire.load_object(node.raw) for node in call.output]
        reply = provider.answer(sent, output, sizes.output_tokens(call))
        entry = entry_of(turn, plan)
        usage = await learn(engine, turn, plan, reply, recorded_as="", may_prepare=True)
        self._books.answered(entry, usage, [], models)

        self._figures.unpriced_calls += not prices
        self._observe(call, plan, usage)
        if plan.compacted:
            self._count_paths(index, history.body.data, sent.data)

    def _policy(self, model: str) -> Policy:
        rule = self._config.rule_for(model, DEFAULT_UPSTREAM, ("",), {})
        policy = rule.policy if rule else self._config.policy
        # A cap is on one day's spending, and a replay spends every day's at once.
        return replace(policy, limit=self._figures.limit, spend_cap_tokens=None, spend_cap_usd=None)

    def _observe(self, call: Call, plan: Plan, usage: Usage) -> None:
        figures, course, window = self._figures, self._courses[call.conversation], plan.window
        whole = usage.input + max(0, plan.tokens_saved)
        figures.calls += 1
        figures.peak_context_tokens = max(figures.peak_context_tokens, usage.input)
        baseline = Sawtooth.of_client(window.tokens).size(whole) if whole > usage.input else whole
        figures.baseline_input_tokens += baseline
        number = plan.checkpoint.report.window if plan.checkpoint else 0
        # A chart finds a cut by its time, and a fork's inherited calls all bear the same one.
        time = max(call.time, course.points[-1].time + 0.001) if course.points else call.time
        course.points.append(Point(time, whole, usage.input, usage.cached, plan.limits.limit, number))
        if plan.compacted:
            course.compaction_times.append(time)
        if plan.limits.limit < figures.limit:
            remedy = " Set it with --context-window." if window.source == "assumed" else ""
            note = (
                f"The window of {call.model!r} ({window.tokens:,} tokens, {window.source}) "
                f"caps the limit at {plan.limits.limit:,}.{remedy}"
            )
            self._notes[note] = None

    def _count_paths(self, index: int, whole: bytes, sent: bytes) -> None:
        calls = self._transcript.calls
        later = (
            call for call in islice(calls, index, None) if call.conversation == calls[index].conversation
        )
        used = paths.paths_used(islice(later, paths.CALLS_AFTER_CUT), self._transcript.directory)
        # A path that the history had never named cannot have been lost.
        known = paths.named_in(whole, used)
        self._figures.paths_used += len(known)
        self._figures.paths_in_view += len(paths.named_in(sent, known))
