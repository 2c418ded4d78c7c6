"""A replay's outcome in words, and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy.replay import paths, stand_ins
from proxy.replay.outcome import Figures, FileOutcome, totals

HEADINGS = (
    "Limit",
    "Compactions",
    "Peak context",
    "Strategy",
    "Summaries",
    "Edits out of view",
    "Input tokens",
    "Cost",
    "Baseline",
    "Ratio",
    "Paths in view",
)
_NONE = "-"


@dataclass(slots=True, frozen=True)
class Report:
    outcomes: Sequence[FileOutcome]
    strategy: str
    cache_minutes: int | None
    warnings: list[str]

    @property
    def totals(self) -> list[Figures]:
        return totals(self.outcomes)

    @property
    def caveats(self) -> list[str]:
        size = max(stand_ins.summary_size(figures.limit) for figures in self.totals)
        lifetime = (
            "as each model's is documented" if self.cache_minutes is None else f"{self.cache_minutes} minutes"
        )
        caveats = [
            f"Summaries are stand-ins of up to {size:,} tokens that name no file, and the agent is assumed "
            "to act the same after a cut. It is charged a recall, or else a second read, whenever an edit "
            "quotes lines that are out of view. A real one may look back more often, which costs more.",
            "Costs are estimates at list prices, and include compaction itself. The provider and its prompt "
            f"cache ({lifetime}) are simulated.",
            "The baseline is a client that compacts by itself near its window, and reads again likewise. "
            "Its figures are in brackets. Ratio is cost over baseline.",
            f"Paths in view: of the file paths from before a cut that the agent used in the next "
            f"{paths.CALLS_AFTER_CUT} model calls, those that the compacted request still named.",
        ]
        if self.strategy == "auto":
            caveats.append(
                "Where it does not trim, strategy auto is replayed as summary. "
                "Live, it prefers the provider's own compaction where there is one."
            )
        if self.strategy.startswith("remote"):
            caveats.append(
                "What a provider's own compaction keeps is encrypted, so no path in it is counted."
            )
        return caveats

    def as_json(self) -> dict[str, Any]:
        files = [
            {
                "file": outcome.file,
                "format": outcome.format,
                "models": outcome.models,
                "recorded_cost_usd": _rounded(outcome.recorded_cost_usd),
                "limits": [_as_json(run.figures) for run in outcome.runs],
                "notes": notes_on(outcome),
            }
            for outcome in self.outcomes
        ]
        return {
            "strategy": self.strategy,
            "limits": [_as_json(figures) for figures in self.totals],
            "files": files,
            "warnings": self.warnings,
            "caveats": self.caveats,
        }


def description_of(outcome: FileOutcome) -> str:
    models = ", ".join(model or "no model named" for model in outcome.models)
    text = f"{outcome.format}, {models}, {outcome.runs[0].figures.calls:,} model calls"
    recorded = outcome.recorded_cost_usd
    return text if recorded is None else f"{text}. Its recorded usage comes to {_dollars(recorded)}."


def notes_on(outcome: FileOutcome) -> list[str]:
    notes = list(dict.fromkeys(note for run in outcome.runs for note in run.notes))
    if unpriced := outcome.runs[0].figures.unpriced_calls:
        notes.append(
            f"No price is known for the model of {unpriced:,} calls, so only their tokens count. "
            "Give one in --config, or name another model with --model."
        )
    return notes


def strategy_of(figures: Figures) -> str:
    return "auto, no trims" if figures.strategy == "auto" and not figures.trim else figures.strategy


def row_of(figures: Figures) -> tuple[str, ...]:
    tokens, ratio, in_view = _short(figures.input_tokens), figures.cost_ratio, figures.paths_ratio
    return (
        f"{figures.limit:,}",
        f"{figures.compactions:,}",
        f"{figures.peak_context_tokens:,}",
        strategy_of(figures),
        f"{figures.summaries:,} ({figures.baseline_summaries:,})",
        f"{figures.edits_out_of_view}/{figures.edits} ({figures.baseline_edits_out_of_view})"
        if figures.edits
        else _NONE,
        tokens,
        _dollars(figures.cost_usd) if figures.is_priced else _NONE,
        _dollars(figures.baseline_cost_usd)
        if figures.is_priced
        else f"{_short(figures.baseline_input_tokens)} tokens",
        _NONE if ratio is None else f"{ratio:.2f}",
        _NONE if in_view is None else f"{figures.paths_in_view}/{figures.paths_used} ({in_view:.0%})",
    )


def _as_json(figures: Figures) -> dict[str, Any]:
    values = msgspec.structs.asdict(figures) | {
        "net_saving_usd": figures.baseline_cost_usd - figures.cost_usd
    }
    money = {name: _rounded(v) if figures.is_priced else None for name, v in values.items() if "_usd" in name}
    return (
        values
        | money
        | {"cost_ratio": _rounded(figures.cost_ratio), "paths_ratio": _rounded(figures.paths_ratio)}
        | {"worst_ratio": figures.worst_ratio if figures.is_priced else None}
    )


def _rounded(number: float | None) -> float | None:
    return None if number is None else round(number, 6)


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.4f}"


def _short(tokens: int) -> str:
    return f"{tokens / 1e6:,.1f}M" if tokens >= 1e6 else f"{tokens:,}"
