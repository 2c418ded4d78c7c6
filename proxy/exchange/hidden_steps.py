"""The record that keeps a response's hidden steps upstream, on every replica, until the next cut.

It is stored at the request's fingerprint, and not at the response's end as a checkpoint would be. Clients
do not send an output back as they got it, and a summary that is being prepared must stay usable.
"""

from proxy.compaction.records import RECALL_FORMAT, Checkpoint, Report
from proxy.compaction.run.finalize import new_id
from proxy.exchange.chains.resolve import Resolved
from proxy.exchange.steps import Managed
from proxy.history.handles import handles_of
from proxy.history.tokens import measure_item
from proxy.recall.hidden import is_recall, signature_of, without_id
from proxy.recall.hops import Hops, replayable
from proxy.recall.joining import Joiner
from proxy.responses import wire
from proxy.responses.wire import Json, as_text


def run_of_hops(resolved: Resolved, run: tuple[Json, ...]) -> bytes:
    return wire.join(map(wire.dumps, _replayable(resolved, run)))


def hidden_steps(managed: Managed, hops: Hops, joiner: Joiner) -> Checkpoint:
    """Tokenizes, so call it off the event loop."""
    history, stand_in = managed.request.turn.history, joiner.ending.stand_in
    shown = [*joiner.shown, stand_in] if stand_in else joiner.shown
    items = _replayable(managed.request.resolved, hops.run) + ([without_id(stand_in)] if stand_in else [])
    while items and items[-1].get("type") == "reasoning":  # The response was cut short.
        items.pop()
    tokens = _tokens(items)
    return Checkpoint(
        format=RECALL_FORMAT,
        fingerprint=history.fingerprint(len(history)),
        covered=len(history),
        revision=0,
        base_id=managed.plan.position.checkpoint_id,
        replacement=wire.join(map(wire.dumps, items)),
        replacement_tokens=tokens,
        tokens_saved=_tokens(shown) - tokens,
        comp_hash="",
        report=Report(id=new_id(), model="", trigger="", reason="", phase="", strategy="recall"),
        origins=_origins(items, max(handles_of(history))),
        shown=signature_of(shown),
    )


def _replayable(resolved: Resolved, run: tuple[Json, ...]) -> list[Json]:
    return replayable(run, is_stored=resolved.sent.get("store") is not False)


def _tokens(items: list[Json]) -> int:
    return sum(measure_item(item).tokens for item in items)


def _origins(items: list[Json], last_handle: int) -> tuple[int, ...]:
    """What the client was shown will follow its history, and so take the next handles."""
    recalls = {as_text(item.get("call_id")) for item in items if is_recall(item)}
    origins = []
    for item in items:
        has_handle = item.get("type") != "reasoning" and as_text(item.get("call_id") or "-") not in recalls
        last_handle += has_handle
        origins.append(last_handle * has_handle)
    return tuple(origins)
