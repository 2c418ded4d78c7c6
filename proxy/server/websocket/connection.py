"""What the lanes of one WebSocket share: both sockets, the histories and the steering."""

import contextlib

import msgspec
from aiohttp import WSMsgType

from proxy.accounting.books import Books
from proxy.background import Tasks
from proxy.exchange.admission import Ticket
from proxy.exchange.visit import Visit
from proxy.responses import wire
from proxy.responses.errors import Refusal
from proxy.responses.wire import Json
from proxy.server.lifecycle import Lifecycle
from proxy.server.outbound import UpstreamSocket
from proxy.server.upstream import CallersUpstream
from proxy.server.websocket.outlet import ClientSocket, Outlet
from proxy.server.websocket.steering import Steering
from proxy.store.links import LocalLinks


class Connection:
    def __init__(
        self,
        provider: CallersUpstream,
        ticket: Ticket,
        client: ClientSocket,
        outlet: Outlet,
        upstream: UpstreamSocket,
        lifecycle: Lifecycle,
        books: Books,
        tasks: Tasks,
        max_history_bytes: int,
    ) -> None:
        self.provider, self.caller, self.ticket = provider, provider.caller, ticket
        self.client, self.outlet, self.upstream, self.lifecycle = client, outlet, upstream, lifecycle
        self.links = LocalLinks(max_history_bytes)
        self.steering = Steering()
        self.other_frames = 0  # how many the client has sent that were no request
        self._books, self._tasks = books, tasks
        self._counted_bytes = self._at_work = 0

    def new_visit(self) -> Visit:
        return Visit(self._books, "websocket", self.lifecycle.config.policy.team, "responses")

    def count_links(self) -> None:
        self.ticket.adjust(self.links.size - self._counted_bytes)
        self._counted_bytes = self.links.size

    def work_began(self) -> None:
        self._at_work += 1
        self.wake()

    def work_ended(self) -> None:
        self._at_work -= 1
        if not self._at_work and self._counted_bytes:
            self.ticket.offer(self._counted_bytes, self._forget_histories)

    def wake(self) -> None:
        self.ticket.withdraw_offer()

    def _forget_histories(self) -> None:
        """The provider still has them. At the limit, the client is asked to send its history again."""
        for name, link in self.links.items():
            if link.is_upstream:
                self.links[name] = msgspec.structs.replace(
                    link, has_content=False, leading=None, input=b"", output=b""
                )
        self.count_links()

    async def to_upstream(self, data: bytes) -> None:
        await self.upstream.send_frame(data, WSMsgType.TEXT)

    async def send_other(self, data: bytes) -> None:
        self.other_frames += 1
        await self.to_upstream(data)

    async def tell(self, lane: str, event: Json) -> None:
        await self.outlet.send(wire.dumps(event | {"stream_id": lane} if lane else event))

    async def refuse(self, lane: str, refusal: Refusal) -> None:
        await self.tell(lane, {"type": "error", "status": refusal.status, "error": refusal.error})

    def keep_alive(self, lane: str) -> None:
        self._tasks.start(self._keep_alive(lane))

    async def _keep_alive(self, lane: str) -> None:
        # Codex counts only events as signs of life. Other clients may choke on one that they do not know.
        headers = self.caller.received
        is_codex = "codex" in (headers.get("originator", "") + headers.get("User-Agent", "")).lower()
        with contextlib.suppress(ConnectionError):
            await (self.tell(lane, {"type": "keepalive"}) if is_codex else self.client.ping())
