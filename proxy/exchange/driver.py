"""The one loop, for every transport and route: step, send, observe, recover, settle.

A reply is held while the request might have to be sent again. After that, bytes go on as they arrive.
A reply in which the model recalled is followed by another, and the client gets them as one.
"""

import asyncio
from dataclasses import dataclass

from msgspec import Struct

from proxy import tracing
from proxy.background import Tasks
from proxy.exchange.ports import Incoming, Transport
from proxy.exchange.silence import Silence
from proxy.exchange.spans import describe_call
from proxy.exchange.steps import WHOLE_REPLY, Answer, Attempt, Handling, Step
from proxy.exchange.tap import Tap, tap_for
from proxy.exchange.visit import Visit
from proxy.responses.errors import ProviderError, Refusal
from proxy.responses.reply import Reply

_MAX_HELD_BYTES = 32 << 20


@dataclass(slots=True, frozen=True)
class Driver:
    tasks: Tasks
    hold_seconds: float
    silence_seconds: float
    max_reply_bytes: int

    async def drive(self, step: Step, handling: Handling, transport: Transport, visit: Visit) -> Step:
        """Returns the step that the client's reply came from. Raises Refusal, if none has begun."""
        drive = _Drive(self, handling, transport, visit, Silence(self.silence_seconds))
        try:
            attempt = drive.traced_attempt if tracing.is_on() else drive.attempt
            while isinstance(step, Attempt) and (following := await attempt(step)):
                step = following
        except Refusal as refusal:
            if not drive.outlet:
                raise
            visit.outcome = "upstream_error" if drive.is_unsettled else visit.outcome
            closing = step.editor.closing(refusal) if isinstance(step, Attempt) and step.editor else ()
            if closing:
                await transport.write(drive.outlet.encoded(closing), is_last=True)
            if not closing or refusal.status == 504:
                await transport.break_off(refusal)
        finally:
            drive.silence.close()
        if isinstance(step, Answer):
            visit.outcome, visit.status = "ok", 200
            headers = handling.reply_headers(step, 200) | visit.header
            await transport.answer(step.response, headers, is_stream=step.is_stream)
        return step


class _Drive(Struct):
    driver: Driver
    handling: Handling
    transport: Transport
    visit: Visit
    silence: Silence
    outlet: Tap | None = None  # of the reply that the client's began as
    is_unsettled: bool = True
    reply: Reply | None = None  # to the try in flight

    async def traced_attempt(self, attempt: Attempt) -> Step | None:
        with tracing.span("CLIENT") as span:
            self.reply = None
            try:
                return await self.attempt(attempt)
            finally:
                if span:
                    purpose = "recall" if attempt.managed and attempt.managed.hops else "client"
                    describe_call(
                        span, self.visit.model, purpose, self.reply or Reply(0, error=ProviderError(0))
                    )

    async def attempt(self, attempt: Attempt) -> Step | None:
        """Returns the step that follows, if any."""
        transport, sending = self.transport, self._send(attempt)
        # Otherwise the wait is the provider's, and the client's own time-out should see it.
        incoming, tap = await (transport.patiently(sending) if attempt.hold == WHOLE_REPLY else sending)
        try:
            if is_whole := incoming.has_ended or tap.reply.is_final:
                following = await transport.patiently(self.handling.recover(attempt, tap.reply))
                if following:
                    return following
            return await self._relay(attempt, incoming, tap, is_whole)
        finally:
            incoming.close(tap.reply)

    async def _send(self, attempt: Attempt) -> tuple[Incoming, Tap]:
        self.visit.forwarding(attempt)
        incoming = await self.transport.send(attempt.body)
        if not incoming.has_ended:
            self.visit.answering()
        tap = tap_for(incoming.head, self.driver.max_reply_bytes, attempt.editor, incoming.event_of)
        tap.reply.retry_after, self.reply = incoming.head.retry_after, tap.reply
        self.visit.provider_id = incoming.head.request_id
        is_error = attempt.managed and incoming.head.status >= 400
        try:
            await self._hold(incoming, tap, attempt.hold or (self.driver.hold_seconds if is_error else 0))
        except BaseException:
            incoming.close(tap.reply)
            raise
        return incoming, tap

    async def _hold(self, incoming: Incoming, tap: Tap, seconds: float) -> None:
        """Read on until output begins, the reply ends or time is up."""
        reply, room, clock = tap.reply, _MAX_HELD_BYTES, self.silence.clock
        until = clock() + seconds
        tap.feed(incoming.ready(), incoming.has_ended)
        while room > 0 and clock() < until:
            if incoming.has_ended or reply.is_final or (reply.has_begun and seconds != WHOLE_REPLY):
                break
            tap.feed(piece := await self.silence.read(incoming, until=until), incoming.has_ended)
            room -= len(piece)

    async def _relay(self, attempt: Attempt, incoming: Incoming, tap: Tap, is_examined: bool) -> Step | None:
        reply, is_settled = tap.reply, False
        is_shown = not self.outlet or reply.status < 300  # A later hop's error is no part of a stream.
        try:
            while True:
                due = tap.due() if is_shown else []
                is_over = not is_settled and tap.can_open and incoming.is_ended_by(reply)
                is_routine = is_over and self.transport.takes_at_once(due)
                is_routine = is_routine and self.handling.is_routine(attempt, reply)
                is_settled |= is_over
                if is_over and not is_routine:
                    if following := await self._settled(attempt, tap, is_examined):
                        if due or tap.is_stream:
                            await self._write(attempt, tap, due, is_last=False)
                        return following
                    if (
                        (self.outlet or tap.is_edited)
                        and attempt.editor
                        and (end := attempt.editor.closing())
                    ):
                        await self._write(attempt, tap, due + (self.outlet or tap).encoded(end), is_last=True)
                        return None
                if reply.error and attempt.editor and incoming.head.framing == "frames":
                    due += tap.encoded(attempt.editor.stray_errors())
                try:
                    if tap.can_open:
                        await self._write(attempt, tap, due, is_last=incoming.has_ended)
                finally:
                    if is_routine:
                        await self.handling.settle(attempt, reply, is_examined=is_examined)
                        self._replied(tap)
                if incoming.has_ended:
                    return None
                piece = await (
                    self._past_deltas(incoming, tap) if tap.is_idle() else self.silence.read(incoming)
                )
                tap.feed(piece, incoming.has_ended)
        except Refusal:
            if is_settled or not (reply.is_final and incoming.head.framing == "frames"):
                raise
            self.visit.replied(reply)  # Nothing followed an error that might have been another frame's.
            return None
        finally:
            if not is_settled:  # A response that was cut off is billed too, and a background one runs on.
                self.driver.tasks.start(self.handling.settle(attempt, reply, is_examined=is_examined))

    async def _past_deltas(self, incoming: Incoming, tap: Tap) -> bytes:
        """Relay deltas unread. Returns the first piece that is anything else, or the last."""
        silence, transport, is_deltas = self.silence, self.transport, tap.is_deltas

        def pass_on(piece: bytes) -> bool:
            silence.heard()
            return bool(piece) and is_deltas(piece) and transport.write_at_once(piece)

        while (
            (piece := await silence.read(incoming, pass_on)) and not incoming.has_ended and is_deltas(piece)
        ):
            await transport.write([piece, *incoming.waiting_deltas()], is_last=False)
        return piece

    async def _settled(self, attempt: Attempt, tap: Tap, is_examined: bool) -> Attempt | None:
        """In a task of its own, which a client that hangs up does not take with it."""
        following, settling = None, self.handling.settle(attempt, tap.reply, is_examined=is_examined)
        try:
            return (following := await asyncio.shield(self.driver.tasks.start(settling)))
        finally:
            if not following:
                self._replied(tap)

    def _replied(self, tap: Tap) -> None:
        self.is_unsettled = False
        self.visit.replied(tap.reply, is_cut=tap.is_stream and not tap.reply.is_final)

    async def _write(self, attempt: Attempt, tap: Tap, pieces: list[bytes], *, is_last: bool) -> None:
        if not self.outlet:
            self.outlet = tap
            if tap.has_headers:
                headers = self.handling.reply_headers(attempt, tap.reply.status)
                await self.transport.open(headers | self.visit.header, is_edited=tap.is_edited)
        await self.transport.write(pieces, is_last=is_last)
