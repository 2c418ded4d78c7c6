"""The items of a request as they go upstream, each with its handle in the client's history."""

from itertools import chain, repeat

from msgspec.structs import replace

from proxy.compaction.records import Checkpoint
from proxy.compaction.when.measure import Hidden
from proxy.history.handles import handles_of
from proxy.history.item import Item
from proxy.history.outline import History
from proxy.responses import wire
from proxy.responses.items import Kind


def replacement_of(
    checkpoint: Checkpoint, wrappers: tuple[str, ...], history: History | None = None
) -> list[Item]:
    """Most of what is in view is still the client's own, which `history` may have counted before."""
    handles, items = handles_of(history) if history else [], []
    indexes = {handle: index for index, handle in enumerate(handles) if handle}
    origins = chain(checkpoint.origins, repeat(0))  # Format 1 may have none.
    for raw, origin in zip(wire.split(checkpoint.replacement), origins, strict=False):
        if history and origin in indexes and bytes(history.body.item(indexes[origin])) == raw:
            items.append(item := history.item(indexes[origin]))
        else:
            items.append(item := Item.read(raw, wrappers))
        item.handle, item.is_whole = abs(origin), origin >= 0
    return items


def with_whole_calls(items: list[Item], history: History) -> list[Item]:
    """For reading alone: a call that was shortened has its own bytes again, but not its size."""
    indexes = {handle: index for index, handle in enumerate(handles_of(history)) if handle} if items else {}
    return [
        replace(item, raw=history.body.item(indexes[item.handle]))
        if item.kind is Kind.CALL and not item.is_whole and item.handle in indexes
        else item
        for item in items
    ]


def origins_of(items: list[Item]) -> tuple[int, ...]:
    return tuple(item.handle if item.is_whole else -item.handle for item in items)


def out_of_view(history: History, checkpoint: Checkpoint) -> list[int]:
    """The handles of the items that the checkpoint covers and does not hold whole."""
    covered = handles_of(history)[: history.count_at(checkpoint.fingerprint)]
    return sorted(set(covered) - {0, *checkpoint.origins})


def items_from(
    history: History, start: int, hidden: tuple[Hidden, ...], wrappers: tuple[str, ...]
) -> tuple[list[Item], int]:
    """With hidden steps in their places. Also returns where the last response ends that has any."""
    handles, items, hidden_end = handles_of(history), [], 0

    def clients(first: int, last: int) -> list[Item]:
        read = history.items(first, last)
        for item, handle in zip(read, handles[first:last], strict=True):
            item.handle = handle
        return read

    for response in hidden:
        steps = replacement_of(response.steps, wrappers)
        items += clients(start, response.start) + steps
        start, hidden_end = response.end, len(items)
    return items + clients(start, len(history)), hidden_end
