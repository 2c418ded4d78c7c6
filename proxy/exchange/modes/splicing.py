"""The bytes that go upstream. Each function makes one of the few changes that the proxy allows itself."""

from proxy.compaction.when.plan import Plan
from proxy.exchange.chains.resolve import Resolved
from proxy.exchange.negotiation import LEAST_THRESHOLD
from proxy.responses import wire
from proxy.responses.body import read_body


def as_sent(resolved: Resolved) -> bytes | None:
    """The client's own bytes, unless they hold an item of ours."""
    return resolved.history.body.data if resolved.was_opened else None


def spliced(resolved: Resolved, plan: Plan) -> bytes | None:
    """The whole history under the plan's checkpoint. For a chained request, that begins a new chain."""
    history = resolved.history
    if checkpoint := plan.checkpoint:
        return history.body.with_input(history.spliced(checkpoint.replacement, plan.position.covered))
    return history.body.data if resolved.previous_id else as_sent(resolved)


def asking_to_compact(resolved: Resolved, limit: int) -> bytes:
    entry = {"type": "compaction", "compact_threshold": max(LEAST_THRESHOLD, limit)}
    return resolved.history.body.edited({"context_management": wire.dumps([entry])})


def not_asking_to_compact(resolved: Resolved, body: bytes | None) -> bytes:
    return (read_body(body) if body else resolved.sent).edited({"context_management": None})
