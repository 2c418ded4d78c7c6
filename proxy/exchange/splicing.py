"""The bytes that go upstream. Each function makes one of the few changes that the proxy allows itself."""

from proxy.compaction.engine import Plan
from proxy.exchange.chains.resolve import Resolved
from proxy.exchange.modes.negotiation import LEAST_THRESHOLD
from proxy.exchange.steps import Forward
from proxy.responses import wire
from proxy.responses.amend import Amendment
from proxy.responses.body import read_body
from proxy.responses.wire import Json


def as_sent(resolved: Resolved) -> Forward:
    """The client's own bytes, unless they hold an item of ours."""
    return Forward(resolved.history.body.data if resolved.was_opened else None)


def spliced(resolved: Resolved, plan: Plan) -> Forward:
    """The whole history under the plan's checkpoint. For a chained request, that begins a new chain."""
    history, checkpoint = resolved.history, plan.checkpoint
    amendment = Amendment(resolved.previous_id) if resolved.previous_id else None
    if checkpoint:
        runs = history.spliced(checkpoint.replacement, plan.position.covered)
        return Forward(history.body.with_input(runs), amendment)
    return Forward(history.body.data, amendment) if amendment else as_sent(resolved)


def asking_to_compact(resolved: Resolved, limit: int) -> Forward:
    entry = {"type": "compaction", "compact_threshold": max(LEAST_THRESHOLD, limit)}
    return Forward(resolved.history.body.edited({"context_management": wire.dumps([entry])}))


def managed_by_us(step: Forward, resolved: Resolved, item: Json | None) -> Forward:
    """Without the client's `context_management`, and with our item, if any, first in the reply."""
    body = read_body(step.body) if step.body else resolved.sent
    previous_id = step.amendment.previous_id if step.amendment else ""
    amendment = Amendment(previous_id, item) if item else step.amendment
    return Forward(body.edited({"context_management": None}), amendment)
