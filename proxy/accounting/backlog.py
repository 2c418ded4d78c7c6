"""Bookkeeping that waits a moment, because it is several times cheaper in a batch.

Between two requests, copying their bodies empties the processor's caches of this code and its data.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from proxy import faults

_SECONDS = 0.2


class Backlog:
    def __init__(self) -> None:
        self._work: deque[Callable[[], object]] = deque()
        self._is_catching_up = False

    def add(self, work: Callable[[], object]) -> None:
        if not self._work:
            asyncio.get_running_loop().call_later(_SECONDS, self.catch_up)
        self._work.append(work)

    def catch_up(self) -> None:
        """Before anything reads the books, or writes in them at once."""
        if self._is_catching_up:
            return
        self._is_catching_up = True
        while self._work:
            try:
                self._work.popleft()()
            except Exception as error:
                faults.survived("observing", error)
        self._is_catching_up = False
