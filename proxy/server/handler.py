"""Every request on the proxy's port: admit it, find its route, and carry out the steps for it."""

import re
from collections.abc import AsyncIterable
from time import perf_counter
from urllib.parse import unquote

from aiohttp import web

from proxy import faults
from proxy.app import Service
from proxy.exchange import headers as header_rules
from proxy.exchange.admission import Ticket
from proxy.exchange.caller import Caller, identify
from proxy.exchange.chains.resolve import read_request, with_items_opened
from proxy.exchange.chains.stored import StoredResponse
from proxy.exchange.destination import find_destination
from proxy.exchange.exchange import Exchange
from proxy.exchange.steps import Answer, Forward, Observer
from proxy.exchange.tap import Tap
from proxy.exchange.visit import Visit
from proxy.responses import sse, wire
from proxy.responses.amend import as_compaction, events_of
from proxy.responses.errors import Refusal
from proxy.server.http import intake
from proxy.server.http.relay import Relay
from proxy.server.websocket.session import serve_socket

_MANAGED = {
    "/responses": "responses",
    "/responses/compact": "compact",
    "/responses/input_tokens": "input_tokens",
}
_STORED = re.compile(r"/responses/([^/]+)(/cancel)?")
_TAKES_ITEMS = re.compile(r"/conversations(/[^/]+/items)?")


async def handle(service: Service, request: web.BaseRequest) -> web.StreamResponse:
    is_socket = request.headers.get("Upgrade", "").lower() == "websocket"
    visit = Visit(service.books, "websocket" if is_socket else "http", service.config.policy.team)
    try:
        with Ticket(service.admission) as ticket:
            destination = find_destination(service.config, request.rel_url)
            identity = service.store.vault.keyring.identity
            caller = identify(destination, request.headers, identity, service.settings.tenant_header)
            if is_socket:
                return await serve_socket(service, request, caller, visit, ticket)
            await intake.invite_body(request, service.admission)
            if request.method == "POST" and (route := _MANAGED.get(destination.path.rstrip("/"))):
                visit.route = route
                return await _manage(service, request, caller, visit, ticket)
            return await _pass_on(service, request, caller, visit, ticket)
    except Refusal as refusal:
        return _refuse(request, visit, refusal)
    except ConnectionError:
        return web.Response(status=499)  # No one is there to read it.
    except Exception as error:
        faults.survived("request", error)
        return _refuse(request, visit, Refusal(500, "proxy_error", "The proxy failed. Its log says where."))
    finally:
        visit.close()


async def _manage(
    service: Service, request: web.BaseRequest, caller: Caller, visit: Visit, ticket: Ticket
) -> web.StreamResponse:
    settings = service.settings
    received = await intake.receive(request, service.admission, ticket, settings.body_seconds)
    visit.received_at = perf_counter()
    header_rules.offer_readable_encodings(caller.headers)
    exchange = Exchange(service, caller, visit)
    step = await exchange.begin(await read_request(service, caller, received.plain))
    while isinstance(step, Forward):
        headers, body = await received.outgoing(caller.headers, step.body)
        visit.forwarding()
        async with await service.outbound.send("POST", caller.destination.url(), headers, body) as upstream:
            tap = Tap(upstream.status, upstream.headers, service.admission.max_body_bytes, step.amendment)
            relay = Relay(upstream, visit, tap)
            await relay.hold(step.hold or (settings.hold_seconds if upstream.status >= 400 else 0))
            next_step = await exchange.recover(relay.reply) if relay.is_complete else None
            if not next_step:
                return await relay.release(request, exchange, service)
        step = next_step
    return _answer(step, visit, exchange)


async def _pass_on(
    service: Service, request: web.BaseRequest, caller: Caller, visit: Visit, ticket: Ticket
) -> web.StreamResponse:
    admission, seconds, path = service.admission, service.settings.body_seconds, caller.destination.path
    observer, step = None, Forward()
    stored = _STORED.fullmatch(path)
    if stored and request.method in (("POST",) if stored[2] else ("GET", "DELETE")):
        visit.route = "stored"
        observer = StoredResponse(service, caller, visit, unquote(stored[1]), request.method == "DELETE")
        header_rules.offer_readable_encodings(caller.headers)
        if isinstance(first := await observer.begin(), Answer):
            return _answer(first, visit, observer)
        step = first
    headers = caller.headers
    body: AsyncIterable[bytes] | bytes | None = None
    if request.method == "POST" and _TAKES_ITEMS.fullmatch(path):
        received = await intake.receive(request, admission, ticket, seconds)
        headers, body = await received.outgoing(
            headers, await with_items_opened(service, caller, received.plain)
        )
    elif request.body_exists:
        body = intake.stream_body(request, admission, seconds)
    async with await service.outbound.send(
        request.method, caller.destination.url(), headers, body
    ) as upstream:
        tap = Tap(upstream.status, upstream.headers, admission.max_body_bytes, step.amendment)
        relay = Relay(upstream, visit, tap if observer else None)
        await relay.hold(0)
        return await relay.release(request, observer, service)


def _answer(answer: Answer, visit: Visit, observer: Observer) -> web.Response:
    headers = observer.reply_headers(200)
    if answer.is_stream:
        events = b"".join(map(sse.encode_event, events_of(answer.response)))
        return web.Response(body=events, headers=headers, content_type="text/event-stream")
    document = as_compaction(answer.response) if visit.route == "compact" else answer.response
    return web.Response(body=wire.dumps(document), headers=headers, content_type="application/json")


def _refuse(request: web.BaseRequest, visit: Visit, refusal: Refusal) -> web.Response:
    visit.refused(refusal)
    if request.writer.output_size and request.transport:  # A reply has begun, so no other can follow.
        request.transport.close()
    headers = {"Retry-After": "1"} if refusal.status == 503 else {}
    response = web.Response(
        status=refusal.status, body=refusal.body(), headers=headers, content_type="application/json"
    )
    if request.can_read_body:
        response.force_close()
    return response
