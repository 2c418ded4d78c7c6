"""How large a request is: the provider's last word on its branch, plus the items since."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from proxy.compaction.ports import Found, Turn
from proxy.compaction.records import Checkpoint, Mark
from proxy.history.outline import History
from proxy.history.tokens import count_field
from proxy.responses.wire import as_text

_BYTES_PER_TOKEN = 4


@dataclass(slots=True)
class Position:
    """Where a request stands among the checkpoints and marks along its history."""

    found: Found
    checkpoint: Checkpoint | None
    covered: int  # items of the client's history that the checkpoint, or else the leading context, takes
    last: Mark | None  # the branch's last accepted request
    mark: Mark | None  # the same, if it was sent under this checkpoint
    marked: int

    @classmethod
    def of(cls, turn: Turn, found: Found) -> "Position":
        history = turn.history
        usable = (c for c in found.active if is_compatible(c.comp_hash, turn.comp_hash))
        checkpoint = next(usable, found.active[0]) if found.active else None
        covered = history.count_at(checkpoint.fingerprint) if checkpoint else history.outline.leading
        marked = history.count_at(found.mark.fingerprint) if found.mark else 0
        last = found.mark if marked else None
        applies = last and marked >= covered and last.checkpoint_id == (checkpoint.id if checkpoint else "")
        return cls(found, checkpoint, covered, last, last if applies else None, marked)

    @property
    def checkpoint_id(self) -> str:
        return self.checkpoint.id if self.checkpoint else ""

    @property
    def prepared(self) -> Checkpoint | None:
        """The oldest, so that replicas that see several agree."""
        return next((c for c in reversed(self.found.prepared) if c.base_id == self.checkpoint_id), None)

    def prefix_tokens(self, history: History) -> int:
        if self.checkpoint and self.checkpoint.notices:
            return self.checkpoint.prefix_tokens
        if self.mark:
            return self.mark.prefill
        context = history.context_bytes() // _BYTES_PER_TOKEN
        return context + (self.checkpoint.replacement_tokens if self.checkpoint else 0)


def is_compatible(one_hash: str, other_hash: str) -> bool:
    return not one_hash or not other_hash or one_hash == other_hash


def upper_bound(history: History, position: Position) -> float:
    """No token is shorter than a byte, so most requests are judged with no tokenizing."""
    mark, checkpoint = position.mark, position.checkpoint
    if history.outline.last_opaque >= (position.marked if mark else position.covered):
        return math.inf
    if mark:
        grown = max(0, history.context_bytes() - mark.context_bytes)
        return mark.tokens + grown + len(history.body.run(position.marked))
    replaced = checkpoint.replacement_tokens if checkpoint else 0
    return history.context_bytes() + replaced + len(history.body.run(position.covered))


@dataclass(slots=True, frozen=True)
class Estimate:
    tokens: int
    visible: int = 0  # of the client's items counted here, the text that every provider keeps
    unmeasured: bool = False


def count_request(history: History, position: Position, size_of: Callable[[str], int | None]) -> Estimate:
    """Tokenizes, so call it off the event loop. `size_of` gives the size of a referenced item."""
    mark, checkpoint = position.mark, position.checkpoint
    if mark:
        tokens = max(0, mark.tokens + _context_growth(history, mark))
        indexes = [*range(position.marked, len(history))]
    else:
        tokens = count_context_fields(history) + (checkpoint.replacement_tokens if checkpoint else 0)
        indexes = [*range(history.outline.leading), *range(position.covered, len(history))]
    visible = 0
    unmeasured = has_unknown_reference = False
    for index in indexes:
        item = history.value(index)
        size = history.size(index)
        known = size_of(as_text(item.get("id"))) if size.unmeasured else None
        tokens += size.tokens + (known or 0)
        visible += size.tokens - size.hidden if item.get("type") != "reasoning" else 0
        if size.unmeasured and known is None:
            unmeasured = True
            has_unknown_reference |= not size.hidden
    if mark and has_unknown_reference:
        tokens += mark.output_tokens  # New references are to what the last response wrote.
    return Estimate(tokens, visible, unmeasured)


def _context_growth(history: History, mark: Mark) -> int:
    """Only the length of the old context is known, so the difference is priced like the new one."""
    grown = history.context_bytes() - mark.context_bytes
    if grown <= 0:
        return grown // _BYTES_PER_TOKEN
    leading = sum(history.size(index).tokens for index in range(history.outline.leading))
    return (count_context_fields(history) + leading) * grown // history.context_bytes()


def count_context_fields(history: History) -> int:
    return sum(map(count_field, history.context_fields()))
