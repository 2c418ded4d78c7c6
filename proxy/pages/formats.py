"""Figures as people read them. Templates have these as filters."""

from collections.abc import Callable
from datetime import UTC, datetime


def number(amount: float) -> str:
    return f"{amount:,.0f}"


def short(amount: float) -> str:
    """Three significant digits: 950, 12.3k, 1.5M."""
    rounded = float(f"{amount:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def dollars(amount: float) -> str:
    digits = 4 if 0 < abs(amount) < 0.01 else 2
    sign = "\N{MINUS SIGN}" if amount < 0 else ""
    return f"{sign}${abs(amount):,.{digits}f}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def duration(seconds: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return "<1 s"


def clock(time: float) -> str:
    try:
        return f"{datetime.fromtimestamp(time, UTC):%b %d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):  # A transcript can hold any number as its time.
        return ""


FILTERS: dict[str, Callable[[float], str]] = {
    each.__name__: each for each in (number, short, dollars, percent, duration, clock)
}
