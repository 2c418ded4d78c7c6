"""What an agent with no recall pays to read again the lines that it edits, once they are out of view."""

from dataclasses import dataclass, field

from proxy.accounting.bill import Sawtooth
from proxy.accounting.prices import cost
from proxy.compaction.policy import Prices
from proxy.history.outline import History
from proxy.replay.edits import ASKING_TOKENS, Edits, edits_in
from proxy.responses.items import Kind
from proxy.responses.reply import Usage
from proxy.responses.wire import Json


@dataclass(slots=True)
class Rereader:
    """Each time costs one more call, and what was read is paid for on every call until the next cut."""

    _generation: int = 0
    _read: dict[int, int] = field(default_factory=dict)  # tokens, by index in the history

    def charge(
        self, edits: Edits, history: History, generation: int, size: int, prices: Prices | None
    ) -> tuple[bool, float]:
        """Whether this call had to read again, and its extra cost. `size` is that of its input."""
        if generation != self._generation:
            self._generation, self._read = generation, {}
        carried = sum(self._read.values())
        new = {index: history.size(index).tokens for index in edits.to_read if index not in self._read}
        self._read |= new
        extra = Usage(carried, carried)
        if new:
            extra += Usage(size + carried + sum(new.values()), size + carried, output=ASKING_TOKENS)
        return bool(new), cost(prices, extra) if prices else 0


@dataclass(slots=True)
class BaselineView:
    """What a client that compacts by itself sees: the user's messages, and all since it last compacted."""

    compactions: int = 0
    _start: int = 0
    _rereader: Rereader = field(default_factory=Rereader)

    def charge(
        self, history: History, output: list[Json], client: Sawtooth, whole: int, prices: Prices | None
    ) -> tuple[int, float]:
        """How many of this call's edits quote lines out of view, and what reading again costs."""
        if client.compactions(whole) > self.compactions:
            self.compactions, self._start = client.compactions(whole), max(0, len(history) - 1)
        if not self.compactions:
            return 0, 0
        start, body = min(self._start, len(history)), history.body
        kinds = history.outline.kinds
        kept = [body.item(index) for index in range(start) if kinds[index] in (Kind.USER, Kind.CONTEXT)]
        edits = edits_in(output, body, b"".join([*kept, body.run(start)]))
        has_read, dollars = self._rereader.charge(
            edits, history, self.compactions, client.size(whole), prices
        )
        return edits.out_of_view * has_read, dollars
