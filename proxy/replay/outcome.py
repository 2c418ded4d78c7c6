"""What a replay found, for one limit: in one file, or summed over several."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from proxy.store.accounts import Point


class Figures(Struct, kw_only=True):
    limit: int
    calls: int = 0
    compactions: int = 0
    peak_context_tokens: int = 0
    # Tokens and costs include the side calls of compaction.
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
    sums = {name: sum(getattr(part, name) for part in parts) for name in Figures.__struct_fields__}
    peak = max(part.peak_context_tokens for part in parts)
    return msgspec.structs.replace(Figures(**sums), limit=parts[0].limit, peak_context_tokens=peak)


class Course(Struct):
    """One conversation, request by request."""

    points: list[Point] = []
    compaction_times: list[float] = []


class Run(Struct):
    """One file under one limit."""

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
    by_limit = zip(*(outcome.runs for outcome in outcomes), strict=True)
    return [summed([run.figures for run in runs]) for runs in by_limit]
