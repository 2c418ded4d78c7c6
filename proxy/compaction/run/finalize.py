"""Turning any strategy's draft into the one kind of checkpoint."""

from collections import Counter

import msgspec
from uuid_utils import uuid7

from proxy.compaction.keep.layout import Draft
from proxy.compaction.keep.scene import Scene
from proxy.compaction.ports import Turn
from proxy.compaction.records import FORMAT, Checkpoint, Report
from proxy.compaction.run.side_calls import Job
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
        prepared=cause.ahead,
        tokens_before=round((scene.fixed + scene.size) * scene.scale),
    )


def checkpoint_from(job: Job, draft: Draft, position: Position) -> Checkpoint:
    scene, report, base = job.scene, job.report, position.checkpoint
    covered = len(job.turn.history) - len(draft.fresh)
    fingerprint = job.turn.history.fingerprint(covered)
    generations = [c.generation for c in position.found.active if c.fingerprint == fingerprint]

    report.strategy = draft.strategy
    report.tokens_after = round((scene.fixed + draft.size) * scene.scale)
    report.context_window = job.limits.window
    report.summary_tokens = draft.summary_tokens
    report.images_retained = sum(item.images for item in draft.items)
    report.kept = dict(kept := _census(draft.items + draft.fresh))
    report.dropped = dict(_census(scene.past + scene.fresh) - kept)
    _set_lineage(job, base)

    # Where the provider counts fewer tokens than we do, its count bounds the saving.
    freed = int((scene.size - draft.size) * min(1.0, scene.scale))
    builds_on_base = base is not None and scene.inherited > 0
    notices = (*(base.notices if base else ()), job.cause.notice) if job.cause.notice else ()
    return Checkpoint(
        format=FORMAT,
        fingerprint=fingerprint,
        covered=covered,
        generation=max(generations, default=-1) + 1,
        base_id=position.checkpoint_id,
        replacement=run_of(draft.items),
        replacement_tokens=total(draft.items),
        tokens_saved=freed + (base.tokens_saved if base and builds_on_base else 0),
        comp_hash=job.turn.comp_hash,
        report=msgspec.structs.replace(report),
        ledger=scene.ledger,
        summary=draft.summary,
        has_ciphertext=any(item.kind is Kind.COMPACTION for item in draft.items),
        notices=notices,
        prefix_tokens=position.prefix_tokens(job.turn.history) if notices else 0,
    )


def _set_lineage(job: Job, base: Checkpoint | None) -> None:
    report = job.report
    if base:
        before = base.report
        report.window, report.window_id = before.window, before.window_id
        report.first_window_id, report.previous_window_id = before.first_window_id, before.previous_window_id
    else:
        report.window, report.previous_window_id = 0, ""
        report.first_window_id = report.window_id = new_id()
    if not job.cause.notice:
        report.window += 1
        report.previous_window_id, report.window_id = report.window_id, new_id()


def _census(items: list[Item]) -> Counter[str]:
    return Counter(item.kind.name.lower() for item in items)
