"""Faults that the proxy survives: each is logged and counted, and none carries content."""

import logging
import traceback
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger("proxy")
listeners: list[Callable[[str], None]] = []

CAUSES = ("store", "tokenizer", "summarizer", "hook", "planning", "observing", "request", "config")


def survived(cause: str, detail: str | BaseException) -> None:
    text = detail if isinstance(detail, str) else describe(detail)
    log.warning("survived a fault (%s): %s", cause, text, extra={"fields": {"fault": cause}})
    for listener in listeners:
        listener(cause)


def describe(error: BaseException) -> str:
    """The type and place only: an exception's message may quote a conversation."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place
