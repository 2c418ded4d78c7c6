"""Handles: `#N` names the Nth fingerprinted item, so it survives restarts, forks and new leading context."""

from itertools import accumulate

from proxy.history.outline import History
from proxy.responses.items import Kind


def handles_of(history: History) -> list[int]:
    """Each item's handle, by index. Leading context and reasoning have none, which is 0."""
    leading = history.outline.leading
    counted = [kind != Kind.REASONING for kind in history.outline.kinds[leading:]]
    return [0] * leading + [number * has for number, has in zip(accumulate(counted), counted, strict=True)]
