"""How much input each model takes: configured, listed, catalogued or assumed, then corrected."""

import asyncio
import logging
from dataclasses import dataclass

from cachetools import LRUCache, TTLCache

from proxy import catalog
from proxy.compaction.ports import Turn
from proxy.responses.errors import Overflow

log = logging.getLogger("proxy")

ASSUMED_WINDOW = 128_000
_REMEMBERED_SECONDS = 3600
_RELISTED_SECONDS = 600
# With no figure from the provider, the window lies somewhere below the refused size.
SHRINK = 0.7


@dataclass(slots=True, frozen=True)
class Window:
    tokens: int
    source: str


class Windows:
    def __init__(self) -> None:
        self._listings: TTLCache[str, asyncio.Task[dict[str, int]]] = TTLCache(1000, _RELISTED_SECONDS)
        self._looked_up: TTLCache[tuple[str, str], Window] = TTLCache(10_000, _RELISTED_SECONDS)
        self._learned: TTLCache[tuple[str, str], int] = TTLCache(10_000, _REMEMBERED_SECONDS)
        self._accepted: TTLCache[tuple[str, str], int] = TTLCache(10_000, _REMEMBERED_SECONDS)
        self._warned: LRUCache[str, bool] = LRUCache(1000)

    async def of(self, turn: Turn, model: str) -> Window:
        key = (turn.scope.tenant, model)  # a tenant belongs to one upstream
        if configured := turn.settings_of(model).context_window or turn.policy.context_window:
            window = Window(configured, "configured")
        elif not (found := self._looked_up.get(key)):
            window = self._looked_up[key] = await self._look_up(turn, model)
        else:
            window = found
        learned = self._learned.get(key)
        # A stated window may also raise a mere assumption.
        if learned and (learned < window.tokens or window.source == "assumed"):
            return Window(learned, "learned")
        return window

    def largest_accepted(self, turn: Turn, model: str) -> int:
        return self._accepted.get((turn.scope.tenant, model), 0)

    def accepted(self, turn: Turn, model: str, tokens: int) -> None:
        key = (turn.scope.tenant, model)
        if tokens > self._accepted.get(key, 0):
            self._accepted[key] = tokens
            if self._learned.get(key, tokens) < tokens:
                self._learned[key] = tokens

    def refused(self, turn: Turn, model: str, overflow: Overflow, measured: int | None) -> None:
        """`measured` is None for a request that held something whose size we cannot see."""
        size = overflow.tokens or measured
        if window := overflow.window or (size and int(size * SHRINK)):
            window = max(window, self.largest_accepted(turn, model), 256)
            self._learned[turn.scope.tenant, model] = window
            log.warning("%r overflowed; taking its window as %d tokens", model, window)

    async def _look_up(self, turn: Turn, model: str) -> Window:
        if not (listing := self._listings.get(turn.scope.tenant)):
            listing = self._listings[turn.scope.tenant] = asyncio.create_task(turn.provider.listed_windows())
        listed = await asyncio.shield(listing)
        # A server with one model answers to any name.
        if tokens := listed.get(model) or (next(iter(listed.values())) if len(listed) == 1 else 0):
            return Window(tokens, "listed")
        if catalogued := await asyncio.to_thread(catalog.max_input, model):
            return Window(catalogued, "catalog")
        if model not in self._warned:
            self._warned[model] = True
            log.warning(
                "no window is known for %r; assuming %d (set --context-window)", model, ASSUMED_WINDOW
            )
        return Window(ASSUMED_WINDOW, "assumed")
