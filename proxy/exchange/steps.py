"""What the request path tells a transport to do, and what a transport tells it back."""

import math
from dataclasses import dataclass
from typing import Protocol

from proxy.responses.amend import Amendment
from proxy.responses.reply import Reply
from proxy.responses.wire import Json

WHOLE_REPLY = math.inf
MAX_HELD_BYTES = 32 << 20


@dataclass(slots=True)
class Forward:
    body: bytes | None = None  # None: the client's own bytes
    amendment: Amendment | None = None
    hold: float = 0  # how long opening events may wait, in case the request has to be sent again


@dataclass(slots=True, frozen=True)
class Answer:
    """The proxy answers by itself."""

    response: Json
    is_stream: bool


Step = Forward | Answer


class Observer(Protocol):
    async def recover(self, reply: Reply) -> Step | None:
        """Given a whole reply of which the client has seen nothing. None lets it through. Raises Refusal."""

    async def finish(self, reply: Reply) -> None:
        """Called once, before the client sees the reply's end, so that its next request finds it recorded."""

    def reply_headers(self, status: int) -> dict[str, str]: ...
