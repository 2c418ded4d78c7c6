"""List prices, for planning and for the books: the operator's, else the catalog's, else none."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from proxy import catalog
from proxy.compaction.policy import Model, Prices

_SERVICE_TIERS = ("flex", "priority", "fast", "ultrafast")


def prices_of(model: str, models: Mapping[str, Model], upstream: str = "") -> Prices | None:
    """`upstream` is the provider's URL, which can tell a local model from a hosted one of the same name."""
    configured = models.get(model)
    return (configured and configured.prices) or _catalogued(model, upstream, time.time() // 3600)


@lru_cache(maxsize=512)
def _catalogued(model: str, upstream: str, hour: float) -> Prices | None:
    """Looked up anew each `hour`: the catalog has prices that begin on a date, or go by the time of day."""
    listed = catalog.prices(model, upstream)
    if not listed or listed.input_mtok is None or listed.output_mtok is None:
        return None
    above, input_factor = _step(listed.input_mtok)
    cached, written = (getattr(listed, name, None) for name in ("cache_read_mtok", "cache_write_mtok"))
    standard = _base(listed.input_mtok)
    tiers = {tier: _base(catalog.prices(model, upstream, tier).input_mtok) for tier in _SERVICE_TIERS}
    return Prices(
        input=standard,
        output=_base(listed.output_mtok),
        cached=None if cached is None else _base(cached),
        cache_write=None if written is None else _base(written),
        long_context_above=above,
        long_context_input_factor=input_factor,
        long_context_output_factor=_step(listed.output_mtok)[1],
        service_tiers={tier: price / standard for tier, price in tiers.items() if 0 < standard != price},
    )


def write_price(prices: Prices, *, for_12_hours: bool = False) -> float:
    if for_12_hours and prices.cache_write_12h is not None:
        return prices.cache_write_12h
    if prices.cache_write is None:
        return prices.input
    # 2.5 times the input price, where a write for 30 minutes is 1.25 times.
    return prices.cache_write * (2 if for_12_hours else 1)


def read_price(prices: Prices) -> float:
    return prices.input if prices.cached is None else prices.cached


def _base(price: Any) -> float:
    return float(getattr(price, "base", price))


def _step(price: Any) -> tuple[int, float]:
    tiers = getattr(price, "tiers", None)
    return (tiers[0].start, float(tiers[0].price / price.base)) if tiers and price.base else (0, 1.0)
