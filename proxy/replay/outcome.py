"""What a replay found, for one trial: in one file, or summed over several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from proxy.store.accounts import Point

_SETTINGS = ("limit", "strategy", "trim")
_PEAKS = ("peak_context_tokens", "worst_ratio")


class Trial(NamedTuple):
    """The settings of one run."""

    limit: int
    trim: bool


class Figures(Struct, kw_only=True):
    limit: int
    strategy: str
    trim: bool  # whether it may trim
    calls: int = 0
    compactions: int = 0
    trims: int = 0
    summaries: int = 0  # that were paid for, used or not
    baseline_summaries: int = 0
    recalls: int = 0
    edits: int = 0  # that quote lines of the history
    edits_out_of_view: int = 0
    baseline_edits_out_of_view: int = 0
    worst_ratio: float = 0  # of cost to baseline, had a file ended at any of its calls
    peak_context_tokens: int = 0
    # Tokens and costs include side calls and recalls.
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    baseline_input_tokens: int = 0
    unpriced_calls: int = 0
    cost_usd: float = 0
    compaction_cost_usd: float = 0
    baseline_cost_usd: float = 0
    paths_used: int = 0
    paths_in_view: int = 0

    @property
    def is_priced(self) -> bool:
        return self.unpriced_calls < self.calls

    @property
    def cost_ratio(self) -> float | None:
        return self.cost_usd / self.baseline_cost_usd if self.baseline_cost_usd else None

    @property
    def paths_ratio(self) -> float | None:
        return self.paths_in_view / self.paths_used if self.paths_used else None


def summed(parts: Sequence[Figures]) -> Figures:
    def combined(name: str) -> Any:
        values = [getattr(part, name) for part in parts]
        return values[0] if name in _SETTINGS else max(values) if name in _PEAKS else sum(values)

    return Figures(**{name: combined(name) for name in Figures.__struct_fields__})


class Course(Struct):
    """One conversation, request by request."""

    points: list[Point] = []
    compaction_times: list[float] = []


class Run(Struct):
    """One file in one trial."""

    figures: Figures
    courses: list[Course] = []
    notes: list[str] = []


class FileOutcome(Struct, kw_only=True):
    file: str
    format: str
    models: list[str]
    recorded_cost_usd: float | None  # the usage in the file at list prices, if every call has some
    runs: list[Run]


def totals(outcomes: Sequence[FileOutcome]) -> list[Figures]:
    by_trial = zip(*(outcome.runs for outcome in outcomes), strict=True)
    return [summed([run.figures for run in runs]) for runs in by_trial]
