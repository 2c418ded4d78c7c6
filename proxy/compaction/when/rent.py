"""Whether a cut would pay, estimated on every request from the sizes and kinds of its items alone.

Tokens that could be set aside pay rent on every call, and a cut pays once, for the cache that it loses.
Cutting when the rent has covered that costs at most twice the best choice, whenever the conversation ends.
Costs are in tokens of plain input. payback.py checks a trim exactly, once it is drafted.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from proxy.compaction.records import Tally
from proxy.compaction.when.caches import Cache
from proxy.history.handles import handles_of
from proxy.history.outline import History
from proxy.responses.items import FROM_MODEL, Kind

# The agent has not yet acted on what it read in these.
RECENT_CALLS = 10
RECENT_TOKENS = 60_000
SHORT_TOKENS = 60  # Twice a pointer. Below this it saves too little to be worth a recall.
SHORT_CONVERSATION_TOKENS = 30_000
LEAST_FREED_TOKENS = 4000
POINTER_TOKENS = 30
_LEAST_FREED_WHEN_COLD = 1000
_WANTED_BACK_TOKENS = (2000, 8000)

_BYTES_PER_TOKEN = 4
_ENVELOPE_BYTES = 100  # an item's type and ids
_IMAGE_TOKENS = 1844
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{200}")
_FROM_MODEL = bytes(kind in FROM_MODEL for kind in range(256))
_RESPONSE_START = b"\0\1"
_BULKY = (int(Kind.RESULT), int(Kind.CALL))

_OUTPUT_TOKENS = 150  # of a call, on the low side
_SUMMARY_TOKENS = 3000
_KEPT_BESIDE_SUMMARY = 10_000  # the user's messages, the ledger and context that came late
_RECALLS_AFTER_SUMMARY = 3
_LARGEST_CLIENT_WINDOW = 272_000


@dataclass(slots=True, kw_only=True)
class Situation:
    history: History
    cache: Cache
    tokens: int  # the request's size as it would be sent with no new cut
    limit: int  # the size from which a summary is begun whatever it costs
    window: int
    covered: int = 0  # items of the client's that the checkpoint covers
    marked: int = 0  # items of the client's that the branch's last request held, if that is known
    tally: Tally | None = None  # the checkpoint's
    tokens_saved: int = 0  # the checkpoint's
    idle_seconds: float | None = None  # since the branch's last request, if that is known
    recalled: tuple[tuple[int, int], ...] = ()  # since the last cut: where, and how many tokens
    changed: str = ""  # what the client has changed at the start of its prompt, which loses the cache
    is_declared: bool = True  # otherwise a cut puts the recall tool before all that it covers
    may_summarize: bool = True
    # Worked out once: a drafted trim is priced for each item that it might begin at.
    calls: int = field(init=False)
    past: Tally = field(init=False)
    care: float = field(init=False)

    def __post_init__(self) -> None:
        self.calls = calls_in(self.history.outline.kinds)
        self.past, self.care = self.tally or self._untallied(), self._care()

    @property
    def starts_turn(self) -> bool:
        return self.history.outline.kinds.rstrip(bytes([Kind.CONTEXT])).endswith(bytes([Kind.USER]))

    @property
    def is_cold(self) -> bool:
        return bool(self.changed) or (self.idle_seconds or 0) > self.cache.seconds

    @property
    def seen(self) -> int:
        """The last handle in the branch's last request, or 0."""
        return max(handles_of(self.history)[: self.marked], default=0)

    def _untallied(self) -> Tally:
        """A checkpoint with no tally is a summary."""
        if self.covered <= self.history.outline.leading:
            return Tally()
        calls = calls_in(self.history.outline.kinds[: self.covered])
        return Tally(calls=calls, edge=calls, summaries=_client_summaries(self) or 1, summarized_at=calls)

    def _care(self) -> float:
        """From 1 to 3, as the conversation wants back from a quarter to three quarters of what went."""
        past = self.tally or Tally()
        wanted = past.wanted_back + sum(weight_of_return(tokens) for _, tokens in self.recalled)
        share = wanted / max(past.set_aside, SHORT_CONVERSATION_TOKENS)
        return min(3, max(1, 4 * share))

    @property
    def saved(self) -> float:
        """By the cuts so far, against sending the whole history."""
        past = self.past
        return past.saved + self.tokens_saved * self.cache.read * max(0, self.calls - past.calls)


class Deal(Struct, gc=False):
    """A trim in figures."""

    freed: int = 0
    token_calls: int = 0  # each freed token, for each call that it has paid rent on
    rewritten: int = 0  # cached now, and not after the cut
    reasoning: int = 0  # that the provider would withhold from the turn under way


@dataclass(slots=True, frozen=True)
class Cut:
    kind: Literal["trim", "summary"]
    why: str
    deal: Deal  # of a trim, as estimated


def weight_of_return(tokens: int) -> int:
    """Of a recall or a second read. Many small ones hold the agent up; one large one does not."""
    least, most = _WANTED_BACK_TOKENS
    return min(max(tokens, least), most)


def decide(now: Situation) -> Cut | None:
    if now.tokens < min(SHORT_CONVERSATION_TOKENS, now.limit):
        return None
    past, calls = now.past, now.calls
    is_pressing = now.is_cold or now.tokens >= now.limit or now.idle_seconds is None
    if not is_pressing and not _is_time_to_look(now, calls - past.calls):
        return None
    deal, recent = _estimate(now, past, calls)
    trim = Cut("trim", why, deal) if (why := why_trim(now, deal)) else None
    # A summary is ready only for the next request, by when a cold cache has been paid for.
    if not (trim and now.is_cold) and (why := _why_summarize(now, past, deal, recent)):
        return Cut("summary", why, deal)
    return trim


def why_trim(now: Situation, deal: Deal) -> str:
    """Empty if it would not pay."""
    cache, left = now.cache, now.tokens - deal.freed
    if now.tokens >= now.limit:
        # One that left the request near the limit would only put off the summary, at the price of a miss.
        return "near the limit" if left <= now.limit * 0.7 else ""
    least = _LEAST_FREED_WHEN_COLD if now.is_cold else max(LEAST_FREED_TOKENS, now.tokens // 10)
    if deal.freed < least * now.care:
        return ""
    if left <= cache.long_context_above * 0.9 and 0 < cache.long_context_above < now.tokens:
        return "back under the long-context price"
    miss = miss_of(now, deal)
    if rent_of(now, deal) < price_of(now, deal) or not _can_afford(now, deal):
        return ""
    if now.is_cold:
        return _cold(now)
    return _paid_back(miss, deal.freed * cache.read) if miss else "no cache to lose"


def rent_of(now: Situation, deal: Deal) -> float:
    return deal.token_calls * now.cache.read


def miss_of(now: Situation, deal: Deal) -> float:
    return 0 if now.is_cold else deal.rewritten * max(0, now.cache.write - now.cache.read)


def price_of(now: Situation, deal: Deal) -> float:
    """The rent that a trim waits for. Withheld reasoning is priced as if it had to be written again."""
    price = miss_of(now, deal) * now.care
    if not now.cache.withholds_reasoning:
        return price
    return price / 2 if now.starts_turn else price + deal.reasoning * now.cache.output


def after_summary(now: Situation, covered: int) -> Tally:
    """For the checkpoint of a summary, made for whatever reason, that covers `covered` items."""
    past, calls = now.past, now.calls
    return Tally(
        calls=calls,
        edge=max(0, min(calls_in(now.history.outline.kinds[:covered]), calls - RECENT_CALLS)),
        saved=int(now.saved - _summary_cost(now, _KEPT_BESIDE_SUMMARY + _SUMMARY_TOKENS)),
        set_aside=past.set_aside,
        wanted_back=past.wanted_back,
        summaries=past.summaries + 1,
        summarized_at=calls,
    )


def calls_in(kinds: bytes) -> int:
    return kinds.translate(_FROM_MODEL).count(_RESPONSE_START)


def start_of_last_calls(kinds: bytes, count: int) -> int:
    return len(kinds.translate(_FROM_MODEL).rsplit(_RESPONSE_START, count)[0])


def _is_time_to_look(now: Situation, since: int) -> bool:
    """Every few calls, and ever more rarely while nothing comes of it.

    So a trim that the exact check or a hook declined is not drafted on each request, with nothing to store.
    """
    stride = max(3, 1 << max(0, since.bit_length() - 4))
    if now.cache.withholds_reasoning and now.starts_turn:
        kinds = now.history.outline.kinds
        last_turn = kinds.rfind(Kind.USER, 0, max(0, kinds.rfind(Kind.MODEL)))
        return since > 0 and since % stride < calls_in(kinds[max(0, last_turn) :])
    return since > 0 and since % stride == 0


def _estimate(now: Situation, past: Tally, calls: int) -> tuple[Deal, int]:
    """Also the size of the recent calls. It reads only the items since the last trim's edge."""
    history, care = now.history, now.care
    kinds, data, ends = history.outline.kinds, history.body.data, history.body.ends
    sides, recent_calls, budget = kinds.translate(_FROM_MODEL), RECENT_CALLS * care, RECENT_TOKENS * care
    deal, recent, newest, pointers, stop = Deal(), 0, 0, 0, len(kinds)
    for age in range(calls - past.edge):
        start = sides.rfind(_RESPONSE_START, 0, stop) + 1
        size = bulk = sum([n for at, n in now.recalled if start <= at < stop]) if now.recalled else 0
        for index in range(start, stop):
            length = ends[index] - ends[index - 1]
            tokens = (length - _ENVELOPE_BYTES) // _BYTES_PER_TOKEN
            if tokens > SHORT_TOKENS:
                if tokens > _IMAGE_TOKENS and _BASE64.match(data, ends[index] - length // 2):
                    tokens = _IMAGE_TOKENS
                if kinds[index] in _BULKY:
                    bulk += tokens - POINTER_TOKENS
            size += tokens
        stop, size = start, max(0, size)
        if not age or (age < recent_calls and recent < budget):
            recent, newest = recent + size, newest if age else size
        else:
            deal.freed += bulk
            pointers += bulk > 0
            deal.token_calls += bulk * max(1, age + 1 - int(recent_calls))
            deal.rewritten += size - bulk
    deal.freed = min(deal.freed, max(0, now.tokens - pointers * POINTER_TOKENS))
    deal.rewritten += recent - newest
    if past.edge and not now.cache.hits_any_prefix and not past.has_breakpoint:
        deal.rewritten = max(deal.rewritten, now.tokens - _fixed(now) - deal.freed - newest)
    return deal, recent


def _fixed(now: Situation) -> int:
    return now.history.context_bytes() // _BYTES_PER_TOKEN


def _can_afford(now: Situation, deal: Deal) -> bool:
    """Were this the last call, the cuts must not have added a twelfth to the bill."""
    cache, whole = now.cache, now.tokens + now.tokens_saved
    ends = now.history.body.ends
    # How large the history has been on average, as a share of what it is now.
    samples = ends[:: len(ends) // 16 + 1]
    mean = min(whole, now.window) * sum(samples) / len(samples) / ends[-1]
    spent = whole * cache.write + now.calls * (mean * cache.read + _OUTPUT_TOKENS * cache.output)
    # A cache often outlives the time that it promises.
    is_surely_cold = now.changed or (now.idle_seconds or 0) > 3 * cache.seconds
    miss = 0 if is_surely_cold else deal.rewritten * (cache.write - cache.read)
    return miss - deal.freed * cache.read <= max(0, now.saved) + spent / 12


def _why_summarize(now: Situation, past: Tally, deal: Deal, recent: int) -> str:
    """A summary loses more than a trim, so there are never more than the client would have made."""
    if not now.may_summarize or now.tokens >= now.limit or past.summaries >= _client_summaries(now):
        return ""
    kept = _SUMMARY_TOKENS + _KEPT_BESIDE_SUMMARY + recent
    skeleton = now.tokens - _fixed(now) - deal.freed - kept
    if skeleton < max(2 * LEAST_FREED_TOKENS, kept // 2):
        return ""
    cost = _summary_cost(now, kept)
    # It grew from nothing, so on average half of it was there.
    rent = skeleton / 2 * now.cache.read * (now.calls - past.summarized_at)
    return _paid_back(cost, (skeleton + deal.freed) * now.cache.read) if rent >= cost * now.care else ""


def _summary_cost(now: Situation, kept: int) -> float:
    cache = now.cache
    reads = now.tokens + _RECALLS_AFTER_SUMMARY * (_fixed(now) + kept)
    return reads * cache.read + _SUMMARY_TOKENS * cache.output + kept * (cache.write - cache.read)


def _client_summaries(now: Situation) -> int:
    """A client compacts at nine tenths of its window, and keeps about a tenth of that."""
    peak = min(now.window, _LARGEST_CLIENT_WINDOW) * 9 // 10
    return max(0, now.tokens + now.tokens_saved - peak // 10) // max(1, peak - peak // 10)


def _cold(now: Situation) -> str:
    if now.changed:
        return f"cache cold after a change of {now.changed}"
    minutes = int((now.idle_seconds or 0) // 60)
    if minutes < 2:
        return f"cache cold after {now.idle_seconds:.0f} seconds"
    return (
        f"cache cold after {minutes} minutes" if minutes < 120 else f"cache cold after {minutes // 60} hours"
    )


def _paid_back(cost: float, saving: float) -> str:
    calls = int(cost // saving) + 1
    return f"paid back in {calls} call{'s' * (calls != 1)}"
