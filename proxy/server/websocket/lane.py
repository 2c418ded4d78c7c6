"""One lane of a WebSocket: its responses, one after another, each on the common request path."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Awaitable
from typing import TypeVar

from aiohttp import WSCloseCode
from msgspec import Struct

from proxy import faults, tracing
from proxy.exchange.alarm import NEVER, Alarm
from proxy.exchange.caller import Caller
from proxy.exchange.chains.resolve import Sent
from proxy.exchange.driver import Driver
from proxy.exchange.exchange import Exchange
from proxy.exchange.request import Arrival
from proxy.exchange.steps import Answer, Attempt, Step
from proxy.exchange.visit import Visit
from proxy.recall.hops import required_input
from proxy.recall.joining import Joiner
from proxy.responses import wire
from proxy.responses.body import read_body
from proxy.responses.errors import Refusal
from proxy.responses.items import RECALL_TOOL
from proxy.responses.reply import Reply
from proxy.responses.wire import as_list, as_object, as_text
from proxy.server.websocket.connection import Connection
from proxy.server.websocket.inbox import Frame, Inbox
from proxy.server.websocket.transport import FrameTransport

T = TypeVar("T")

_MAX_WAITING_FRAMES = 1024
_SUCCESSOR_SECONDS = 5
_SHORT_INPUT_BYTES = 16 << 10  # not worth a copy to be rid of
# A client that begins anew rarely goes back, so beyond this its earlier chains are let go.
_ABANDONED_CHAIN_BYTES = 4 << 20


class Queued(Struct, frozen=True):
    sent: Sent
    previous_id: str


class Lane:
    def __init__(self, connection: Connection, name: str, driver: Driver, exchange: Exchange) -> None:
        self._connection, self.name, self._driver, self._exchange = connection, name, driver, exchange
        self.inbox = Inbox()
        self._waiting: deque[Queued | bytes] = deque()  # requests, and other frames that came behind them
        self._settings = read_body(b"{}")  # of the last request, which a successor inherits
        self._response_ids: list[str] = []
        self._last_id = ""  # of the last response that the client was shown
        self._joined_last = ""  # of the last one in which the model recalled
        self._tried: list[Reply] = []  # for the request in flight
        self._unshown_ids: list[str] = []  # of tries that were given up, lately
        self._other_frames = 0  # the connection's count when the request in flight was sent
        self.response_id = ""  # of the try in flight, once the provider has named it
        self.joined_id = ""  # what the client calls the response in flight, from its second hop on
        self.is_cancelled = False
        self.has_unseen_input = False  # the response in flight, or else the next, gets input in no request
        self.visit: Visit | None = None
        self.is_in_flight = False
        self._reminder = Alarm(self._remind)
        self.task = asyncio.create_task(self._work())

    @property
    def is_busy(self) -> bool:
        return bool(self.visit or self.inbox.frames)

    @property
    def is_answered(self) -> bool:
        return bool(self.inbox.frames or (self.visit and self.visit.answered_at))

    def enqueue(self, request: Queued) -> None:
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

    async def submit(self, data: bytes) -> None:
        self.is_in_flight, self.response_id, self._other_frames = True, "", self._connection.other_frames
        await self._connection.to_upstream(data)
        if self._waiting:
            await self._send_other_frames()

    async def next_frame(self, until: float | None = None) -> bytes | None:
        """A frame that does not belong to the response in flight is passed on."""
        if self.inbox.is_closed and not self.inbox.frames:
            return None
        if not (frame := await self._receive(until)):
            return b""
        event, data = frame
        if event.type.startswith("response.steer.") or (not self.response_id and self._is_late(frame)):
            await self._connection.outlet.send(data)
            return b""
        if event.response and not self.response_id:
            self.response_id = as_text(event.response.id)
        return data

    def is_ended_by(self, reply: Reply) -> bool:
        """Once the client has sent other frames, an error may be about one of those."""
        if reply.state or not reply.error or reply.error.is_too_large:
            return reply.is_final
        return self._connection.other_frames == self._other_frames or bool(self._waiting)

    def attempt_ended(self, reply: Reply) -> None:
        self._tried.append(reply)
        self._unshown_ids = [*self._unshown_ids[-3:], reply.id] if reply.id else self._unshown_ids

    async def patiently(self, work: Awaitable[T]) -> T:
        """Keep the client from giving up while it waits for `work`."""
        self._remind_later()
        try:
            return await work
        finally:
            self._reminder.set(NEVER)

    def _remind(self) -> None:
        self._connection.keep_alive(self.name)
        self._remind_later()

    def _remind_later(self) -> None:
        self._reminder.set(
            self._reminder.clock() + self._connection.lifecycle.config.settings.keepalive_seconds
        )

    async def _work(self) -> None:
        try:
            while True:
                await self._next()
        except ConnectionError:
            pass  # The session sees the same, and ends.
        except Exception as error:
            faults.survived("request", error)
            await self._connection.client.close(code=WSCloseCode.INTERNAL_ERROR)
        finally:
            self._reminder.close()
            self.inbox.alarm.close()

    async def _next(self) -> None:
        if self._waiting:
            await self._send_other_frames()
        steering, request, until = self._connection.steering, next(iter(self._waiting), None), None
        # A proxy that is stopping begins nothing new. The client sends it again on its next connection.
        if isinstance(request, Queued) and not (
            self.inbox.frames or self.inbox.is_closed or self._connection.lifecycle.stopping.is_set()
        ):
            if request.previous_id == self._last_id or not steering.expects_successor(self._last_id):
                self._waiting.popleft()
                await self._respond(request)
                return self._connection.ticket.adjust(-len(request.sent.body.data))
            # The provider is about to begin a response by itself, which must not be taken for this one's.
            until = self._reminder.clock() + _SUCCESSOR_SECONDS
        if frame := await self._receive(until):
            if not await self._follow_successor(frame):
                await self._connection.outlet.send(frame[1])
        elif until and until <= self._reminder.clock():
            steering.applied(self._last_id)

    async def _send_other_frames(self) -> None:
        while self._waiting and isinstance(data := self._waiting[0], bytes):
            self._waiting.popleft()
            self._connection.ticket.adjust(-len(data))
            await self._connection.send_other(data)

    async def _respond(self, request: Queued) -> None:
        connection, body = self._connection, request.sent.body
        self._settings = (
            body if len(body.raw("input")) < _SHORT_INPUT_BYTES else read_body(body.edited({}, []))
        )
        if not request.previous_id and connection.links.size > _ABANDONED_CHAIN_BYTES:
            while self._response_ids:
                connection.links.discard(self._response_ids.pop())
        caller = connection.caller
        # A handshake's `now` is for its first real request.
        if caller.override == "now" and bytes(body.raw("generate")) != b"false":
            connection.caller = dataclasses.replace(caller, override="")
        arrival = self._arrival(request.sent, caller, connection.steering.queued(request.previous_id))
        if await self._drive(arrival, body.data):
            connection.steering.applied(request.previous_id)

    async def _follow_successor(self, frame: Frame) -> bool:
        connection, (event, data) = self._connection, frame
        target = as_text(event.response and event.response.previous_response_id)
        if event.type != "response.created" or not (queued := connection.steering.queued(target)):
            return False
        connection.steering.applied(target)
        changes = {"previous_response_id": wire.dumps(target), "input": b"[%s]" % queued}
        request = self._settings.edited(changes)
        self.is_in_flight, self._other_frames = True, connection.other_frames
        self.response_id = as_text(event.response and event.response.id)
        sent = await self._exchange.resolver.read(connection.caller, request)
        await self._drive(self._arrival(sent, connection.caller), request, begun=data)
        return True

    def _arrival(self, sent: Sent | None, caller: Caller, steering: bytes = b"") -> Arrival:
        connection = self._connection
        visit = self.visit = connection.new_visit()
        return Arrival(
            sent,
            caller,
            connection.provider,
            connection.lifecycle.config,
            visit,
            connection.ticket.pin,
            connection.links,
            steering,
            lambda: self.has_unseen_input,
            self._may_go_on,
        )

    def _may_go_on(self, response_id: str) -> bool:
        """The client has the word as soon as it steers, cancels or adds input."""
        if self.is_cancelled or self.has_unseen_input or self._connection.steering.has_any(response_id):
            return False
        self.joined_id = response_id
        return True

    async def _steer_on(self, joiner: Joiner) -> None:
        """After a joined response, do for steering input what the provider would have done."""
        steering, called = self._connection.steering, required_input(joiner.shown)
        if steering.queued(joiner.id) and called:
            for event in steering.pending(joiner.id, called):
                await self._connection.tell(self.name, event)
        elif steering.queued(joiner.id):
            await self._begin_successor(joiner.id)

    async def _begin_successor(self, target: str) -> None:
        if any(isinstance(queued, Queued) and queued.previous_id == target for queued in self._waiting):
            return  # That request takes the input along.
        request = self._settings.edited({"previous_response_id": wire.dumps(target), "input": b"[]"})
        if (sent := await self._exchange.resolver.read(self._connection.caller, request)) is not None:
            self._connection.ticket.adjust(len(request))
            self._waiting.appendleft(Queued(sent, target))

    async def _drive(self, arrival: Arrival, request: bytes, begun: bytes = b"") -> bool:
        """Returns whether the provider accepted it."""
        connection, exchange, visit = self._connection, self._exchange, arrival.visit
        transport, shown_id = FrameTransport(connection, self, request, begun), ""
        connection.work_began()
        with tracing.span("SERVER", connection.caller.received) as span:
            try:
                beginning = exchange.adopt(arrival) if begun else exchange.begin(arrival)
                step = await self.patiently(beginning)
                step = await self._driver.drive(step, exchange, transport, visit)
                shown_id = self._shown(step)
                if self.joined_id and isinstance(step, Attempt) and isinstance(step.editor, Joiner):
                    await self._steer_on(step.editor)
            except Refusal as refusal:
                visit.refused(refusal)
                await transport.break_off(refusal)
            finally:
                visit.close(span)
                self.visit, self.is_in_flight, self.response_id = None, False, ""
                self.joined_id, self.is_cancelled = "", False
        tried, self._tried, self.has_unseen_input = self._tried, [], False
        self._response_ids += [shown_id] if shown_id in connection.links else []
        connection.count_links()
        connection.work_ended()  # Any exception ends the connection.
        return bool(tried) and tried[-1].was_accepted

    def _shown(self, step: Step) -> str:
        if isinstance(step, Answer):
            return str(step.response["id"])
        if isinstance(step.editor, Joiner) and step.editor.is_joined:
            self._last_id = self._joined_last = step.editor.id
            return step.editor.id
        if shown_id := self._tried[-1].id:
            self._last_id = self._unshown_ids.pop()
        return shown_id

    def _is_late(self, frame: Frame) -> bool:
        """An error event may be followed by the end of the response that it was about."""
        return self._failed_id(frame) == self._last_id != ""

    @staticmethod
    def _failed_id(frame: Frame) -> str:
        event = frame[0]
        return as_text(event.response.id) if event.type == "response.failed" and event.response else ""

    async def _receive(self, until: float | None) -> Frame | None:
        if not (frame := await self.inbox.get(until)):
            return None
        event, data = frame
        if event.type.startswith("response.steer."):
            self._connection.steering.observe(event.type, data)
            if event.type == "response.steer.pending" and RECALL_TOOL.encode() in data:
                return await self._pending_without_recalls(frame)
        return None if event.response and self._failed_id(frame) in self._unshown_ids else frame

    async def _pending_without_recalls(self, frame: Frame) -> Frame | None:
        """The provider waits for results that the proxy gives. If for no others, the proxy goes on."""
        event = wire.load_object(frame[1])
        target = as_text(as_object(event.get("steer")).get("previous_response_id"))
        if target != self._joined_last:  # The tool is the client's own.
            return frame
        others = [r for r in as_list(event.get("required_input")) if as_object(r).get("name") != RECALL_TOOL]
        if others:
            return frame[0], wire.dumps(event | {"required_input": others})
        await self._begin_successor(target)
        return None
