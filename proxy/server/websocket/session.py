"""A WebSocket: the two handshakes, frames to and from each lane, and the close."""

import asyncio
import contextlib
from dataclasses import dataclass

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.http_websocket import WSMessageTextBytes

from proxy.accounting.books import Books
from proxy.background import Tasks
from proxy.config import Config
from proxy.exchange.admission import Ticket
from proxy.exchange.caller import Caller
from proxy.exchange.driver import Driver
from proxy.exchange.exchange import Exchange
from proxy.exchange.visit import Visit
from proxy.responses import wire
from proxy.responses.body import Body
from proxy.responses.errors import Refusal
from proxy.responses.reply import Event, read_event
from proxy.server import headers as header_rules
from proxy.server.lifecycle import Lifecycle
from proxy.server.outbound import UpstreamSocket
from proxy.server.upstream import CallersUpstream
from proxy.server.websocket.bursts import is_plain_delta, waiting_deltas
from proxy.server.websocket.connection import Connection
from proxy.server.websocket.inbox import DELTA
from proxy.server.websocket.lane import Lane, Queued
from proxy.server.websocket.outlet import ClientSocket, Outlet
from proxy.server.websocket.shortcut import Shortcut

_MAX_LANES = 64
_ABOUT_A_LANE = ("invalid_stream_id", "websocket_stream_limit_reached")
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_SETTLE_SECONDS = 5
_QUIET_POLL_SECONDS = 0.05


@dataclass(slots=True, frozen=True)
class Sockets:
    lifecycle: Lifecycle
    books: Books
    tasks: Tasks
    driver: Driver
    exchange: Exchange
    max_body_bytes: int

    async def serve(
        self, request: web.BaseRequest, provider: CallersUpstream, visit: Visit, ticket: Ticket
    ) -> web.StreamResponse:
        caller, protocols = provider.caller, request.headers.get("Sec-WebSocket-Protocol", "")
        offered = [name.strip() for name in protocols.split(",") if name]
        if not web.WebSocketResponse(protocols=offered).can_prepare(request):
            raise Refusal(400, "invalid_handshake", "The WebSocket handshake is not valid.")
        headers = header_rules.for_handshake(provider.headers)
        upstream = await provider.outbound.open_socket(caller.destination.url(), headers, offered)
        try:
            client: ClientSocket = web.WebSocketResponse(
                protocols=[upstream.protocol] if upstream.protocol else [],
                max_msg_size=self.max_body_bytes + 1,  # the least that aiohttp refuses
                autoclose=False,  # or this handler would be cancelled before it had passed the close on
                compress=False,
                decode_text=False,
            )
            # aiohttp has no public way to the headers of a handshake.
            client.headers.extend(
                header_rules.for_handshake(header_rules.to_client(upstream._response.headers))
            )
            is_managed = caller.destination.path.rstrip("/") == "/responses"
            if is_managed and _may_apply_checkpoints(self.lifecycle.config, caller):
                client.headers["x-reasoning-included"] = "true"
            client.headers.update(visit.header)
            outlet = Outlet(client, await client.prepare(request), request.protocol)
            visit.outcome, visit.status = "ok", 101
            connection = Connection(
                provider,
                ticket,
                client,
                outlet,
                upstream,
                self.lifecycle,
                self.books,
                self.tasks,
                self.max_body_bytes,
            )
            await _Session(self, connection, is_managed).run(request)
            return client
        finally:
            upstream._response.close()


def _may_apply_checkpoints(config: Config, caller: Caller) -> bool:
    """The handshake is the only place for that header, and it comes before the model is known."""
    policies = [caller.policy(config, model) for model in {"", *(rule.match.model for rule in config.rules)}]
    return any(
        p.mode in ("on", "drain") and not (caller.override == "off" and p.allow_override) for p in policies
    )


class _Session:
    def __init__(self, sockets: Sockets, connection: Connection, is_managed: bool) -> None:
        self._sockets, self._connection, self._is_managed = sockets, connection, is_managed
        self._lanes: dict[str, Lane] = {}

    async def run(self, request: web.BaseRequest) -> None:
        connection = self._connection
        client, upstream = connection.client, connection.upstream
        Shortcut(upstream, self._pass_on)
        tasks = [
            asyncio.create_task(work) for work in (self._from_client(), self._from_upstream(), self._stop())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            code, reason = next(task for task in tasks if task in done).result()
        finally:
            for task in (*tasks, *(lane.task for lane in self._lanes.values())):
                task.cancel()
            connection.wake()
            connection.outlet.flush()
        if code == WSCloseCode.ABNORMAL_CLOSURE:
            if request.transport:
                request.transport.close()
            return
        await asyncio.wait([self._sockets.tasks.start(_close(s, code, reason)) for s in (upstream, client)])

    async def _from_client(self) -> tuple[int, str]:
        connection = self._connection
        with contextlib.suppress(ConnectionError):
            while (frame := await connection.client.receive()).type in _DATA:
                if frame.type is WSMsgType.TEXT and self._is_managed:
                    await self._dispatch(frame.data)
                else:
                    await connection.upstream.send_frame(frame.data, frame.type)
            return _ending(frame)
        return WSCloseCode.ABNORMAL_CLOSURE, ""

    async def _dispatch(self, data: bytes) -> None:
        connection = self._connection
        connection.wake()
        sent = await self._sockets.exchange.resolver.read(connection.caller, data, expects_delta=True)
        kind = name = previous_id = ""
        with contextlib.suppress(wire.Unreadable):
            if sent is not None:
                kind, name, previous_id = map(sent.body.text, ("type", "stream_id", "previous_response_id"))
                if kind == "response.steer" and await self._take_steering(sent.body, previous_id):
                    return
        try:
            if sent is not None and kind == "response.create":
                return self._lane_named(name).enqueue(Queued(sent, previous_id))
            if sent is not None and kind != "response.steer":
                data = self._aimed(kind, name, sent.body)
            if name in self._lanes and kind != "response.steer":
                await self._lanes[name].send_in_order(data)
            else:
                await connection.send_other(data)
        except Refusal as refusal:
            visit = connection.new_visit()
            visit.refused(refusal)
            visit.close()
            await connection.refuse(name, refusal)

    async def _take_steering(self, frame: Body, target: str) -> bool:
        """Returns whether it is ours to answer, because the provider has gone on under another id."""
        connection = self._connection
        lane = next((lane for lane in self._lanes.values() if target and lane.joined_id == target), None)
        if lane:
            await connection.tell(lane.name, connection.steering.accept(frame))
        else:
            connection.steering.submitted(frame)
        return lane is not None

    def _aimed(self, kind: str, name: str, frame: Body) -> bytes:
        """Tell the lane that a frame is about. Returns the frame, aimed at the hop in flight."""
        if "content_part_buffer" in kind:
            self._lane_named(name).has_unseen_input = True
        if kind not in ("response.inject", "response.cancel"):
            return frame.data
        target = wire.as_text(wire.load_object(frame.data).get("response_id"))
        lanes = (
            lane for lane in self._lanes.values() if target and target in (lane.response_id, lane.joined_id)
        )
        if not (lane := next(lanes, None) or (self._lane_named(name) if name or not target else None)):
            return frame.data
        lane.has_unseen_input |= kind == "response.inject"
        lane.is_cancelled |= kind == "response.cancel" and lane.visit is not None
        is_renamed = target and target == lane.joined_id and lane.response_id
        return frame.edited({"response_id": wire.dumps(lane.response_id)}) if is_renamed else frame.data

    def _lane_named(self, name: str) -> Lane:
        if name not in self._lanes:
            if len(self._lanes) >= _MAX_LANES:
                message = f"The proxy allows {_MAX_LANES} streams on one connection."
                raise Refusal(400, "websocket_stream_limit_reached", message)
            self._lanes[name] = Lane(self._connection, name, self._sockets.driver, self._sockets.exchange)
        return self._lanes[name]

    async def _from_upstream(self) -> tuple[int, str]:
        connection = self._connection
        with contextlib.suppress(ConnectionError):
            while (frame := await connection.upstream.receive()).type in _DATA:
                if frame.type is WSMsgType.TEXT and self._lanes:
                    frames = [frame.data]
                    event = DELTA if is_plain_delta(frame.data) else read_event(frame.data)
                    if lane := (event is DELTA and self._lanes.get("")) or self._lane_of(event):
                        if event is DELTA:
                            frames += await waiting_deltas(connection.upstream)
                            if connection.outlet.has_room_for(frames) and lane.inbox.lets_deltas_by():
                                connection.outlet.send_soon(frames, is_last=True)
                                continue
                        if lane.inbox.put(event, frames):
                            await lane.inbox.handled.wait()
                        continue
                connection.outlet.flush()
                await connection.client.send_frame(frame.data, frame.type)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SETTLE_SECONDS):
                    for lane in list(self._lanes.values()):
                        if lane.is_in_flight or lane.inbox.frames:
                            await lane.inbox.close()
                        if lane.visit and lane.visit.outcome == "cancelled":
                            lane.visit.outcome = "upstream_error"
            return _ending(frame)
        return WSCloseCode.ABNORMAL_CLOSURE, ""

    def _pass_on(self, framed_deltas: bytes) -> bool:
        lane = self._lanes.get("")
        return bool(
            lane and lane.inbox.lets_deltas_by() and self._connection.outlet.send_framed(framed_deltas)
        )

    def _lane_of(self, event: Event) -> Lane | None:
        lane = self._lanes.get(name := wire.as_text(event.stream_id))
        if name or (lane and not event.error):
            return lane
        # The refusal of a lane names none, and some providers never do.
        in_flight = [other for other in self._lanes.values() if other.is_in_flight]
        if wire.as_object(event.error).get("code") in _ABOUT_A_LANE:
            return next((other for other in in_flight if other is not lane and not other.is_answered), lane)
        is_stray = event.type == "error" and self._connection.other_frames
        return in_flight[0] if len(in_flight) == 1 and not lane and not is_stray else lane

    async def _stop(self) -> tuple[int, str]:
        await self._connection.lifecycle.stopping.wait()
        while any(lane.is_busy for lane in self._lanes.values()):
            await asyncio.sleep(_QUIET_POLL_SECONDS)
        return WSCloseCode.SERVICE_RESTART, "The proxy is restarting."


def _ending(frame: aiohttp.WSMessage | WSMessageTextBytes) -> tuple[int, str]:
    if frame.type is WSMsgType.CLOSE:
        return frame.data or WSCloseCode.OK, frame.extra or ""
    is_protocol_error = frame.type is WSMsgType.ERROR and isinstance(frame.data, aiohttp.WebSocketError)
    return (frame.data.code if is_protocol_error else WSCloseCode.ABNORMAL_CLOSURE), ""


async def _close(socket: UpstreamSocket | ClientSocket, code: int, reason: str) -> None:
    if code != WSCloseCode.ABNORMAL_CLOSURE:
        await socket.close(code=code, message=reason.encode())
