"""The model calls that one compaction makes: their bodies, retries, cost, and what overflow teaches."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from proxy.compaction.keep import declaring
from proxy.compaction.keep.scene import Scene
from proxy.compaction.learned.windows import SHRINK, Windows
from proxy.compaction.ports import Books, Turn
from proxy.compaction.records import Report
from proxy.compaction.when.limits import Budgets, Limits
from proxy.compaction.when.offer import Offer
from proxy.compaction.when.triggers import Cause
from proxy.history.item import Item, run_of, total
from proxy.history.tokens import measure_item
from proxy.responses import wire
from proxy.responses.errors import Overflow, ProviderError
from proxy.responses.reply import Reply, Usage

T = TypeVar("T")
Fields = dict[str, wire.Bytes | None]

# A side call keeps every other field, so that it reads from the conversation's prompt cache.
_NOT_INHERITED = (
    *("background", "truncation", "context_management", "max_output_tokens", "max_tool_calls", "tool_choice"),
    *("previous_response_id", "conversation", "stream_options", "type", "generate", "stream_id"),
)
_LONGEST_PAUSE_SECONDS = 20


class Failed(Exception):
    """A strategy gave no replacement. The message holds no content."""

    def __init__(self, why: str, error: ProviderError | None = None, *, passing: bool = False) -> None:
        super().__init__(why)
        self.error = error
        self.passing = passing or (error is not None and error.is_passing)


class Unsupported(Failed):
    """The provider answered as one would that lacks the feature."""


class Overflowed(Failed):
    """The side call was too large. Budgets have shrunk, so another try can work."""


@dataclass(slots=True)
class Compaction:
    """One compaction in the making."""

    turn: Turn
    cause: Cause
    scene: Scene
    limits: Limits
    offer: Offer | None  # how the request declares the recall tool now
    report: Report
    windows: Windows
    books: Books
    slots: asyncio.Semaphore
    model: str = ""  # the one that is asked
    capacity: int = 0  # its window, in our tokens
    was_denied: bool = False  # the provider refused the credential
    was_given_more_room: bool = False
    is_unstable: bool = False  # no later request is likely to match its checkpoint

    @property
    def budgets(self) -> Budgets:
        scene = self.scene
        return Budgets.of(self.turn.policy, self.limits, scene.fixed_after, scene.size, max(1.0, scene.scale))

    @property
    def measured(self) -> float:
        """The request as it stands, in the provider's tokens."""
        return (self.scene.fixed + self.scene.size) * self.scene.scale

    @property
    def must_shrink(self) -> bool:
        return self.cause.is_refusal or self.measured > self.limits.fits

    @property
    def is_urgent(self) -> bool:
        return self.must_shrink or self.measured > self.limits.hard_cap

    async def use(self, model: str) -> None:
        self.model = model
        self.capacity = int((await self.windows.of(self.turn, model)).tokens / max(1.0, self.scene.scale))

    def streaming_fields(self) -> Fields:
        fields: Fields = dict.fromkeys(_NOT_INHERITED)
        text = wire.as_object(self.turn.history.body.get("text"))
        if wire.as_object(text.pop("format", None)).get("type", "text") != "text":
            fields["text"] = wire.dumps(text) if text else None
        return fields | {"stream": b"true", "store": b"false"}

    async def ask(
        self, route: str, fields: Fields, items: list[Item], read: Callable[[Reply], T], retries: int
    ) -> T:
        """Call until `read` accepts a completed reply, pausing after each passing fault."""
        changes = fields | self._input(fields, items)
        if self.model != self.turn.model:
            changes["model"] = wire.dumps(self.model)
        body = self.turn.history.body.edited(changes)
        attempt = 0
        while True:
            reply = await self._call(route, body, items)
            try:
                await self._require_completed(reply, items)
                return await asyncio.to_thread(read, reply)
            except Failed as failure:
                if not failure.passing or attempt >= retries:
                    raise
            pause = self.turn.policy.retry_seconds * 2**attempt * random.uniform(0.8, 1.2)
            await asyncio.sleep(min(_LONGEST_PAUSE_SECONDS, max(pause, reply.retry_after)))
            attempt += 1

    def _input(self, fields: Fields, items: list[Item]) -> Fields:
        """With the recall tool where the conversation has it, or the call would miss the prompt cache."""
        scene, body = self.scene, self.turn.history.body
        # A call without `tools` is one that must not be tempted by any.
        if not (self.offer and scene.declared and scene.declaration) or fields.get("tools", True) is None:
            return {"input": b"[%s]" % run_of(items)}
        if self.offer.form != "additional_tools":
            tools = fields.get("tools") or declaring.as_tools(body, scene.declaration)
            return {"input": b"[%s]" % run_of(items), "tools": tools}
        at = declaring.place_among(items) or len(scene.leading)
        runs = (run_of(items[:at]), declaring.as_item(scene.declaration), run_of(items[at:]))
        return {"input": b"[%s]" % wire.join(runs)}

    def _tokens(self, items: list[Item]) -> int:
        return self.scene.fixed - total(self.scene.leading) + total(items)

    async def _call(self, route: str, body: bytes, items: list[Item]) -> Reply:
        report = self.report
        metadata = {name: getattr(report, name) for name in ("id", "trigger", "reason", "phase", "strategy")}
        async with self.slots:
            reply = await self.turn.provider.call(route, body, metadata, self.turn.policy.side_call_seconds)
        reply.error = reply.error or self.windows.hidden_overflow(self.turn, self.model, reply)
        if reply.usage and reply.was_accepted:
            self.windows.accepted(self.turn, self.model, reply.usage.input)
        # A call that began to answer is billed, whether or not it said for how much.
        if reply.usage or reply.has_begun or reply.output:
            written = sum(measure_item(item).tokens for item in reply.output) if not reply.usage else 0
            usage = reply.usage or Usage(self._tokens(items), output=written, estimated=True)
            report.usage += usage
            report.cost += self.books.side_call(self.turn, self.model, usage)
        return reply

    async def _require_completed(self, reply: Reply, items: list[Item]) -> None:
        if reply.error and reply.error.overflow:
            if reply.output:  # It only thought, up to a cap that may not be the window's.
                if self.was_given_more_room:
                    raise Failed("the model ran out of room before it answered")
                self.was_given_more_room = True
            await self._shrink(reply.error.overflow, items, is_stated=reply.state in ("", "failed"))
            raise Overflowed("the side call overflowed", reply.error)
        if reply.error:
            kind = Unsupported if reply.error.may_be_unsupported else Failed
            raise kind(f"the side call failed: {reply.error}", reply.error)
        if reply.state != "completed":
            raise Failed("the side call did not complete", passing=True)

    async def _shrink(self, overflow: Overflow, items: list[Item], *, is_stated: bool) -> None:
        """An overflow that we only infer makes these calls smaller, and leaves the window alone."""
        turn, scene, sent = self.turn, self.scene, self._tokens(items)
        if is_stated:
            measurable = not any(item.unmeasured for item in items)
            self.windows.refused(turn, self.model, overflow, int(sent * scene.scale) if measurable else None)
        if overflow.tokens:
            scene.scale_to(overflow.tokens, sent)
        await self.use(self.model)
        self.capacity = min(self.capacity, int(sent * (0.95 if overflow.window else SHRINK)))
        window = (await self.windows.of(turn, turn.model)).tokens
        if window < self.limits.window:
            self.limits = Limits.of(turn.policy, window)
