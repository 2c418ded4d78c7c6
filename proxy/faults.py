"""Faults that the proxy survives: each is logged and counted, and none carries content."""

import logging
import traceback
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

log = logging.getLogger("proxy")
listeners: list[Callable[[str], None]] = []

CAUSES = ("store", "tokenizer", "summarizer", "hook", "planning", "observing", "request", "config")
_MAX_ERRORS = 32  # of one fault; a group may hold an error for each of thousands of tasks


def survived(cause: str, detail: str | BaseException) -> None:
    text = detail if isinstance(detail, str) else trace(detail)
    log.warning("survived a fault (%s): %s", cause, text, extra={"fields": {"fault": cause}})
    for listener in listeners:
        listener(cause)


def describe(error: BaseException) -> str:
    """The type and place only: an exception's message may quote a conversation."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def trace(error: BaseException) -> str:
    """On one line: every frame, innermost first, then the errors that it groups and that led to it."""
    seen: set[int] = set()

    def tell(error: BaseException) -> str:
        if id(error) in seen or len(seen) >= _MAX_ERRORS:
            return f"{type(error).__name__} ..."
        seen.add(id(error))
        text = type(error).__name__ + _stack(error)
        if isinstance(error, BaseExceptionGroup):
            members = [tell(member) for member in error.exceptions[:_MAX_ERRORS]]
            text += f" of {len(error.exceptions)} [{' | '.join(members)}]"
        if error.__cause__ is not None:
            text += f"; caused by {tell(error.__cause__)}"
        elif error.__context__ is not None and not error.__suppress_context__:
            text += f"; while handling {tell(error.__context__)}"
        return text

    return tell(error)


def _stack(error: BaseException) -> str:
    places = [
        f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    runs = [(place, len(list(repeats))) for place, repeats in groupby(reversed(places))]
    told = [place if count == 1 else f"{place} ({count} times)" for place, count in runs]
    return f" at {' < '.join(told)}" if told else ""
