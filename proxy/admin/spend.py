"""The spend report, and the comparison of cohorts. Every function that reads raises Unavailable."""

import csv
import io
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta
from typing import Literal

import msgspec

from proxy.responses.errors import Refusal
from proxy.responses.wire import Json
from proxy.store.spend import KEPT_DAYS, Spend

_USUAL_DAYS = 30
_PURPOSES = ("", "compaction_", "recall_")
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


class Period(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """UTC days, both included."""

    first: date | None = msgspec.field(default=None, name="from")
    last: date | None = msgspec.field(default=None, name="to")

    def days(self) -> tuple[date, date]:
        """Raises Refusal."""
        last = self.last or datetime.now(UTC).date()
        first = self.first or last - timedelta(min(_USUAL_DAYS, last.toordinal()) - 1)
        if first > last:
            raise Refusal(400, "invalid_query", f"`from` ({first}) is after `to` ({last}).")
        return first, last


class SpendQuery(Period, frozen=True):
    by: Literal["team", "tenant", "model", "day"] = "team"
    format: Literal["json", "csv"] = "json"


async def spend_report(spend: Spend, query: SpendQuery) -> Json:
    totals, names = await _totals(spend, query, query.by)
    rows: list[Json] = [
        {query.by: key} | ({"tenant_name": names[key]} if query.by == "tenant" else {}) | _spent(counters)
        for key, counters in totals.items()
    ]
    rows.sort(key=lambda row: (0 if query.by == "day" else -row["dollars"], row[query.by]))
    first, last = query.days()
    whole = Counter[str]()
    for counters in totals.values():
        whole.update(counters)
    return {"from": str(first), "to": str(last), "by": query.by, "rows": rows, "total": _spent(whole)}


async def cohort_report(spend: Spend, period: Period) -> Json:
    totals, _ = await _totals(spend, period, "cohort")
    first, last = period.days()
    cohorts = [{"cohort": name} | _compared(totals[name]) for name in sorted(totals)]
    return {"from": str(first), "to": str(last), "cohorts": cohorts}


def as_csv(report: Json) -> bytes:
    """With a byte order mark, without which Excel misreads names."""
    columns = [report["by"], *["tenant_name"] * (report["by"] == "tenant"), *report["total"]]
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows([_inert(row[name]) for name in columns] for row in report["rows"])
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _inert(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.6f}"
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1].isspace())
    return f"'{cell}" if is_formula else cell


async def _totals(spend: Spend, period: Period, by: str) -> tuple[dict[str, Counter[str]], dict[str, str]]:
    (first, last), today = period.days(), datetime.now(UTC).date()
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    names = {}
    async for day, (spender, counters) in spend.rows(
        max(first, today - timedelta(KEPT_DAYS)), min(last, today)
    ):
        key = str(day) if by == "day" else getattr(spender, by)
        totals[key].update(counters)
        names[key] = spender.tenant_name
    return totals, names


def _with_overhead(counters: Counter[str], name: str) -> float:
    return sum(counters[purpose + name] for purpose in _PURPOSES)


def _spent(counters: Counter[str]) -> Json:
    dollars = _with_overhead(counters, "cost")
    return {
        "dollars": round(float(dollars), 6),
        "side_call_dollars": round(float(counters["compaction_cost"]), 6),
        "recall_dollars": round(float(counters["recall_cost"]), 6),
        "estimated_net_saving": round(float(counters["baseline_cost"] - dollars), 6),
        **{
            name: round(counters[name]) for name in ("requests", "failures", "compactions", "unpriced_tokens")
        },
        **{f"{kind}_tokens": round(_with_overhead(counters, kind)) for kind in ("input", "cached", "output")},
    }


def _compared(counters: Counter[str]) -> Json:
    """By conversation and by turn. By request would hide an agent that needs more requests."""

    def per(amount: float, name: str) -> float | None:
        return round(amount / counters[name], 6) if counters[name] else None

    counts, dollars = (
        ("conversations", "turns", "requests", "repeated_calls", "recalls", "failures"),
        _with_overhead(counters, "cost"),
    )
    return {name: round(counters[name]) for name in counts} | {
        "dollars": round(dollars, 6),
        "dollars_per_conversation": per(dollars, "conversations"),
        "dollars_per_turn": per(dollars, "turns"),
        "calls_per_turn": per(counters["requests"], "turns"),
        **{f"{name}_per_turn": per(counters[name], "turns") for name in counts[3:]},
    }
