"""List prices: the operator's, else the catalog's, else none."""

from collections.abc import Mapping
from typing import Any

from cachetools.func import ttl_cache

from proxy import catalog
from proxy.compaction.policy import Model, Prices
from proxy.responses.reply import Usage


def prices_of(model: str, models: Mapping[str, Model]) -> Prices | None:
    configured = models.get(model)
    return (configured and configured.prices) or _catalogued(model)


def cost(prices: Prices, usage: Usage) -> float:
    """In US dollars. A long input reprices the whole request."""
    plain = usage.input - usage.cached - usage.cache_write
    reading = (
        plain * prices.input
        + usage.cached * (prices.input if prices.cached is None else prices.cached)
        + usage.cache_write * (prices.input if prices.cache_write is None else prices.cache_write)
    )
    writing = usage.output * prices.output
    if 0 < prices.long_context_above < usage.input:
        reading *= prices.long_context_input_factor
        writing *= prices.long_context_output_factor
    return (reading + writing) / 1e6


@ttl_cache(maxsize=512, ttl=3600)
def _catalogued(model: str) -> Prices | None:
    listed = catalog.prices(model)
    if not listed or listed.input_mtok is None or listed.output_mtok is None:
        return None
    above, input_factor = _step(listed.input_mtok)
    cached, written = (getattr(listed, name, None) for name in ("cache_read_mtok", "cache_write_mtok"))
    return Prices(
        input=_base(listed.input_mtok),
        output=_base(listed.output_mtok),
        cached=None if cached is None else _base(cached),
        cache_write=None if written is None else _base(written),
        long_context_above=above,
        long_context_input_factor=input_factor,
        long_context_output_factor=_step(listed.output_mtok)[1],
    )


def _base(price: Any) -> float:
    return float(getattr(price, "base", price))


def _step(price: Any) -> tuple[int, float]:
    tiers = getattr(price, "tiers", None)
    return (tiers[0].start, float(tiers[0].price / price.base)) if tiers and price.base else (0, 1.0)
