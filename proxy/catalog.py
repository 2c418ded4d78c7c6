"""Windows and prices from the data bundled with genai-prices. Its updater is never started."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# These models' windows include 128,000 tokens that only output may use.
_RESERVES_OUTPUT = re.compile(r"gpt-[5-9]")
_RESERVED_OUTPUT = 128_000


def load() -> Any:
    """Slow the first time, so call it off the event loop."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@lru_cache(maxsize=512)
def _find(model: str) -> "ModelInfo | None":
    # Gateways put the vendor first, as in openai/gpt-5.
    try:
        found: ModelInfo = load().find_provider_model(model.rpartition("/")[2], None, None, None)[1]
    except LookupError:
        return None
    return found


def max_input(model: str) -> int | None:
    found = _find(model)
    if not found or not found.context_window:
        return None
    reserves = _RESERVES_OUTPUT.match(found.id) and found.context_window >= 400_000
    return found.context_window - (_RESERVED_OUTPUT if reserves else 0)


def prices(model: str) -> Any:
    """Today's `ModelPrice`, or None."""
    found = _find(model)
    return found.get_prices(datetime.now(UTC)) if found else None
