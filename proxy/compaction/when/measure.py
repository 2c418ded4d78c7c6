"""How large a request is: the provider's last word on its branch, plus the items since."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from proxy.compaction.ports import Found, Turn
from proxy.compaction.records import Checkpoint, Mark
from proxy.compaction.when.offer import Offer
from proxy.compaction.when.rent import calls_in
from proxy.history.outline import History
from proxy.history.tokens import count_field
from proxy.recall.hidden import end_of_response
from proxy.responses.items import Kind
from proxy.responses.wire import as_text

_BYTES_PER_TOKEN = 4
_INPUT = bytes([Kind.USER])  # A request may end in the model's own words, and a response still follows.


@dataclass(slots=True, frozen=True)
class Hidden:
    """A response in which the model recalled. It goes upstream as the provider wrote it."""

    start: int  # the items of the client's history that it stands for
    end: int
    steps: Checkpoint

    @property
    def tokens(self) -> int:
        """Beyond what the client has of it."""
        return -self.steps.tokens_saved


class Position(Struct):
    """Where a request stands among the checkpoints and marks along its history."""

    found: Found
    checkpoint: Checkpoint | None
    covered: int  # items of the client's history that the checkpoint, or else the leading context, takes
    last: Mark | None  # the branch's last accepted request
    mark: Mark | None  # the same, if it was sent under this checkpoint
    marked: int
    offer: Offer | None = None  # if the checkpoint declares the recall tool
    hidden: tuple[Hidden, ...] = ()  # after `covered`, in order
    tries_breakpoints: bool = False  # the checkpoint has ours, and the provider is not known to take them
    takes_loose_turns: bool | None = True  # None: the checkpoint may yet be refused for its order of turns

    @classmethod
    def of(
        cls, turn: Turn, found: Found, checkpoint: Checkpoint | None, offer: Offer | None = None
    ) -> "Position":
        history = turn.history
        covered = history.count_at(checkpoint.fingerprint) if checkpoint else history.outline.leading
        marked = history.count_at(found.mark.fingerprint) if found.mark else 0
        last = found.mark if marked else None
        applies = last and marked >= covered and last.checkpoint_id == (checkpoint.id if checkpoint else "")
        hidden = _hidden_along(history, found.hidden, covered) if offer and found.hidden else ()
        return cls(found, checkpoint, covered, last, last if applies else None, marked, offer, hidden)

    @property
    def is_edited(self) -> bool:
        """The conversation has had a request that this one does not extend."""
        return bool(self.found.mark) and not self.last

    def follows_its_mark(self, history: History) -> bool:
        """No other request can have come between the marked one and this."""
        return bool(self.marked) and calls_in(_INPUT + history.outline.kinds[self.marked :]) <= 1

    @property
    def scale(self) -> float:
        """For an edited history, which no mark measures."""
        return self.found.mark.scale if self.found.mark and not self.last else 1

    @property
    def chain_id(self) -> str:
        """Equal for two requests if the provider's copy of the one can serve the other."""
        return f"{self.checkpoint_id} {self.offer.form}" if self.offer else self.checkpoint_id

    def hidden_tokens(self, since: int = 0) -> int:
        return sum(hidden.tokens for hidden in self.hidden if hidden.start >= since) if self.hidden else 0

    @property
    def checkpoint_id(self) -> str:
        return self.checkpoint.id if self.checkpoint else ""

    @property
    def prepared(self) -> Checkpoint | None:
        """The oldest, so that replicas that see several agree."""
        for checkpoint in reversed(self.found.prepared):
            if checkpoint.base_id == self.checkpoint_id:
                return checkpoint
        return None

    def prefix_tokens(self, history: History) -> int:
        if self.checkpoint and self.checkpoint.notices:
            return self.checkpoint.prefix_tokens
        if self.mark:
            return self.mark.prefill
        context = history.context_bytes() // _BYTES_PER_TOKEN
        return context + (self.checkpoint.replacement_tokens if self.checkpoint else 0)


def in_force(turn: Turn, found: Found) -> Checkpoint | None:
    if turn.unstored:
        return turn.unstored
    for checkpoint in found.active:
        if is_compatible(checkpoint.comp_hash, turn.comp_hash):
            return checkpoint
    return found.active[0] if found.active else None


def id_in_force(turn: Turn, found: Found) -> str:
    return checkpoint.id if (checkpoint := in_force(turn, found)) else ""


def _hidden_along(history: History, stored: list[Checkpoint], covered: int) -> tuple[Hidden, ...]:
    """A request that was sent twice has had two responses, and the history shows which the client kept."""
    by_start: dict[int, Hidden] = {}
    for steps in sorted(stored, key=lambda steps: steps.id):
        start = history.count_at(steps.fingerprint)
        if start >= covered and (end := end_of_response(history, start, steps.shown)):
            by_start[start] = Hidden(start, end, steps)
    chosen: list[Hidden] = []
    for start in sorted(by_start):
        chosen += [by_start[start]] if not chosen or chosen[-1].end <= start else []
    return tuple(chosen)


def is_compatible(one_hash: str, other_hash: str) -> bool:
    return not one_hash or not other_hash or one_hash == other_hash


def upper_bound(history: History, position: Position) -> float:
    """No token is shorter than a byte, so most requests are judged with no tokenizing."""
    mark, checkpoint = position.mark, position.checkpoint
    if history.outline.last_opaque >= (position.marked if mark else position.covered):
        return math.inf
    if mark:
        grown = max(0, history.context_bytes() - mark.context_bytes)
        return (
            mark.tokens
            + grown
            + position.hidden_tokens(position.marked)
            + len(history.body.run(position.marked))
        )
    replaced = checkpoint.replacement_tokens + position.hidden_tokens() if checkpoint else 0
    return history.context_bytes() + replaced + len(history.body.run(position.covered))


def rough_size(history: History, position: Position) -> int:
    """With no tokenizing, for a request that holds nothing opaque since its mark."""
    if mark := position.mark:
        new = len(history.body.run(position.marked)) + history.context_bytes() - mark.context_bytes
        return mark.tokens + position.hidden_tokens(position.marked) + new // _BYTES_PER_TOKEN
    replaced = position.checkpoint.replacement_tokens + position.hidden_tokens() if position.checkpoint else 0
    return replaced + (history.context_bytes() + len(history.body.run(position.covered))) // _BYTES_PER_TOKEN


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
    tokens += position.hidden_tokens(position.marked if mark else 0)
    visible = 0
    unmeasured = has_unknown_reference = False
    history.sample_sizes(position.marked if mark else position.covered)
    kinds, reasoning = history.outline.kinds, Kind.REASONING
    for index in indexes:
        size = history.size(index)
        known = size_of(as_text(history.value(index).get("id"))) if size.unmeasured else None
        tokens += size.tokens + (known or 0)
        visible += size.tokens - size.hidden if kinds[index] != reasoning else 0
        if size.unmeasured and known is None:
            unmeasured = True
            has_unknown_reference |= not size.hidden
    if mark and has_unknown_reference:
        tokens += mark.output_tokens  # New references are to what the last response wrote.
    return Estimate(int(tokens * position.scale), visible, unmeasured)


def _context_growth(history: History, mark: Mark) -> int:
    """Only the length of the old context is known, so the difference is priced like the new one."""
    grown = history.context_bytes() - mark.context_bytes
    if grown <= 0:
        return grown // _BYTES_PER_TOKEN
    leading = sum(history.size(index).tokens for index in range(history.outline.leading))
    return (count_context_fields(history) + leading) * grown // history.context_bytes()


def count_context_fields(history: History) -> int:
    return sum(map(count_field, history.context_fields()))
