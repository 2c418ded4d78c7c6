"""Logs, as readable lines or as JSON. Neither form can be broken by a client's text."""

import asyncio
import contextlib
import json
import logging
from datetime import UTC, datetime
from typing import TextIO

from proxy import faults


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            message += f": {faults.trace(record.exc_info[1])}"
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "message": message}
            return json.dumps(line | getattr(record, "fields", {}))
        return f"{time} {record.levelname:<7} {printable(message)}"


class _Handler(logging.Handler):
    """Requests are logged in batches, and a batch takes one write."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream, self._lines = stream, list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(f"{self.format(record)}\n")
        if getattr(record, "fields", {}).get("outcome") != "ok":
            self.flush()
        elif len(self._lines) == 1:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        with contextlib.suppress(OSError, ValueError):  # A log that is full or closed must end no request.
            self._stream.write("".join(lines))
            self._stream.flush()


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def configure(log_format: str, level: str, stream: TextIO) -> None:
    handler = _Handler(stream)
    handler.setFormatter(_Formatter(log_format == "json"))
    if log_format == "text" and level != "debug":
        # For a reader, the line that ends a compaction says everything.
        handler.addFilter(lambda record: getattr(record, "fields", {}).get("event") != "compaction_started")
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # No line shows them.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("proxy").setLevel(level.upper())
