"""The exact check of a drafted trim: from which item on it pays best, and whether it pays at all."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from proxy.compaction.keep import breakpoints, trimming
from proxy.compaction.keep.trimming import Draft
from proxy.compaction.records import Tally
from proxy.compaction.when.rent import Deal, Situation, miss_of, price_of, rent_of, weight_of_return, why_trim
from proxy.history.item import Item, run_of
from proxy.responses.items import Kind

_MEMORY_TOKENS = 100_000  # What was wanted back fades as about this much more is set aside.
_LEAST_REASONING_TOKENS = 100  # Without its ciphertext, an item does not show its size.


@dataclass(slots=True, frozen=True)
class Trim:
    items: list[Item]  # one for each that was given
    changed: range  # from the first that changed to the last
    freed: int
    why: str
    tally: Tally


def trim_if_it_pays(now: Situation, items: list[Item], is_instruction: Callable[[Item], bool]) -> Trim | None:
    """`items` are all that would go upstream after the leading context. Call it off the event loop."""
    draft = trimming.draft(items, is_instruction, now.care, now.seen)
    deals = list(_deals(now, draft))
    if now.tokens >= now.limit:
        deals.reverse()
    else:
        deals.sort(key=lambda each: rent_of(now, each[1]) - price_of(now, each[1]), reverse=True)
    if not (best := next((each for each in deals if why_trim(now, each[1])), None)):
        return None
    start, deal = best
    trimmed, past = draft.trimmed(start), now.past
    if now.cache.takes_breakpoints:
        trimmed = breakpoints.added(trimmed, start)
    wanted_back = sum(
        weight_of_return(items[i].tokens) for i in draft.wanted_back if i >= start and i in draft.pointers
    )
    last = max(draft.pointers)
    remembered = _MEMORY_TOKENS / (_MEMORY_TOKENS + deal.freed)
    tally = Tally(
        calls=now.calls,
        edge=max(0, now.calls - min(draft.ages[last], draft.recent_calls)),
        saved=int(now.saved - miss_of(now, deal)),
        set_aside=int(past.set_aside * remembered) + deal.freed,
        wanted_back=int(past.wanted_back * remembered) + wanted_back,
        has_breakpoint=breakpoints.has_breakpoint(run_of(trimmed[start:])),
        summaries=past.summaries,
        summarized_at=past.summarized_at,
    )
    return Trim(trimmed, range(start, last + 1), deal.freed, why_trim(now, deal), tally)


def _deals(now: Situation, draft: Draft) -> Iterator[tuple[int, Deal]]:
    """For each start, latest first. One early item may not be worth rewriting all that follows it."""
    items, ages = draft.items, draft.ages
    cached = [item.tokens if age else 0 for item, age in zip(draft.trimmed(), ages, strict=True)]
    before = [0, *accumulate(cached)]
    stops = [0, *(index + 1 for index in (() if now.cache.hits_any_prefix else breakpoints.live(items)))]
    deal, since_cut = Deal(reasoning=_reasoning_in_play(draft)), now.calls - now.past.calls
    hits_any_prefix, recent_calls = now.cache.hits_any_prefix, draft.recent_calls
    for start, pointer in reversed(draft.pointers.items()):
        freed = items[start].tokens - pointer.tokens
        hit = start if hits_any_prefix else stops[bisect_left(stops, start + 1) - 1]
        # Rent from before the last cut is spent: counting it would release kept reads at any price.
        calls = max(1, min(ages[start] + 1 - recent_calls, since_cut))
        rewritten = before[-1] - before[hit * now.is_declared]
        deal = Deal(deal.freed + freed, deal.token_calls + freed * calls, rewritten, deal.reasoning)
        yield start, deal


def _reasoning_in_play(draft: Draft) -> int:
    """That of the recent calls of this turn. What came before has been acted on."""
    tokens = 0
    for item, age in zip(reversed(draft.items), reversed(draft.ages), strict=True):
        if item.kind is Kind.USER or age >= draft.recent_calls:
            break
        if item.kind is Kind.REASONING:
            tokens += max(item.tokens, _LEAST_REASONING_TOKENS)
    return tokens
