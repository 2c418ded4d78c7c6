"""A client's own request for compaction, and our answer where the provider has none."""

from proxy.compaction.engine import Plan
from proxy.compaction.ports import Feature
from proxy.history.outline import History
from proxy.responses import wire
from proxy.responses.body import Body
from proxy.responses.errors import ProviderError
from proxy.responses.items import Kind, classify, message, type_of
from proxy.responses.reply import Reply
from proxy.responses.wire import Json, as_count, as_list, as_object
from proxy.server.sealed import Sealed, seal_item
from proxy.store.cipher import Cipher

LEAST_THRESHOLD = 1000


def feature_asked(route: str, history: History) -> Feature | None:
    if route == "compact":
        return "compact"
    if history.asks_for_compaction and type_of(history.value(len(history) - 1)) == "compaction_trigger":
        return "trigger"
    return "context_management" if threshold_asked(history.body) is not None else None


def threshold_asked(body: Body) -> int | None:
    """Zero if the client left it open. None for no request, or one that only a provider can judge."""
    entries = as_list(body.get("context_management"))
    if len(entries) != 1 or as_object(entries[0]).get("type") != "compaction":
        return None
    threshold = entries[0].get("compact_threshold")
    return 0 if threshold is None else threshold if as_count(threshold) >= LEAST_THRESHOLD else None


def ask_provider_to_compact(body: Body, limit: int) -> bytes:
    entry = {"type": "compaction", "compact_threshold": max(LEAST_THRESHOLD, limit)}
    return body.edited({"context_management": wire.dumps([entry])})


def shows_lack(feature: Feature, reply: Reply) -> bool:
    if reply.error:
        return reply.error.may_be_unsupported
    compacted = any(classify(item, ()) is Kind.COMPACTION for item in reply.output)
    return feature != "context_management" and not compacted


def is_plainly_about_the_feature(error: ProviderError) -> bool:
    no_route = error.status in (404, 405, 501) and error.code != "model_not_found"
    return no_route or "compact" in error.message


def compacted_run(history: History, plan: Plan) -> bytes:
    """All that goes upstream after the leading context, less a trigger."""
    end = len(history) - history.asks_for_compaction
    replacement = plan.checkpoint.replacement if plan.checkpoint else b""
    return wire.join([replacement, history.body.run(plan.position.covered, end)])


def output_of(feature: Feature, history: History, run: bytes, cipher: Cipher, label: str) -> list[Json]:
    """In the protocol's shape: our item, and from `/responses/compact` the retained messages before it."""
    if feature == "context_management":
        return [seal_item(cipher, Sealed(b"", run, supersedes=True, label=label))]
    raws = wire.split(run)
    kinds = (classify(wire.load_object(raw), ()) for raw in raws)
    split = next((at for at, kind in enumerate(kinds) if kind not in (Kind.USER, Kind.CONTEXT)), len(raws))
    content = Sealed(wire.join(raws[:split]), wire.join(raws[split:]), supersedes=False, label=label)
    if feature == "trigger":
        return [seal_item(cipher, content)]
    kept = [*map(history.value, range(history.outline.leading)), *map(wire.load_object, raws[:split])]
    return [*map(_in_full, kept), seal_item(cipher, content)]


def _in_full(item: Json) -> Json:
    """Input may be in shorthand. Output may not."""
    if type_of(item) != "message":
        return item
    content = item.get("content")
    return item | (message(item["role"], content) if isinstance(content, str) else {"type": "message"})
