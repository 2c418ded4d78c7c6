"""A checkpoint, moved onto a history from which the client has only taken output away."""

import msgspec

from proxy.compaction.records import Checkpoint, Trail
from proxy.compaction.when.edits import Comparison
from proxy.history.fingerprint import SIZE
from proxy.history.outline import History
from proxy.responses import wire

_CHARACTERS_PER_TOKEN = 3  # on the low side, so that no saving is overstated


def moved(checkpoint: Checkpoint, trail: Trail, found: Comparison, history: History) -> Checkpoint:
    count = trail.prints.find(checkpoint.fingerprint) // SIZE + 1
    covered = found.indexes[count - 1] + 1
    lost = {handle: weight for handle, weight in found.lost.items() if handle <= count}
    head, rest = (
        checkpoint.replacement[: checkpoint.declared_at],
        checkpoint.replacement[checkpoint.declared_at :],
    )
    # The newest step and message were not settled. What went from them was meant to pass.
    for origin, raw in zip(checkpoint.origins, wire.split(checkpoint.replacement), strict=False):
        if origin in lost and (origin > trail.newest_step or origin == trail.newest_message):
            head, rest = (
                run.replace(raw, history.body.item(found.indexes[origin - 1])) for run in (head, rest)
            )
    gone = 0 if checkpoint.shown else sum(lost.values()) // _CHARACTERS_PER_TOKEN
    return msgspec.structs.replace(
        checkpoint,
        fingerprint=history.fingerprint(covered),
        covered=covered,
        was_moved=True,
        replacement=head + rest,
        declared_at=len(head),
        tokens_saved=checkpoint.tokens_saved - gone,
    )
