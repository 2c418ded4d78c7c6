"""How much input each model takes: configured, listed, catalogued or assumed, then corrected."""

import asyncio
import logging

from cachetools import LRUCache, TTLCache

from proxy import catalog
from proxy.compaction.ports import Turn
from proxy.compaction.when.limits import Window
from proxy.responses.errors import Overflow, ProviderError
from proxy.responses.reply import Reply

log = logging.getLogger("proxy")

ASSUMED_WINDOW = 128_000
_REMEMBERED_SECONDS = 3600
_RELISTED_SECONDS = 600
# With no figure from the provider, the window lies somewhere below the refused size.
SHRINK = 0.7
# Where a provider only hints at an overflow, less than this is no real window.
SMALLEST_GUESSED_WINDOW = 1500


_ASSUMED = Window(ASSUMED_WINDOW, "assumed")


class Windows:
    def __init__(self) -> None:
        self._listings: TTLCache[str, asyncio.Task[dict[str, int]]] = TTLCache(1000, _RELISTED_SECONDS)
        self._looked_up: TTLCache[tuple[str, str], Window] = TTLCache(10_000, _RELISTED_SECONDS)
        self._learned: TTLCache[tuple[str, str], int] = TTLCache(10_000, _REMEMBERED_SECONDS)
        self._accepted: TTLCache[tuple[str, str], int] = TTLCache(10_000, _REMEMBERED_SECONDS)
        self._warned: LRUCache[str, bool] = LRUCache(1000)

    async def of(self, turn: Turn, model: str) -> Window:
        key = (turn.scope.tenant, model)  # a tenant belongs to one upstream
        if not _configured(turn, model) and key not in self._looked_up:
            self._looked_up[key] = await self._look_up(turn, model)
        return self._known(turn, model)

    def _known(self, turn: Turn, model: str) -> Window:
        key = (turn.scope.tenant, model)
        window = _configured(turn, model) or self._looked_up.get(key, _ASSUMED)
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
        size = overflow.tokens or measured or 0
        # That a request larger than the known window was refused says nothing new.
        guess = int(size * SHRINK) if size <= self._known(turn, model).tokens else 0
        if window := overflow.window or guess:
            window = max(window, self.largest_accepted(turn, model), 256)
            self._learned[turn.scope.tenant, model] = window
            log.warning("%r overflowed; taking its window as %d tokens", model, window)

    def hidden_overflow(self, turn: Turn, model: str, reply: Reply) -> ProviderError | None:
        """OpenRouter can turn an overflow into a success in which the model never ran.

        Models also say nothing for other reasons, so the size must make an overflow plausible.
        """
        if reply.state != "completed" or reply.output or not (usage := reply.usage) or usage.output:
            return None
        window = self._known(turn, model)
        least = SMALLEST_GUESSED_WINDOW if window.source == "assumed" else window.tokens * 3 // 4
        is_warm_up = turn.history.body.get("generate") is False
        if is_warm_up or usage.input <= max(least, self.largest_accepted(turn, model)):
            return None
        return ProviderError(200, "context_length_exceeded", overflow=Overflow(tokens=usage.input))

    async def _look_up(self, turn: Turn, model: str) -> Window:
        if not (listing := self._listings.get(turn.scope.tenant)):
            listing = self._listings[turn.scope.tenant] = asyncio.create_task(turn.provider.listed_windows())
        listed = await asyncio.shield(listing)
        # A server with one model answers to any name.
        if tokens := listed.get(model) or (next(iter(listed.values())) if len(listed) == 1 else 0):
            return Window(tokens, "listed")
        if catalogued := await asyncio.to_thread(catalog.max_input, model, turn.provider.url):
            return Window(catalogued, "catalog")
        if model not in self._warned:
            self._warned[model] = True
            log.warning(
                "no window is known for %r; assuming %d (set --context-window)", model, ASSUMED_WINDOW
            )
        return _ASSUMED


def _configured(turn: Turn, model: str) -> Window | None:
    tokens = turn.settings_of(model).context_window or turn.policy.context_window
    return Window(tokens, "configured") if tokens else None
