"""Asks for a conversation to be summarized afresh. Only its next request has the originals and a key."""

from proxy.compaction.records import RECALL_FORMAT, Checkpoint, Report, Scope
from proxy.compaction.run.finalize import new_id
from proxy.responses.errors import Refusal
from proxy.store.store import Store


async def ask_for_rebuild(store: Store, account_id: str) -> None:
    """Raises Refusal or Unavailable."""
    newest = {event.family: event for event in await store.accounts.events(account_id) if event.fingerprint}
    in_force: dict[tuple[str, bytes], tuple[Scope, Checkpoint]] = {}
    for family, event in newest.items():
        scope = Scope(account_id.partition("-")[0], family, account_id)
        trail = await store.checkpoints.trail(scope)  # The checkpoint may have moved since.
        for prints in (event.fingerprint, *([trail.prints] if trail else [])):
            for checkpoint in (await store.checkpoints.find(scope, prints)).active[:1]:
                in_force[checkpoint.id, checkpoint.fingerprint] = scope, checkpoint
    if not in_force:
        raise Refusal(409, "nothing_to_rebuild", "This conversation has no checkpoint of its own.")
    for scope, checkpoint in in_force.values():
        await store.checkpoints.save_rebuild(scope, _request_beside(checkpoint))


def _request_beside(checkpoint: Checkpoint) -> Checkpoint:
    """Stored at the same fingerprint, so that a request finds it with no further look at the store."""
    return Checkpoint(
        format=RECALL_FORMAT,
        fingerprint=checkpoint.fingerprint,
        covered=checkpoint.covered,
        revision=0,
        base_id=checkpoint.id,
        replacement=b"",
        replacement_tokens=0,
        tokens_saved=0,
        comp_hash="",
        report=Report(id=new_id(), model="", trigger="", reason="", phase="", strategy=""),
        asks_rebuild=True,
    )
