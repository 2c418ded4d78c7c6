"""Puts the recall tool's declaration in its place."""

from proxy.compaction.records import Checkpoint
from proxy.compaction.when.offer import Offer
from proxy.history.item import Item
from proxy.recall.tool import DECLARATION
from proxy.responses import wire
from proxy.responses.body import Body
from proxy.responses.items import Kind


def declaration_after(base: Checkpoint | None) -> bytes:
    """A later release may word it otherwise, which must not cost a conversation its cache."""
    return (base and base.declaration) or wire.dumps(DECLARATION)


def as_item(declaration: bytes) -> bytes:
    return b'{"type":"additional_tools","role":"developer","tools":[%s]}' % declaration


def as_tools(body: Body, declaration: bytes) -> bytes:
    """The value of top-level `tools`."""
    own = body.raw("tools")
    return b"[%s]" % wire.join([bytes(own[1:-1]).strip() if bytes(own[:1]) == b"[" else b"", declaration])


def place_among(items: list[Item]) -> int:
    """First, unless a provider's compaction item stands there: it may ignore what precedes that."""
    return next((at for at in range(len(items), 0, -1) if items[at - 1].kind is Kind.COMPACTION), 0)


def declared(checkpoint: Checkpoint, offer: Offer | None) -> list[wire.Bytes]:
    """The runs of the replacement as it goes upstream."""
    if not offer or offer.form != "additional_tools":
        return [checkpoint.replacement]
    run, at = memoryview(checkpoint.replacement), checkpoint.declared_at
    return [run[:at], as_item(checkpoint.declaration), run[at + 1 :] if at else run]
