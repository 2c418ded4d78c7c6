"""The usage that a simulated provider reports: token counts, and a prompt cache."""

from proxy.history.tokens import count_field, measure_item
from proxy.responses import wire
from proxy.responses.body import Body
from proxy.responses.reply import Usage

CACHE_MINUTES = 10
_LEAST_CACHED_TOKENS = 1024
_CACHE_BLOCK_TOKENS = 128
_CONTEXT_FIELDS = ("instructions", "tools", "text")


class PromptCache:
    """Matches exact prefixes at item boundaries. Each use keeps a prefix for another `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._used_at: dict[int, float] = {}
        self._prune_above = 10_000

    def read(self, key: tuple[str, ...], parts: list[tuple[int, int]], now: float) -> int:
        """`parts` holds each one's hash and tokens. Returns how many tokens were cached."""
        used_at, oldest = self._used_at, now - self._seconds
        prefix, tokens, cached = hash(key), 0, 0
        for part, size in parts:
            prefix, tokens = hash((prefix, part)), tokens + size
            if used_at.get(prefix, oldest) > oldest:
                cached = tokens
            used_at[prefix] = now
        if len(used_at) > self._prune_above:
            self._used_at = {prefix: time for prefix, time in used_at.items() if time > oldest}
            self._prune_above += len(self._used_at)
        return cached - cached % _CACHE_BLOCK_TOKENS if cached >= _LEAST_CACHED_TOKENS else 0


class Meter:
    def __init__(self, cache_minutes: float = CACHE_MINUTES, sizes: dict[int, int] | None = None) -> None:
        """Meters that share `sizes` tokenize each item once between them."""
        self._cache = PromptCache(cache_minutes * 60)
        self._sizes = {} if sizes is None else sizes

    def usage(self, request: Body, now: float, *, output: int, bills_writes: bool = False) -> Usage:
        fields = [bytes(request.raw(name)) for name in _CONTEXT_FIELDS if name in request.fields]
        parts = [self._part(raw, is_item=False) for raw in fields]
        parts += [self._part(raw, is_item=True) for raw in wire.split(bytes(request.run()))]
        tokens = sum(size for _, size in parts)
        cached = self._cache.read((request.text("model"), request.text("prompt_cache_key")), parts, now)
        written = tokens - cached if bills_writes and tokens >= _LEAST_CACHED_TOKENS else 0
        return Usage(tokens, cached, written, output)

    def _part(self, raw: bytes, *, is_item: bool) -> tuple[int, int]:
        key = hash(raw)
        if key not in self._sizes:
            self._sizes[key] = measure_item(wire.load_object(raw)).tokens if is_item else count_field(raw)
        return key, self._sizes[key]
