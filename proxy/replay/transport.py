"""A transport with no sockets: a simulated provider gives the recorded output, and no client reads it."""

from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from proxy.exchange.ports import Head
from proxy.replay.provider import SimulatedProvider
from proxy.responses import wire
from proxy.responses.amend import written_response
from proxy.responses.body import Body, read_body
from proxy.responses.errors import Refusal
from proxy.responses.reply import Reply, Usage
from proxy.responses.wire import Json

T = TypeVar("T")


@dataclass(slots=True)
class _Document:
    data: bytes
    head: Head = Head()  # noqa: RUF009 (it is frozen)
    has_ended: bool = True

    def ready(self) -> bytes:
        return self.data

    async def read(self) -> bytes:
        return b""

    def is_ended_by(self, reply: Reply) -> bool:
        return True

    def close(self, reply: Reply) -> None:
        pass


class ReplayTransport:
    usage: Usage  # of the last try

    def __init__(self, provider: SimulatedProvider, request: Body, output: list[Json], tokens: int) -> None:
        self._provider, self._request, self._output, self._tokens = provider, request, output, tokens
        self.sent = request

    async def send(self, body: bytes | None) -> _Document:
        self.sent = self._request if body is None else read_body(body)
        self.usage = self._provider.usage(self.sent, self._tokens)
        return _Document(wire.dumps(written_response(self.sent.text("model"), self._output, self.usage, "")))

    async def open(self, headers: dict[str, str], *, is_edited: bool) -> None:
        pass

    async def write(self, pieces: list[bytes], *, is_last: bool) -> None:
        pass

    async def break_off(self, refusal: Refusal) -> None:
        raise refusal

    async def answer(self, response: Json, headers: dict[str, str], *, is_stream: bool) -> None:
        pass

    def patiently(self, work: Awaitable[T]) -> Awaitable[T]:
        return work
