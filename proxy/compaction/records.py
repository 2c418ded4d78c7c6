"""What compaction stores. Fields may be added with defaults; any other change needs a new FORMAT.

A `name` is what the store, the API and hooks have always called a field.
"""

from typing import NamedTuple

from msgspec import Struct, field

from proxy.compaction.ledger_record import Ledger as Ledger
from proxy.history.fingerprint import SIZE
from proxy.responses.reply import Usage

FORMAT = 1
# For what relies on the recall tool. A release that does not answer the tool skips these records.
RECALL_FORMAT = 2


class Scope(NamedTuple):
    """Whose records, and of which conversation. Only `tenant` and `family` take part in a match."""

    tenant: str
    family: bytes
    conversation: str


class Report(Struct, kw_only=True):
    """One compaction, as logs, hooks, metrics and the API see it. It holds no content."""

    id: str
    model: str
    trigger: str
    reason: str
    phase: str
    strategy: str
    status: str = "started"
    why: str = ""  # in words, for a cut that was made because it paid
    error: str = ""
    model_fallback: str = ""  # "succeeded" or "failed", if the previous model could not compact
    prepared: bool = False
    started_at: float = 0
    seconds: float = 0
    tokens_before: int = 0
    tokens_after: int = 0
    summary_tokens: int = 0
    images_retained: int = 0
    usage: Usage = Usage()  # of its side calls
    cost: float = 0
    kept: dict[str, int] = {}
    dropped: dict[str, int] = {}
    shortened: dict[str, int] = {}  # of those kept: masked, clipped or set aside by this compaction
    context_window: int = 0
    generation: int = field(default=0, name="window")  # how many compactions the branch has had
    trims: int = 0  # how many of those lost nothing
    generation_id: str = field(default="", name="window_id")
    previous_generation_id: str = field(default="", name="previous_window_id")
    first_generation_id: str = field(default="", name="first_window_id")


class Tally(Struct, frozen=True, kw_only=True, gc=False):
    """What a branch's last cut leaves for the next decision. Calls are counted in the client's history."""

    calls: int = 0  # made before that cut
    edge: int = 0  # the calls before this one have been trimmed
    saved: int = 0  # until that cut, less what the cuts have cost
    set_aside: int = 0  # tokens; this and the next fade with each cut, so that old habits are forgotten
    wanted_back: int = 0
    has_breakpoint: bool = False
    summaries: int = 0
    summarized_at: int = 0  # a call


class Checkpoint(Struct, frozen=True, kw_only=True):
    """A history that begins with the items behind `fingerprint` is sent as `replacement` instead."""

    format: int
    fingerprint: bytes
    covered: int
    revision: int = field(name="generation")  # among the checkpoints at this fingerprint
    base_id: str  # the checkpoint in force when this one was made
    replacement: bytes  # a run of items
    replacement_tokens: int
    tokens_saved: int  # by this and the checkpoints before it
    comp_hash: str
    report: Report
    ledger: Ledger = Ledger()
    summary: str = ""
    has_ciphertext: bool = False
    notices: tuple[str, ...] = ()  # those already inserted in this generation
    prefix_tokens: int = 0  # with notices: what the generation that they continue began with
    ticket: str = ""  # of the write that made it active
    origins: tuple[int, ...] = ()  # each item's handle: negative if it is not whole, and 0 if it has none
    declaration: bytes = b""  # the recall tool, which goes upstream with the replacement
    declaration_tokens: int = 0  # part of `replacement_tokens`
    declared_at: int = 0  # the offset in `replacement` where an item that declares it belongs
    tally: Tally | None = None  # where the branch may be trimmed
    has_breakpoints: bool = False  # of ours
    # Set if this holds hidden steps. It then covers no history, but the response that follows `fingerprint`:
    # for each item that the client was shown, its id and a digest of what it says.
    shown: tuple[tuple[str, bytes], ...] = ()
    was_moved: bool = False  # It was made for a history that has since lost output.
    asks_rebuild: bool = False  # This replaces nothing. It asks for `base_id` to be made again.

    @property
    def id(self) -> str:
        return self.report.id


class ShadowTrims(Struct, frozen=True, gc=False):
    """What trimming would have done to a branch in shadow mode."""

    tally: Tally | None = None
    tokens_saved: int = 0
    rewritten: int | None = None  # by a trim at this request


class Mark(Struct, frozen=True, kw_only=True, gc=False):
    """The newest request that the provider accepted on a branch, and its size."""

    fingerprint: bytes
    count: int
    checkpoint_id: str
    tokens: int
    output_tokens: int
    estimated: bool
    history_tokens: int
    prefill: int  # the size of this generation's first request
    context_bytes: int
    context_digest: bytes
    model: str
    comp_hash: str
    conversation: str = ""
    recorded_as: str = ""  # the response under which this input was recorded
    time: float = 0  # of the reply
    shadow: ShadowTrims | None = None
    scale: float = 1  # the provider's tokens for each of ours, if we had to count the whole request
    has_compacted: bool = False  # its checkpoint was made for it


class Habits(Struct, frozen=True, gc=False):
    """What a client has been seen to change, and so what a checkpoint had better not cover."""

    unsettled: int = 0  # so many of the newest items
    edits_newest_message: bool = False
    appends_to_newest_message: bool = False  # for as long as it is the newest


class Trail(Struct, frozen=True, kw_only=True, gc=False):
    """What a conversation's newest checkpoint covers, with no content. Items are counted by handle."""

    prints: bytes  # one for each item
    results: dict[int, tuple[int, int]]  # of each result, a digest of its call's id, and its weight
    length: int  # of the request that it was made for
    newest_step: int  # the model's last item in that request
    newest_message: int  # the user's
    # Digests of that message's beginnings, and for each whether the rest is a tagged reminder.
    stems: dict[bytes, bool] = {}
    habits: Habits = Habits()
    uncovered: int = 0  # so many of the last items lie past the checkpoint, on the way to hidden steps
    made_at: float = 0  # when its checkpoint was stored
    witness: str = ""  # under which forks find it, or one that leads to the same checkpoints
    displaced: str = ""  # the witness of a later history's trail, whose place this one took

    @property
    def covered(self) -> int:
        return len(self.prints) // SIZE - self.uncovered


class Edit(Struct, frozen=True, gc=False):
    """The first item that keeps a checkpoint from matching."""

    position: int
    kind: str
