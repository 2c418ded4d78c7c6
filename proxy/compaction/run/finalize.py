"""Turning any strategy's draft into the one kind of checkpoint."""

from collections import Counter

import msgspec
from uuid_utils import uuid7

from proxy.compaction.keep import breakpoints
from proxy.compaction.keep.declaring import place_among
from proxy.compaction.keep.hidden import origins_of
from proxy.compaction.keep.layout import Draft
from proxy.compaction.keep.scene import Scene
from proxy.compaction.ports import Turn
from proxy.compaction.records import FORMAT, RECALL_FORMAT, Checkpoint, Report
from proxy.compaction.strategies.side_calls import Compaction
from proxy.compaction.when.measure import Position
from proxy.compaction.when.triggers import Cause
from proxy.history.item import Item, run_of, total
from proxy.responses.items import Kind


def new_id() -> str:
    return str(uuid7())


def first_report(turn: Turn, cause: Cause, scene: Scene) -> Report:
    ends_in_result = bool(scene.past) and scene.past[-1].kind is Kind.RESULT
    phase = "mid-turn" if ends_in_result and not scene.has_new_input else "pre-turn"
    return Report(
        id=new_id(),
        model=turn.model,
        trigger=cause.trigger,
        reason=cause.reason,
        phase="standalone" if cause.trigger == "manual" else phase,
        strategy=turn.policy.strategy,
        why=cause.why,
        prepared=cause.ahead,
        tokens_before=round((scene.fixed + scene.size) * scene.scale),
    )


def checkpoint_from(compaction: Compaction, draft: Draft, position: Position) -> Checkpoint:
    scene, report, base = compaction.scene, compaction.report, position.checkpoint
    covered = len(compaction.turn.history) - len(draft.fresh)
    fingerprint = compaction.turn.history.fingerprint(covered)
    revisions = [c.revision for c in position.found.active if c.fingerprint == fingerprint]

    report.strategy = draft.strategy
    report.tokens_after = round((scene.fixed_after + draft.size) * scene.scale)
    report.context_window = compaction.limits.window
    report.summary_tokens = draft.summary_tokens
    report.images_retained = sum(item.images for item in draft.items)
    report.kept = dict(kept := _census(draft.items + draft.fresh))
    report.dropped = dict(_census(scene.past + scene.fresh) - kept)
    sizes = {item.handle: len(item.raw) for item in scene.past + scene.fresh if item.handle}
    shorter = [
        item for item in draft.items if not item.is_whole and len(item.raw) < sizes.get(item.handle, 0)
    ]
    report.shortened = dict(_census(shorter))
    _set_lineage(compaction, base)

    # Where the provider counts fewer tokens than we do, its count bounds the saving.
    freed = int((scene.fixed + scene.size - scene.fixed_after - draft.size) * min(1.0, scene.scale))
    saved_before = base.tokens_saved - position.hidden_tokens() if base and scene.inherited else 0
    notices = (*(base.notices if base else ()), compaction.cause.notice) if compaction.cause.notice else ()
    return Checkpoint(
        format=RECALL_FORMAT if scene.can_recall else FORMAT,
        fingerprint=fingerprint,
        covered=covered,
        revision=max(revisions, default=-1) + 1,
        base_id=position.checkpoint_id,
        replacement=run_of(draft.items),
        replacement_tokens=total(draft.items) + scene.declaring,
        tokens_saved=freed + saved_before,
        comp_hash=compaction.turn.comp_hash,
        report=msgspec.structs.replace(report),
        ledger=scene.ledger,
        summary=draft.summary,
        has_ciphertext=any(item.kind is Kind.COMPACTION for item in draft.items),
        origins=origins_of(draft.items),
        declaration=scene.declaration,
        declaration_tokens=scene.declaring,
        declared_at=len(run_of(draft.items[: place_among(draft.items)])),
        tally=draft.tally,
        has_breakpoints=breakpoints.any_ours(draft.items),
        notices=notices,
        prefix_tokens=position.prefix_tokens(compaction.turn.history) if notices else 0,
    )


def as_sent_now(prepared: Checkpoint, tokens: int) -> Checkpoint:
    """With the sizes of the request that brings it into force, which has grown since it was made."""
    report = prepared.report
    after = max(report.tokens_after, report.tokens_after + tokens - report.tokens_before)
    grown = msgspec.structs.replace(report, tokens_before=tokens, tokens_after=after)
    return msgspec.structs.replace(prepared, report=grown)


def _set_lineage(compaction: Compaction, base: Checkpoint | None) -> None:
    report = compaction.report
    if base:
        before = base.report
        report.generation, report.generation_id = before.generation, before.generation_id
        report.first_generation_id, report.previous_generation_id = (
            before.first_generation_id,
            before.previous_generation_id,
        )
    else:
        report.generation, report.previous_generation_id = 0, ""
        report.first_generation_id = report.generation_id = new_id()
    report.trims = (base.report.trims if base else 0) + compaction.cause.trims
    if not compaction.cause.notice:
        report.generation += 1
        report.previous_generation_id, report.generation_id = report.generation_id, new_id()


def _census(items: list[Item]) -> Counter[str]:
    return Counter({kind.name.lower(): n for kind, n in Counter([item.kind for item in items]).items()})
