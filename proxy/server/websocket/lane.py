"""One lane of a WebSocket: its responses, one after another, each on the common request path."""

import asyncio
import contextlib
import dataclasses
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import WSCloseCode

from proxy import faults
from proxy.exchange.chains.resolve import read_request
from proxy.exchange.exchange import Exchange
from proxy.exchange.steps import MAX_HELD_BYTES, WHOLE_REPLY, Forward, Step
from proxy.exchange.visit import Visit
from proxy.history.outline import History
from proxy.responses import wire
from proxy.responses.amend import Amendment, events_of
from proxy.responses.body import read_body
from proxy.responses.errors import Refusal
from proxy.responses.reply import Reply
from proxy.responses.wire import as_text
from proxy.server.websocket.connection import Connection
from proxy.server.websocket.inbox import Frame, Inbox

_MAX_WAITING_FRAMES = 1024
_SUCCESSOR_SECONDS = 5
# A client that begins anew rarely goes back, so beyond this its earlier chains are let go.
_ABANDONED_CHAIN_BYTES = 4 << 20


@dataclasses.dataclass(slots=True, frozen=True)
class Request:
    sent: History
    previous_id: str


class Lane:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name
        self.inbox = Inbox()
        self._waiting: deque[Request | bytes] = deque()  # requests, and other frames that came behind them
        self._settings = b""  # of the last request, which a successor inherits
        self._response_ids: list[str] = []
        self._last_id = self._abandoned_id = ""
        self._other_frames = 0  # the connection's count when the request in flight was sent
        self._unseen_inputs = 0  # its count when the last response ended
        self.visit: Visit | None = None
        self.is_in_flight = False
        self.task = asyncio.create_task(self._work())

    @property
    def is_busy(self) -> bool:
        return bool(self.visit or self.inbox.frames)

    @property
    def is_answered(self) -> bool:
        return bool(self.inbox.frames or (self.visit and self.visit.answered_at))

    def enqueue(self, request: Request) -> None:
        """Raises Refusal."""
        if len(self._waiting) >= _MAX_WAITING_FRAMES:
            raise Refusal(503, "proxy_overloaded", "Too many requests are waiting on this stream.")
        self._connection.ticket.take(len(request.sent.body.data))
        self._waiting.append(request)
        self.inbox.wake()

    async def send_in_order(self, data: bytes) -> None:
        """Raises Refusal."""
        if (self.visit or self._waiting) and not self.is_in_flight:
            self._connection.ticket.take(len(data))
            self._waiting.append(data)
        else:
            await self._connection.send_other(data)

    async def _work(self) -> None:
        try:
            while True:
                await self._next()
        except ConnectionError:
            pass  # The session sees the same, and ends.
        except Exception as error:
            faults.survived("request", error)
            await self._connection.client.close(code=WSCloseCode.INTERNAL_ERROR)

    async def _next(self) -> None:
        await self._send_other_frames()
        steering, request, until = self._connection.steering, next(iter(self._waiting), None), None
        # A proxy that is stopping begins nothing new. The client sends it again on its next connection.
        if isinstance(request, Request) and not (
            self.inbox.frames or self._connection.service.stopping.is_set()
        ):
            if request.previous_id == self._last_id or not steering.expects_successor(self._last_id):
                self._waiting.popleft()
                await self._respond(request)
                return self._connection.ticket.adjust(-len(request.sent.body.data))
            # The provider is about to begin a response by itself, which must not be taken for this one's.
            until = asyncio.get_running_loop().time() + _SUCCESSOR_SECONDS
        if frame := await self._receive(until):
            if not await self._follow_successor(frame):
                await self._connection.to_client(frame[1])
        elif until and until <= asyncio.get_running_loop().time():
            steering.applied(self._last_id)

    async def _send_other_frames(self) -> None:
        while self._waiting and isinstance(data := self._waiting[0], bytes):
            self._waiting.popleft()
            self._connection.ticket.adjust(-len(data))
            await self._connection.send_other(data)

    @contextlib.asynccontextmanager
    async def _exchange(self) -> AsyncIterator[tuple[Exchange, Visit]]:
        connection = self._connection
        visit = self.visit = connection.new_visit()
        try:
            yield Exchange(connection.service, connection.caller, visit, connection.links), visit
        except Refusal as refusal:
            visit.refused(refusal)
            await connection.refuse(self._name, refusal)
            if refusal.status == 504:  # A late answer would be taken for the next request's.
                await connection.client.close(code=WSCloseCode.BAD_GATEWAY)
        finally:
            visit.close()
            self.visit, self.is_in_flight = None, False
        connection.count_links()

    async def _respond(self, request: Request) -> None:
        connection, body = self._connection, request.sent.body
        self._settings = body.edited({"input": None})
        if not request.previous_id and connection.links.currsize > _ABANDONED_CHAIN_BYTES:
            while self._response_ids:
                connection.links.pop(self._response_ids.pop(), None)
        async with self._exchange() as (exchange, visit):
            # A handshake's `now` is for its first real request.
            if connection.caller.override == "now" and bytes(body.raw("generate")) != b"false":
                connection.caller = dataclasses.replace(connection.caller, override="")
            queued = connection.steering.queued(request.previous_id)
            step: Step = await connection.patiently(self._name, exchange.begin(request.sent, queued))
            while isinstance(step, Forward):
                visit.forwarding()
                self.is_in_flight, self._other_frames = True, connection.other_frames
                await connection.to_upstream(body.data if step.body is None else step.body)
                await self._send_other_frames()
                reply = Reply()
                holding = self._hold(reply, visit, step.hold)
                # Otherwise the wait is the provider's, and the client's own time-out should see it.
                held = await (
                    connection.patiently(self._name, holding) if step.hold == WHOLE_REPLY else holding
                )
                again = (
                    await connection.patiently(self._name, exchange.recover(reply))
                    if reply.is_final
                    else None
                )
                if not again:
                    await self._release(exchange, reply, held, step.amendment)
                    return connection.steering.applied(request.previous_id if reply.was_accepted else "")
                step, self._abandoned_id = again, reply.id or self._abandoned_id
            self._response_ids.append(step.response["id"])
            for event in events_of(step.response):
                await connection.tell(self._name, event)

    async def _follow_successor(self, frame: Frame) -> bool:
        connection, (event, data) = self._connection, frame
        target = as_text(event.response and event.response.previous_response_id)
        if event.type != "response.created" or not (queued := connection.steering.queued(target)):
            return False
        connection.steering.applied(target)
        changes = {"previous_response_id": wire.dumps(target), "input": b"[%s]" % queued}
        sent = await read_request(
            connection.service, connection.caller, read_body(self._settings).edited(changes)
        )
        async with self._exchange() as (exchange, _):
            self.is_in_flight, self._other_frames, reply = True, connection.other_frames, Reply()
            await exchange.adopt(sent)
            reply.take_event(event, data)
            await self._release(exchange, reply, [data], None)
        return True

    async def _hold(self, reply: Reply, visit: Visit, seconds: float) -> list[bytes]:
        """Gather events until output begins, the reply ends or time is up."""
        held: list[bytes] = []
        room, clock = MAX_HELD_BYTES, asyncio.get_running_loop().time
        until = clock() + self._connection.service.settings.silence_seconds
        while room > 0 and not reply.is_final and (seconds == WHOLE_REPLY or not reply.has_begun):
            if data := await self._take(reply, until):
                visit.answering()
                held.append(data)
                room, until = room - len(data), min(until, clock() + seconds)
            if until <= clock() and not held:
                raise Refusal(504, "upstream_timeout", "The upstream did not answer in time.")
            if until <= clock() or (self.inbox.is_closed and not self.inbox.frames):
                break
        return held

    async def _release(
        self, exchange: Exchange, reply: Reply, due: list[bytes], amendment: Amendment | None
    ) -> None:
        connection, has_ended = self._connection, False
        try:
            while not has_ended:
                if has_ended := self._has_ended(reply):
                    await self._finish(exchange, reply)
                for data in due:
                    amended = amendment.applied_to(data) if amendment else None
                    for frame in map(wire.dumps, amended) if amended else (data,):
                        await connection.to_client(frame)
                due = [data] if not has_ended and (data := await self._take(reply, None)) else []
        finally:
            if not has_ended:  # A response that was cut off is billed too.
                connection.service.tasks.start(exchange.finish(reply))

    def _has_ended(self, reply: Reply) -> bool:
        """Once the client has sent other frames, an error may be about one of those."""
        if reply.state or not reply.error or reply.error.overflow:
            return reply.is_final
        return self._connection.other_frames == self._other_frames or bool(self._waiting)

    async def _finish(self, exchange: Exchange, reply: Reply) -> None:
        connection = self._connection
        await exchange.finish(reply, saw_all_input=self._unseen_inputs == connection.unseen_inputs)
        self._last_id, self._unseen_inputs = reply.id or self._last_id, connection.unseen_inputs
        self._response_ids += [reply.id] if reply.id in connection.links else []

    async def _take(self, reply: Reply, until: float | None) -> bytes:
        """The next frame, if it belongs to this reply. One that does not is passed on."""
        if not (frame := await self._receive(until)):
            return b""
        event, data = frame
        is_late = self._last_id and not reply.id and event.response and event.response.id == self._last_id
        if (is_late and event.type == "response.failed") or event.type.startswith("response.steer."):
            await self._connection.to_client(data)
            return b""
        if event.type not in ("error", "response.failed"):
            reply.error = None
        reply.take_event(event, data)
        return data

    async def _receive(self, until: float | None) -> Frame | None:
        if not (frame := await self.inbox.get(until)):
            return None
        event, data = frame
        if event.type.startswith("response.steer."):
            self._connection.steering.observe(event.type, data)
        # An error event may be followed by the end of the attempt that it was about.
        is_abandoned = (
            event.type == "response.failed" and event.response and event.response.id == self._abandoned_id
        )
        return None if is_abandoned and self._abandoned_id else frame
