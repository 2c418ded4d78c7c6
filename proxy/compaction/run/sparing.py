"""A summary that is made for economy leaves the agent's recent calls as they are."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from proxy.compaction.keep.draft import Draft
from proxy.compaction.keep.scene import Scene
from proxy.compaction.keep.trimming import start_of_recent
from proxy.compaction.strategies.side_calls import Compaction, Failed


async def sparing_recent_calls(
    compaction: Compaction, care: float, ask: Callable[[], Awaitable[Draft]]
) -> Draft:
    """The strategy sees the history as it was before those calls. Raises Failed."""
    whole = compaction.scene
    compaction.scene = older = await asyncio.to_thread(_older, compaction, care)
    try:
        if not older.past:
            raise Failed("every call is a recent one")
        draft = await ask()
    finally:
        compaction.scene = whole
    return replace(draft, items=draft.items + whole.past[len(older.past) :], fresh=whole.fresh)


def _older(compaction: Compaction, care: float) -> Scene:
    scene = compaction.scene
    past = scene.past[: start_of_recent(scene.past + scene.fresh, care)]
    return replace(scene, past=past, fresh=[], spare=compaction.turn.policy.user_message_tokens)
