"""What the request path needs from whatever carries a request: bytes in, and bytes out."""

from collections.abc import Awaitable, Callable
from typing import Literal, Protocol, TypeVar

from msgspec import Struct

from proxy.compaction.ports import Provider
from proxy.responses.errors import ProviderError, Refusal
from proxy.responses.reply import Event, Reply, read_event
from proxy.responses.wire import Json

T = TypeVar("T")
PassOn = Callable[[bytes], bool]  # Gives a piece to the client if it can, and says whether it did.


class Upstream(Provider, Protocol):
    """The calls that the proxy makes for itself, with the caller's credential."""

    def trust(self) -> None:
        """The provider has accepted the credential."""

    async def get(self, route: str, query: str = "") -> Json:
        """The document, or an empty one. The caller sets the time-out."""

    async def delete(self, route: str) -> None: ...

    async def objection(self, model: str) -> ProviderError | None:
        """Why not to trust the credential."""


class Head(Struct, frozen=True):
    status: int = 200
    framing: Literal["body", "frames", "unread"] = "body"  # with frames, each piece is one event
    encoding: str = ""
    retry_after: float = 0
    request_id: str = ""  # the provider's


class Incoming(Protocol):
    """One reply of the provider's, from the moment that it begins."""

    head: Head
    has_ended: bool  # no more will come

    def ready(self) -> bytes:
        """What has already arrived. Raises Refusal."""

    async def read(self, pass_on: PassOn | None = None) -> bytes:
        """The next piece, which may be empty. Raises Refusal.

        Pieces may be offered to `pass_on` as they arrive, which spares waking the reader for each.
        A transport that passes deltas on by itself offers an empty piece, to show that they came.
        """

    def event_of(self, piece: bytes) -> Event:
        """Of a frame that `ready` or `read` has just given."""
        return read_event(piece)

    def waiting_deltas(self) -> list[bytes]:
        """The next pieces, if they have arrived and are known to be deltas."""

    def is_ended_by(self, reply: Reply) -> bool:
        """Whether what has been read is all that there is to say about the response."""

    def close(self, reply: Reply) -> None: ...


class Transport(Protocol):
    """Both ends of one client request. A method raises ConnectionError once the client has gone."""

    async def send(self, body: bytes | None) -> Incoming:
        """To the provider; with None, the client's own bytes. Raises Refusal."""

    async def open(self, headers: dict[str, str], *, is_edited: bool) -> None:
        """Begin the client's reply as the provider's newest one began."""

    async def write(self, pieces: list[bytes], *, is_last: bool) -> None: ...

    def takes_at_once(self, pieces: list[bytes]) -> bool:
        """Whether `write` would return with no wait."""
        return False

    def write_at_once(self, piece: bytes) -> bool:
        """False, with nothing written, if that takes a wait."""
        return False

    async def break_off(self, refusal: Refusal) -> None:
        """End a reply that has begun, so that the client can tell that it is not whole."""

    async def answer(self, response: Json, headers: dict[str, str], *, is_stream: bool) -> None:
        """Give the client a response that the proxy wrote."""

    def patiently(self, work: Awaitable[T]) -> Awaitable[T]:
        """Keep the client from giving up while it waits for the proxy."""
