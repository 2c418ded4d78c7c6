"""The provider's own compaction: `remote-v2` by a trigger item, `remote-legacy` by its own route."""

import asyncio
from dataclasses import replace
from functools import partial

from proxy.compaction.keep import shrink
from proxy.compaction.keep.layout import Draft, compose
from proxy.compaction.keep.retention import Wishes, bounded_messages
from proxy.compaction.run.side_calls import Failed, Fields, Job, Unsupported
from proxy.history import cuts
from proxy.history.item import Item, total
from proxy.responses import wire
from proxy.responses.items import Kind, text_of
from proxy.responses.reply import Reply

_MAX_V2_RETRIES = 2
_COMPACT_FIELDS = frozenset(
    {"model", "instructions", "tools", "reasoning", "safety_identifier", "service_tier", "image"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
_MAX_CACHE_KEY_CHARACTERS = 64
_TRAILING_ITEMS = 16


class TooLong(Failed):
    """A provider compacts in one call, so only a summary can fold this history."""


async def by_trigger(job: Job) -> Draft:
    items = [*await asyncio.to_thread(_input, job), Item.of({"type": "compaction_trigger"})]
    retries = min(_MAX_V2_RETRIES, job.turn.policy.retries)
    handoff = await job.ask("/responses", job.streaming_fields(), items, _only_compaction, retries)
    wishes = Wishes(job.turn.policy.remote_message_tokens, remote=True)
    return await asyncio.to_thread(_draft, "remote-v2", job, handoff, wishes)


async def by_route(job: Job) -> Draft:
    body = job.turn.history.body
    fields: Fields = dict.fromkeys(body.fields.keys() - _COMPACT_FIELDS)
    if len(body.text("prompt_cache_key")) > _MAX_CACHE_KEY_CHARACTERS:
        fields["prompt_cache_key"] = None
    items = [item for item in await asyncio.to_thread(_input, job) if item.type != "configuration_update"]
    read = partial(_filtered, job.scene.wrappers)
    returned = await job.ask("/responses/compact", fields, items, read, job.turn.policy.retries)
    return await asyncio.to_thread(_legacy_draft, job, returned)


def _input(job: Job) -> list[Item]:
    """Up to the step that the model has yet to see. Trailing results shrink to make it fit."""
    scene = job.scene
    past = scene.past[: scene.unseen_step]
    room = job.capacity * 98 // 100 - scene.fixed
    older, trailing = past[:-_TRAILING_ITEMS], past[-_TRAILING_ITEMS:]
    past = older + shrink.squeezed(trailing, room - total(older), frozenset({Kind.RESULT}))
    if total(past) > room:
        raise TooLong("the history is too long for the provider to compact")
    return scene.leading + past


def _compactions(items: list[Item]) -> list[Item]:
    found = [item for item in items if item.kind is Kind.COMPACTION]
    if not found:
        raise Unsupported("the provider returned no compaction item")
    if not all(item.value().get("encrypted_content") for item in found):
        raise Failed("the provider's compaction item was empty")
    return found


def _only_compaction(reply: Reply) -> list[Item]:
    found = _compactions([Item.of(item) for item in reply.output])
    if len(found) > 1:
        raise Failed("the provider returned several compaction items")
    return found


def _filtered(wrappers: tuple[str, ...], reply: Reply) -> list[Item]:
    """Messages and the compaction item. Returned context would be stale, and calls may be unpaired."""
    items = [Item.read(wire.dumps(item), wrappers) for item in reply.output]
    messages = [item for item in items if item.type in ("message", "agent_message")]
    return [cuts.without_id(m) for m in messages if m.kind in (Kind.USER, Kind.MODEL)] + _compactions(items)


def _legacy_draft(job: Job, returned: list[Item]) -> Draft:
    handoff = [item for item in returned if item.kind is Kind.COMPACTION]
    draft = _draft("remote-legacy", job, handoff, Wishes(remote=True))
    # The draft already has the live task, in its place and from the client's own bytes.
    ours = {text_of(item.value()) for item in draft.items if item.kind is Kind.USER}
    others = [item for item in returned if item not in handoff and text_of(item.value()) not in ours]
    budget = min(job.turn.policy.remote_message_tokens, job.budgets.target - draft.size)
    return replace(draft, items=[*bounded_messages(dict(enumerate(others)), budget).values(), *draft.items])


def _draft(strategy: str, job: Job, handoff: list[Item], wishes: Wishes) -> Draft:
    draft = compose(strategy, job.scene, job.budgets, handoff, wishes)
    if handoff[-1] not in draft.items:
        raise Failed("the provider's compaction item was too large")
    return draft
