"""Fetches a chain that began before the proxy, where the provider lists a response's input items."""

import asyncio
from urllib.parse import quote

from cachetools import TTLCache

from proxy.compaction.keep.withdrawing import without_handles
from proxy.compaction.ports import Turn
from proxy.compaction.prompts import RECALL_OFFER
from proxy.exchange.ports import Upstream
from proxy.history.outline import History
from proxy.recall.hidden import ends_in_recall, without_trace
from proxy.responses import wire
from proxy.responses.items import Kind, pair_key, type_of
from proxy.responses.wire import Json, as_list, as_object, as_text
from proxy.store.links import Chain, Link

_FETCH_SECONDS = 60
_RETRY_SECONDS = 600
_MAX_ITEMS = 20_000
_IMAGES = "include[]=message.input_image.image_url&include[]=computer_call_output.output.image_url"
_STAND_INS: dict[str, Json] = {
    "function_call_output": {"type": "function_call", "arguments": "{}"},
    "custom_tool_call_output": {"type": "custom_tool_call", "input": ""},
}
_PAGE = f"order=asc&limit=100&{_IMAGES}"


class Fetcher:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._unfetchable: TTLCache[str, bool] = TTLCache(10_000, _RETRY_SECONDS)

    async def fetch(self, provider: Upstream, turn: Turn, response_id: str) -> Chain | None:
        """The history behind a response, for one request. A failure is not repeated for a while.

        It is never kept under the response's id. Another replica may hold our own record of that, which
        differs from the provider's once compacted, and the two would then never agree on a checkpoint.
        """
        if not turn.policy.record or turn.scope.conversation in self._unfetchable:
            return None
        try:
            items = await asyncio.wait_for(_history(provider, response_id), _FETCH_SECONDS)
        except TimeoutError:
            items = []
        # An earlier request may have had the tool, even if this one cannot.
        is_our_tool = not turn.history.has_own_recall
        ours = without_trace(items, RECALL_OFFER, is_input=True) if is_our_tool else items
        is_cut_short = is_our_tool and ends_in_recall(items)
        lost_calls = _lost_calls(ours, turn.history) if is_cut_short else []
        run = wire.join(map(without_handles if is_our_tool else wire.dumps, ours + lost_calls))
        if not 0 < len(run) <= self._max_bytes:
            self._unfetchable[turn.scope.conversation] = True
            return None
        # The provider's copy cannot serve if it holds what we have taken out.
        return Chain(Link(id=response_id, label=turn.label, is_upstream=len(ours) == len(items)), [run])


def _lost_calls(known: list[Json], delta: History) -> list[Json]:
    """A joined response goes by its first hop's id, and only our lost record led on to the later hops.

    The calls that they made are gone, but the client's results are valid only after a call.
    """
    called = set(map(pair_key, known))
    results = [delta.value(at) for at, kind in enumerate(delta.outline.kinds) if kind == Kind.RESULT]
    return [
        _STAND_INS[type_of(result)] | {"call_id": pair_key(result), "name": "unrecorded_call"}
        for result in results
        if type_of(result) in _STAND_INS and pair_key(result) not in called
    ]


def route_of(response_id: str) -> str:
    return f"/responses/{quote(response_id, safe='').replace('.', '%2E')}"


async def _history(provider: Upstream, response_id: str) -> list[Json]:
    items: list[Json] = []
    while response_id:
        route = route_of(response_id)
        response = await provider.get(route)
        if response.get("status") not in ("completed", "incomplete") or len(items) > _MAX_ITEMS:
            return []
        if response.get("store") is False:  # a background response, which is kept for a few minutes
            return []
        known = {as_text(item.get("id")) for item in items} - {""}
        output = [as_object(item) for item in as_list(response.get("output"))]
        # Some providers list a response's own input, and some the whole chain's.
        if any(as_text(item.get("id")) in known for item in output):
            break
        if (listed := await _input_items(provider, route)) is None:
            return []
        items = [item for item in listed + output if as_text(item.get("id")) not in known] + items
        response_id = as_text(response.get("previous_response_id"))
    return items


async def _input_items(provider: Upstream, route: str) -> list[Json] | None:
    items: list[Json] = []
    after = ""
    while len(items) <= _MAX_ITEMS:
        page = await provider.get(f"{route}/input_items", _PAGE + after)
        if not isinstance(page.get("data"), list):
            break
        items += map(as_object, page["data"])
        if not page.get("has_more") or not page["data"]:
            return items
        after = "&after=" + quote(as_text(items[-1].get("id")), safe="")
    return None
