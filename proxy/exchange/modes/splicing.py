"""The bytes that go upstream. Each function makes one of the few changes that the proxy allows itself."""

from proxy.compaction.keep import declaring
from proxy.compaction.when.plan import Plan
from proxy.exchange.chains.resolve import Resolved
from proxy.exchange.negotiation import LEAST_THRESHOLD
from proxy.responses import wire
from proxy.responses.body import Body, read_body


def as_sent(resolved: Resolved) -> bytes | None:
    """The client's own bytes, unless they hold an item of ours."""
    return resolved.history.body.data if resolved.was_opened else None


def spliced(resolved: Resolved, plan: Plan, hops: bytes = b"") -> bytes | None:
    """The whole history under the plan's checkpoint. For a chained request, that begins a new chain."""
    body, position = resolved.history.body, plan.position
    if not position.checkpoint and not hops:
        return body.data if resolved.previous_id else as_sent(resolved)
    runs: list[wire.Bytes] = [body.run(0, resolved.history.outline.leading)]
    runs += declaring.declared(position.checkpoint, position.offer) if position.checkpoint else ()
    start = position.covered
    for hidden in position.hidden:
        runs += (body.run(start, hidden.start), hidden.steps.replacement)
        start = hidden.end
    runs += (body.run(start), hops)
    if tools := _tools(body, plan):
        return body.edited({"input": b"[%s]" % wire.join(runs), "tools": tools})
    return body.with_input(runs)


def continued(resolved: Resolved, plan: Plan) -> bytes | None:
    """On the provider's copy of a chain, which inherits items but no `tools`."""
    return resolved.sent.edited({"tools": tools}) if (tools := _tools(resolved.sent, plan)) else None


def _tools(body: Body, plan: Plan) -> bytes:
    checkpoint, offer = plan.checkpoint, plan.position.offer
    is_top_level = offer and offer.form != "additional_tools"
    return declaring.as_tools(body, checkpoint.declaration) if checkpoint and is_top_level else b""


def after_last_hop(body: Body, response_id: str, items: bytes) -> bytes:
    """For a chain that only the provider holds, and that a joined response is part of."""
    return body.edited({"previous_response_id": wire.dumps(response_id), "input": b"[%s]" % items})


def asking_to_compact(resolved: Resolved, limit: int) -> bytes:
    entry = {"type": "compaction", "compact_threshold": max(LEAST_THRESHOLD, limit)}
    return resolved.history.body.edited({"context_management": wire.dumps([entry])})


def not_asking_to_compact(resolved: Resolved, body: bytes | None) -> bytes:
    return (read_body(body) if body else resolved.sent).edited({"context_management": None})
