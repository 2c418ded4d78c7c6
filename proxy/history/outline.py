"""A request's history in outline: a few bytes an item, extended as the history grows."""

import math
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

import msgspec
from blake3 import blake3
from msgspec import Struct

from proxy.history import fingerprint
from proxy.history.fingerprint import SIZE
from proxy.history.item import Item
from proxy.history.sampling import sampled_sizes
from proxy.history.tokens import Size, measure_item
from proxy.history.traits import traits_of
from proxy.responses import wire
from proxy.responses.body import Body
from proxy.responses.items import RECALL_TOOL, Kind, classify, is_media, names_recall, type_of
from proxy.responses.wire import Json

_RESULT = Kind.RESULT
_TRIGGER = bytes([Kind.TRIGGER])
_KINDS = {int(kind): kind for kind in Kind}
_START = bytes(SIZE)
_UNCOUNTED = array("I", [0])
_RECALL_TOOL = RECALL_TOOL.encode()
_CONTEXT_FIELDS = ("instructions", "tools", "text")
_SAMPLED = (int(Kind.CALL), int(Kind.RESULT))
_SAMPLED_FROM_BYTES = 2 << 20
_LEAST_ATTACHMENT_BYTES = 4096
# The newest items, up to either of these, are likely to stay in view and so are counted exactly.
_NEWEST_BYTES, _NEWEST_ITEMS = 256 << 10, 100


class Outline(Struct, frozen=True):
    key: bytes
    kinds: bytes = b""
    prints: bytes = b""  # the fingerprint after each item that follows the leading context
    leading: int = 0  # how many items are leading context
    leading_digest: bytes = b""
    last_opaque: int = -1  # the newest item that may cost more tokens than it has bytes
    has_own_recall: bool = False  # an item declares a tool with the name of ours
    has_tools: bool = False  # an item declares any
    # Filled in as items of plain text are counted, so that a later request need not. 0 is unknown.
    tokens: "array[int]" = msgspec.field(default_factory=lambda: array("I"))
    traits: "array[int]" = msgspec.field(default_factory=lambda: array("I"))  # two for each result

    def extended(self, body: Body, wrappers: tuple[str, ...]) -> "Outline":
        """The outline of `body`, whose first items are the ones outlined here."""
        kinds, prints, traits = bytearray(), bytearray(), array("I")
        leading, leading_digest, last_opaque = self.leading, self.leading_digest, self.last_opaque
        state = self.prints[-SIZE:] or _START
        has_own_recall, has_tools = self.has_own_recall, self.has_tools
        for index, raw in enumerate(body.items(len(self.kinds)), len(self.kinds)):
            value = wire.loads(raw)
            item = value if isinstance(value, dict) else {}
            kind = classify(item, wrappers)
            kinds.append(kind)
            if kind is _RESULT:
                traits.extend(traits_of(item))
            if _is_opaque(item):
                last_opaque = index
            if tools := item.get("tools"):
                has_own_recall, has_tools = has_own_recall or names_recall(tools), True
            if index == leading and kind is Kind.CONTEXT:
                leading += 1
                leading_digest = fingerprint.extend(self.key, leading_digest, value)
                continue
            if item.get("type") != "reasoning":
                state = fingerprint.extend(self.key, state, value)
            prints += state
        return Outline(
            self.key,
            self.kinds + kinds,
            self.prints + prints,
            leading,
            leading_digest,
            last_opaque,
            has_own_recall,
            has_tools,
            self.tokens + _UNCOUNTED * len(kinds),
            self.traits + traits,
        )


def _is_opaque(item: Json) -> bool:
    content = item.get("content") or item.get("output")
    if content is None or isinstance(content, str):
        return type_of(item) == "item_reference"
    parts = content if isinstance(content, list) else [content]
    return type_of(item) == "item_reference" or any(map(is_media, parts))


@dataclass(slots=True)
class History:
    body: Body
    outline: Outline
    _sizes: dict[int, Size] = field(default_factory=dict, init=False, compare=False)
    _context: tuple[int, bytes] | None = field(default=None, init=False, compare=False)
    _sampled_from: float = field(default=math.inf, init=False, compare=False)

    def __len__(self) -> int:
        return len(self.outline.kinds)

    @property
    def family(self) -> bytes:
        """The fingerprint of the opening item, shared by every branch of a conversation."""
        prints, at = self.outline.prints, 0
        while prints.startswith(_START, at):
            at += SIZE
        return prints[at : at + SIZE]

    @property
    def asks_for_compaction(self) -> bool:
        return self.outline.kinds.endswith(_TRIGGER)

    @property
    def has_own_recall(self) -> bool:
        """The client, which may be another proxy like this one, has a tool with the name of ours."""
        is_named = self.body.data.find(_RECALL_TOOL, *self.body.fields.get("tools", (0, 0))) >= 0
        return self.outline.has_own_recall or (is_named and names_recall(self.body.get("tools")))

    @property
    def has_tools(self) -> bool:
        return (
            self.outline.has_tools or self.body.data.find(b"{", *self.body.fields.get("tools", (0, 0))) >= 0
        )

    def fingerprint(self, count: int) -> bytes:
        """Of the first `count` items, which must reach past the leading context."""
        end = (count - self.outline.leading) * SIZE
        return self.outline.prints[end - SIZE : end]

    def count_at(self, wanted: bytes) -> int:
        """How many items a fingerprint covers here, or 0. Reasoning after them is not covered."""
        prints = self.outline.prints
        at = prints.rfind(wanted) if wanted else -1
        while at >= SIZE and prints.startswith(wanted, at - SIZE):
            at -= SIZE
        return 0 if at < 0 else self.outline.leading + at // SIZE + 1

    def value(self, index: int) -> Json:
        return wire.as_object(wire.loads(self.body.item(index)))

    def item(self, index: int) -> Item:
        return Item.known(self.body.item(index), _KINDS[self.outline.kinds[index]], self.size(index))

    def items(self, first: int, last: int) -> list[Item]:
        kinds, sizes = self.outline.kinds, self._sizes
        return [
            Item.known(raw, _KINDS[kinds[index]], sizes.get(index) or self.size(index))
            for index, raw in enumerate(self.body.items(first, last), first)
        ]

    def size(self, index: int) -> Size:
        """Tokenizes an item once, for the count of a request, its compaction and those that follow."""
        if index not in self._sizes:
            known = self.outline.tokens[index]
            size = self._sizes[index] = Size(known) if known else measure_item(self.value(index))
            if not (size.hidden or size.unmeasured):
                self.outline.tokens[index] = size.tokens
        return self._sizes[index]

    def sample_sizes(self, start: int) -> None:
        """If very much from `start` on is to be counted, size its old calls and results from samples."""
        if start >= self._sampled_from or len(self.body.run(start)) < _SAMPLED_FROM_BYTES:
            return
        self._sampled_from = start
        ends, kinds, sizes, last_opaque = (
            self.body.ends,
            self.outline.kinds,
            self._sizes,
            self.outline.last_opaque,
        )
        lengths = {
            index: ends[index] - ends[index - 1]
            for index in range(max(1, start), len(ends))
            if kinds[index] in _SAMPLED
        }
        for index in range(max(1, start), last_opaque + 1):  # An attachment's bytes are not tokenized.
            if lengths.get(index, 0) > _LEAST_ATTACHMENT_BYTES and _is_opaque(self.value(index)):
                del lengths[index]
        from_the_end = [0, *accumulate(reversed(lengths.values()))]
        if from_the_end[-1] < _SAMPLED_FROM_BYTES:
            return
        old = list(lengths)[: -min(bisect_left(from_the_end, _NEWEST_BYTES), _NEWEST_ITEMS)]
        for kind in _SAMPLED:
            unsized = {index: lengths[index] for index in old if kinds[index] == kind and index not in sizes}
            sizes.update(sampled_sizes(unsized, self.value, last_opaque))

    def context_bytes(self) -> int:
        return (self._context or self._read_context())[0]

    def context_digest(self) -> bytes:
        return (self._context or self._read_context())[1]

    def _read_context(self) -> tuple[int, bytes]:
        fields, digest = self.context_fields(), blake3(self.outline.leading_digest)
        for raw in fields:
            digest.update(raw)
        self._context = sum(map(len, fields)) + len(self.body.run(0, self.outline.leading)), digest.digest(8)
        return self._context

    def context_fields(self) -> list[memoryview]:
        return [self.body.raw(name) for name in _CONTEXT_FIELDS if name in self.body.fields]
