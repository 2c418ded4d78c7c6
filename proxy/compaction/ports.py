"""What compaction needs from the world, and the request as compaction sees it."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct, field

from proxy.compaction.policy import Hook, Model, Policy
from proxy.compaction.records import Checkpoint, Edit, Mark, Report, Scope, Trail
from proxy.history.outline import History
from proxy.responses.reply import Reply, Usage
from proxy.responses.wire import Json

Feature = Literal[
    "trigger",
    "compact",
    "context_management",
    "additional_tools",
    "function_tools",
    "breakpoints",
    "loose_turns",
]
# Counts so many bytes as in flight, even once the request has gone, until its result is called.
Pin = Callable[[int], Callable[[], None]]
_NO_SETTINGS = Model()


class Provider(Protocol):
    """The upstream, reached with the client's credential."""

    @property
    def url(self) -> str: ...

    @property
    def is_trusted(self) -> bool:
        """Whether the provider is known to accept the credential."""

    def configured_support(self, feature: Feature) -> bool | None: ...

    @property
    def lite_header(self) -> str:
        """The value with which Codex marked the request as being of its "lite" form, if it did."""

    async def call(self, route: str, body: bytes, metadata: Json, seconds: float, lite: str = "") -> Reply:
        """Make a side call. A failure is a Reply with an error."""

    async def listed_windows(self) -> dict[str, int]: ...

    async def accepts_credential(self, model: str) -> bool:
        """Whether the tenant's claim can be trusted, asking the provider if need be."""


class Turn(Struct):
    history: History
    scope: Scope
    model: str
    policy: Policy
    models: Mapping[str, Model]
    provider: Provider
    label: str
    cohort: str
    pin: Pin
    clock: Callable[[], float] = time.time
    tenant_name: str = ""  # from `tenant_header`
    may_recall: bool = False  # nothing about the request rules the tool out
    may_trim: bool = False  # if the provider takes the tool
    is_parting: bool = False  # the client is about to replace its history with a compaction of its own
    refused: tuple[Feature, ...] = ()  # what we had added to the earlier tries that were refused
    was_followed: bool = False  # its history needs no more comparing with that of the newest checkpoint
    has_lost_checkpoint: bool = False  # to an edit that this request is the first to show
    is_guessing: bool = False  # that a vague refusal was an overflow
    unstored: Checkpoint | None = None  # made for this request alone, since no other could match it
    found: "Found | None" = None  # by a look ahead, for its first match
    answer: Sequence[Json] = ()  # the response's output, once there is one

    def settings_of(self, model: str) -> Model:
        return self.models.get(model, _NO_SETTINGS)

    @property
    def comp_hash(self) -> str:
        return self.settings_of(self.model).comp_hash


class Found(Struct):
    """What the store holds along a history, from its longest active checkpoint on."""

    active: list[Checkpoint] = field(default_factory=list)  # one fingerprint's revisions, newest first
    prepared: list[Checkpoint] = field(default_factory=list)
    hidden: list[Checkpoint] = field(default_factory=list)  # hidden steps
    rebuilds: list[Checkpoint] = field(default_factory=list)  # asked for by an operator
    leases: list[str] = field(default_factory=list)  # their holders
    mark: Mark | None = None
    is_overtaken: bool = False  # The conversation has a later mark, which is not along this history.
    beside: bytes | None = None  # the record that was asked for too: empty if absent, None with no answer

    def is_of(self, scope: Scope) -> bool:
        """Whether this conversation has been answered before."""
        return self.mark is not None and self.mark.conversation == scope.conversation


class CheckpointStore(Protocol):
    """No method raises: with the store down, each answers from memory."""

    async def find(self, scope: Scope, prints: bytes, beside: str = "") -> Found: ...

    async def save(self, scope: Scope, checkpoint: Checkpoint, *, active: bool) -> Checkpoint:
        """First write wins. Returns the winner."""

    async def save_hidden(self, scope: Scope, steps: Checkpoint) -> None: ...

    async def lease(self, scope: Scope, fingerprint: bytes, holder: str, seconds: float) -> bool:
        """Take or renew a lease, or with zero seconds release it."""

    def keep_mark(self, scope: Scope, mark: Mark, replacing: Mark | None) -> None: ...

    async def trail(self, scope: Scope) -> Trail | None: ...

    async def keep_trail(self, scope: Scope, trail: Trail, *, for_forks: bool = False) -> None:
        """`for_forks`: under its witness too."""

    async def witnessed_trail(self, scope: Scope, witnesses: list[str]) -> Trail | None:
        """That of the first witness that has one."""

    async def fact(self, name: str) -> bool | None: ...

    def keep_fact(self, name: str, fact: bool, seconds: float) -> None: ...


class Books(Protocol):
    """Logs, metrics and accounts."""

    def started(self, turn: Turn, report: Report) -> None: ...

    def ended(self, turn: Turn, report: Report) -> None:
        """With any status but `completed`, which `installed` reports."""

    def installed(self, turn: Turn, checkpoint: Checkpoint, base: Checkpoint | None) -> None: ...

    def skipped(self, turn: Turn, cause: str) -> None: ...

    def unmatched(self, turn: Turn, edit: Edit) -> None: ...

    def advise(self, advice: str) -> None:
        """Tell the user, once."""

    def never_used(self, team: str, report: Report) -> None: ...

    def side_call(self, turn: Turn, model: str, usage: Usage) -> float:
        """Returns its cost."""

    async def has_spent_cap(self, turn: Turn) -> bool: ...


class HookRunner(Protocol):
    async def __call__(self, hook: Hook, event: Json) -> str:
        """Returns `continue`, `skip` or `stop`. A broken hook continues."""
