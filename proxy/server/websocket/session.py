"""A WebSocket: the two handshakes, frames to and from each lane, and the close."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.http_websocket import WSMessageTextBytes

from proxy.app import Service
from proxy.exchange import headers as header_rules
from proxy.exchange.admission import Ticket
from proxy.exchange.caller import Caller
from proxy.exchange.chains.resolve import read_request
from proxy.exchange.visit import Visit
from proxy.responses import wire
from proxy.responses.errors import Refusal
from proxy.responses.reply import Event, read_event
from proxy.server.outbound import UpstreamSocket
from proxy.server.websocket.connection import ClientSocket, Connection
from proxy.server.websocket.lane import Lane, Request

_MAX_LANES = 64
_ABOUT_A_LANE = ("invalid_stream_id", "websocket_stream_limit_reached")
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_SETTLE_SECONDS = 5
_QUIET_POLL_SECONDS = 0.05


async def serve_socket(
    service: Service, request: web.BaseRequest, caller: Caller, visit: Visit, ticket: Ticket
) -> web.StreamResponse:
    offered = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name]
    if not web.WebSocketResponse(protocols=offered).can_prepare(request):
        raise Refusal(400, "invalid_handshake", "The WebSocket handshake is not valid.")
    headers = header_rules.for_handshake(caller.headers)
    upstream = await service.outbound.open_socket(caller.destination.url(), headers, offered)
    try:
        client: ClientSocket = web.WebSocketResponse(
            protocols=[upstream.protocol] if upstream.protocol else [],
            max_msg_size=service.admission.max_body_bytes + 1,  # the least that aiohttp refuses
            autoclose=False,  # or this handler would be cancelled before it had passed the close on
            compress=False,
            decode_text=False,
        )
        # aiohttp has no public way to the headers of a handshake.
        client.headers.extend(header_rules.for_handshake(header_rules.to_client(upstream._response.headers)))
        is_managed = caller.destination.path.rstrip("/") == "/responses"
        if is_managed and _may_apply_checkpoints(service, caller):
            client.headers["x-reasoning-included"] = "true"
        await client.prepare(request)
        visit.outcome = "ok"
        await _Session(Connection(service, caller, ticket, client, upstream), is_managed).run(request)
        return client
    finally:
        upstream._response.close()


def _may_apply_checkpoints(service: Service, caller: Caller) -> bool:
    """The handshake is the only place for that header, and it comes before the model is known."""
    config = service.config
    policies = [caller.policy(config, model) for model in {"", *(rule.match.model for rule in config.rules)}]
    return any(
        p.mode in ("on", "drain") and not (caller.override == "off" and p.allow_override) for p in policies
    )


class _Session:
    def __init__(self, connection: Connection, is_managed: bool) -> None:
        self._connection = connection
        self._is_managed = is_managed
        self._lanes: dict[str, Lane] = {}

    async def run(self, request: web.BaseRequest) -> None:
        connection = self._connection
        client, upstream = connection.client, connection.upstream
        tasks = [
            asyncio.create_task(work) for work in (self._from_client(), self._from_upstream(), self._stop())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            code, reason = next(task for task in tasks if task in done).result()
        finally:
            for task in (*tasks, *(lane.task for lane in self._lanes.values())):
                task.cancel()
        if code == WSCloseCode.ABNORMAL_CLOSURE:
            if request.transport:
                request.transport.close()
            return
        await asyncio.wait(
            [connection.service.tasks.start(_close(s, code, reason)) for s in (upstream, client)]
        )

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
        sent = await read_request(connection.service, connection.caller, data)
        kind = name = previous_id = ""
        with contextlib.suppress(wire.Unreadable):
            if sent is not None:
                kind, name, previous_id = map(sent.body.text, ("type", "stream_id", "previous_response_id"))
                if kind == "response.steer":
                    connection.steering.submitted(sent.body)
        connection.unseen_inputs += kind == "response.inject" or "content_part_buffer" in kind
        try:
            if sent is not None and kind == "response.create":
                self._lane_named(name).enqueue(Request(sent, previous_id))
            elif name in self._lanes and kind != "response.steer":
                await self._lanes[name].send_in_order(data)
            else:
                await connection.send_other(data)
        except Refusal as refusal:
            visit = connection.new_visit()
            visit.refused(refusal)
            visit.close()
            await connection.refuse(name, refusal)

    def _lane_named(self, name: str) -> Lane:
        if name not in self._lanes:
            if len(self._lanes) >= _MAX_LANES:
                message = f"The proxy allows {_MAX_LANES} streams on one connection."
                raise Refusal(400, "websocket_stream_limit_reached", message)
            self._lanes[name] = Lane(self._connection, name)
        return self._lanes[name]

    async def _from_upstream(self) -> tuple[int, str]:
        connection = self._connection
        with contextlib.suppress(ConnectionError):
            while (frame := await connection.upstream.receive()).type in _DATA:
                if frame.type is WSMsgType.TEXT and self._lanes:
                    event = read_event(frame.data)
                    if lane := self._lane_of(event):
                        await lane.inbox.put((event, frame.data))
                        continue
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

    def _lane_of(self, event: Event) -> Lane | None:
        lane = self._lanes.get(name := wire.as_text(event.stream_id))
        if name:
            return lane
        # The refusal of a lane names none, and some providers never do.
        in_flight = [other for other in self._lanes.values() if other.is_in_flight]
        if wire.as_object(event.error).get("code") in _ABOUT_A_LANE:
            return next((other for other in in_flight if other is not lane and not other.is_answered), lane)
        is_stray = event.type == "error" and self._connection.other_frames
        return in_flight[0] if len(in_flight) == 1 and not lane and not is_stray else lane

    async def _stop(self) -> tuple[int, str]:
        await self._connection.service.stopping.wait()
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
