"""Reads request bodies, and remembers each live branch so that only new bytes are parsed.

The memo is a bounded cache that holds no content. Losing it costs time and changes no result.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from blake3 import blake3

from proxy.background import offload
from proxy.history import fingerprint
from proxy.history.outline import History, Outline
from proxy.responses.body import Prefix, read_body
from proxy.responses.wire import Unreadable

_INLINE_HASH_BYTES = 8 << 20
_INLINE_PARSE_BYTES = 128 << 10
_SAMPLE_BYTES = 256
_BRANCHES_PER_LANDMARK = 4

# A body's landmark is a sample of its bytes at a round offset near its end. A longer body
# that extends it has the same bytes there, so it finds the branch without being parsed.
_Landmark = tuple[bytes, str, int, int]


@dataclass(slots=True, frozen=True, eq=False)
class _Branch:
    landmark: _Landmark
    digest: bytes
    prefix: Prefix
    outline: Outline

    @property
    def length(self) -> int:
        return self.prefix.ends[-1]

    @property
    def memory(self) -> int:
        return 1200 + 25 * len(self.prefix.ends) + 200 * len(self.prefix.fields)


class Memo:
    def __init__(self, max_bytes: int, wrappers: tuple[str, ...]) -> None:
        self.wrappers = wrappers
        self._room = max_bytes
        self._branches: OrderedDict[_Landmark, list[_Branch]] = OrderedDict()

    async def read(self, data: bytes, tenant_key: bytes, hint: str = "") -> History:
        """`hint` only keeps look-alike conversations apart. Raises Unreadable."""
        candidates = self._candidates(data, tenant_key, hint)
        known, hasher = await offload(len(data) > _INLINE_HASH_BYTES, _verify, data, candidates)
        new_bytes = len(data) - (known.length if known else 0)
        history = await offload(new_bytes > _INLINE_PARSE_BYTES, self._parse, data, tenant_key, known, hasher)
        # A chained request holds only a delta, which no later body extends.
        is_whole = history.body.ends and not history.body.text("previous_response_id")
        if is_whole and (offset := _round_down(history.body.ends[-1])):
            if known:
                self._forget(known)
            landmark = _landmark(data, offset, tenant_key, hint)
            self._remember(_Branch(landmark, hasher.digest(), history.body.prefix(), history.outline))
        return history

    def _parse(self, data: bytes, tenant_key: bytes, known: _Branch | None, hasher: blake3) -> History:
        body = read_body(data, known.prefix if known else None)
        key = fingerprint.seed(tenant_key, body.text("safety_identifier") or body.text("user"))
        outline = known.outline if known and known.outline.key == key else Outline(key)
        if body.ends:
            hasher.update(memoryview(data)[known.length if known else 0 : body.ends[-1]])
        try:
            return History(body, outline.extended(body, self.wrappers))
        except RecursionError:
            raise Unreadable("nested too deeply") from None

    def _candidates(self, data: bytes, tenant_key: bytes, hint: str) -> list[_Branch]:
        for offset in _offsets(len(data)):
            branches = self._branches.get(_landmark(data, offset, tenant_key, hint), ())
            # Only a closing brace shows that the item cannot go on, as a number could.
            if fitting := [b for b in branches if data[b.length - 1 : b.length] == b"}"]:
                return sorted(fitting, key=lambda branch: -branch.length)
        return []

    def _remember(self, branch: _Branch) -> None:
        branches = self._branches.setdefault(branch.landmark, [])
        branches.append(branch)
        self._branches.move_to_end(branch.landmark)
        self._room -= branch.memory
        if len(branches) > _BRANCHES_PER_LANDMARK:
            self._forget(branches[0])
        while self._room < 0 and self._branches:
            self._forget(next(iter(self._branches.values()))[0])

    def _forget(self, branch: _Branch) -> None:
        branches = self._branches.get(branch.landmark, [])
        if branch in branches:
            branches.remove(branch)
            self._room += branch.memory
            if not branches:
                del self._branches[branch.landmark]


def _verify(data: bytes, candidates: list[_Branch]) -> tuple[_Branch | None, blake3]:
    for branch in candidates:
        hasher = blake3(memoryview(data)[: branch.length])
        if hasher.digest() == branch.digest:
            return branch, hasher
    return None, blake3()


def _landmark(data: bytes, offset: int, tenant_key: bytes, hint: str) -> _Landmark:
    return tenant_key, hint, offset, hash(data[offset - _SAMPLE_BYTES : offset])


def _round_down(offset: int) -> int:
    # The spacing grows with the offset, so a search takes at most 64 steps for each doubling.
    return offset & -max(_SAMPLE_BYTES, 1 << max(0, offset.bit_length() - 7))


def _offsets(length: int) -> Iterator[int]:
    while length > 0 and (length := _round_down(length)):
        yield length
        length -= 1
