"""A checkpoint without what a request cannot have: the recall tool, or our cache breakpoints."""

import re

import msgspec

from proxy.compaction import prompts
from proxy.compaction.keep import breakpoints
from proxy.compaction.keep.declaring import place_among
from proxy.compaction.keep.hidden import origins_of, replacement_of
from proxy.compaction.records import FORMAT, Checkpoint
from proxy.history import cuts
from proxy.history.handles import handles_of
from proxy.history.item import Item, run_of, total
from proxy.history.outline import History
from proxy.responses import wire
from proxy.responses.items import RECALL_TOOL, Kind
from proxy.responses.wire import Json

_OFFER = prompts.RECALL_OFFER.encode()
# By the whole shape of a pointer, or of a line in the list of files: `(#12)` alone may end a commit's title.
_HANDLE = re.compile(
    rb"#(?<=\[#)\d+ (?=set aside: (?:[\d,]+ token|tool output, |an attachment\])|clipped: \d+ characters)"
    rb'|(\\n(?:written|read|named) \\"(?:[^\\]|\\[^n]){1,2000}?\\") \(#\d+\)(?=\\n)'
)


def withdrawn(
    checkpoint: Checkpoint, history: History, wrappers: tuple[str, ...], restores: bool
) -> Checkpoint:
    """Tokenizes. It depends on nothing else, so replicas agree on it without storing it.

    `restores` undoes a trim, which was only safe because its originals could be recalled.
    """
    items = _without_hidden_steps(replacement_of(checkpoint, wrappers))
    if restores and checkpoint.report.strategy == "trim":
        indexes = {handle: index for index, handle in enumerate(handles_of(history))}
        items = [
            _original(item, history, indexes[item.handle]) if item.handle and not item.is_whole else item
            for item in items
        ]
    items = [_without_offer(item) for item in items]
    name = f"{'restored' if restores else 'plain'}-{checkpoint.id}"
    return msgspec.structs.replace(
        checkpoint,
        format=FORMAT,
        report=msgspec.structs.replace(checkpoint.report, id=name),
        replacement=run_of(items),
        replacement_tokens=total(items),
        tokens_saved=checkpoint.tokens_saved + checkpoint.replacement_tokens - total(items),
        origins=origins_of(items),
        declaration=b"",
        declaration_tokens=0,
        has_breakpoints=breakpoints.any_ours(items),
    )


def without_breakpoints(checkpoint: Checkpoint, wrappers: tuple[str, ...]) -> Checkpoint:
    items, tally = breakpoints.removed(replacement_of(checkpoint, wrappers)), checkpoint.tally
    return msgspec.structs.replace(
        checkpoint,
        report=msgspec.structs.replace(checkpoint.report, id=f"bare-{checkpoint.id}"),
        replacement=run_of(items),
        declared_at=len(run_of(items[: place_among(items)])),
        tally=tally and msgspec.structs.replace(tally, has_breakpoint=False),
        has_breakpoints=False,
    )


def without_handles(item: Json) -> bytes:
    """Of a provider's copy of a history, in which a handle would name another item."""
    return _HANDLE.sub(rb"\1", wire.dumps(item))


def _without_hidden_steps(items: list[Item]) -> list[Item]:
    """A model that saw its earlier calls might make another, which would reach the client."""
    calls = {item.key for item in items if item.name == RECALL_TOOL and not item.handle}
    lost = {index for index, item in enumerate(items) if item.key in calls and not item.handle}
    for index in sorted(lost, reverse=True):
        while index and items[index - 1].kind is Kind.REASONING:
            lost.add(index := index - 1)
    return list(cuts.select(items, set(range(len(items))) - lost).values()) if lost else items


def _original(pointer: Item, history: History, index: int) -> Item:
    item = history.item(index)
    item.handle, item.kind = pointer.handle, pointer.kind
    return item if pointer.id else cuts.without_id(item)


def _without_offer(item: Item) -> Item:
    is_ours = item.kind in (Kind.SUMMARY, Kind.NOTICE) or not item.is_whole
    raw = _HANDLE.sub(rb"\1", bytes(item.raw).replace(_OFFER, b"")) if is_ours else item.raw
    if len(raw) == len(item.raw):
        return item
    plain = Item.read(raw)
    plain.handle, plain.is_whole, plain.kind = item.handle, item.is_whole, item.kind
    return plain
