"""The stand-in provider, taking notes: which attempt each call belongs to, and each byte that it wrote."""

import asyncio
import contextlib
import itertools
import json

import msgspec
from aiohttp import web

from tests.recall.model import TOOL, declared_tools, recall
from tests.standin import Fault, Provider, seal
from tests.standin.ciphertext import PREFIX
from tests.standin.items import assistant_message, function_call, reasoning
from tests.standin.profiles import PROFILES
from tests.standin.records import Records
from tests.standin.server import build_runner
from tests.standin.tokens import encoding
from tests.stress.records import CONTENT, FORGERY, HANDOFF, Compaction, Handoff, by_handle, marks_in

# The proxy is told the first four. It has to learn the last from an overflow.
WINDOWS = {"large": 6000, "trimmed": 9000, "remote": 6000, "masked": 5000, "small": 4000}
WITHOUT_RECALL = "masked"
_KEPT_RESPONSES = 3000
# What a profile would add that these agents do not speak, or whose work would carry no mark.
_NOT_SIMULATED = ("stream_only", "strict_turns", "context_management", "compact")


class AimedFault(Fault):
    """Spoils the client calls of one attempt, or the side calls of one conversation."""

    def __init__(self, witness, target, kind, **details):
        super().__init__(kind, **details)
        self._witness, self._target = witness, target

    def matches(self, call):
        attempt = self._witness.attempt_of(call)
        if not attempt or self._target is not (attempt.conversation if call.side else attempt):
            return False
        if self.kind != "stall":
            call.is_spoiled = True
            attempt.is_spoiled |= not call.side
        return True


class _Records(Records):
    def __init__(self, on_issue):
        super().__init__()
        self._on_issue = on_issue

    def issue(self, call):
        self._on_issue(call)
        super().issue(call)

    def trim(self):
        """Responses must last as long as an agent may roll back to them."""
        responses, self.responses = self.responses, {}
        super().trim()
        self.responses = responses
        while len(responses) > _KEPT_RESPONSES:
            responses.popitem(last=False)


class Witness(Provider):
    def __init__(self, on_end, profile=""):
        """`on_end` is given each call that has ended, with its attempt."""
        habits = PROFILES[profile] if profile else {"websocket": True, "trigger": True}
        super().__init__(
            **{name: value for name, value in habits.items() if name not in _NOT_SIMULATED},
            windows=WINDOWS,
            keep_calls=False,
            # One organisation, so that only the proxy keeps its two keys apart.
            organisation=lambda headers: "",
            # Not what the proxy would write, so that a reply that it encoded again is noticed.
            line_ending="\r\n",
            reply=self._answer,
            side_reply=self._summarize,
        )
        self.conversations, self.frames = {}, {}
        self.forgery = FORGERY
        self.records, self._on_end, self._serial = _Records(self._issued), on_end, itertools.count(1)

    async def __aenter__(self):
        encoding()
        self._runner = build_runner(self)
        self._runner.app.on_response_prepare.append(self._copy_reply)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def attempt_of(self, call):
        return self._named((call.body.get("metadata") or {}).get("attempt", ""))

    def _named(self, name):
        number, _, attempt = name.partition("/")
        conversation = self.conversations.get(number)
        return conversation and conversation.attempts.get(attempt)

    @contextlib.contextmanager
    def recording(self, call):
        call.is_spoiled = call.is_filed = False
        try:
            with super().recording(call):
                yield
        finally:
            if attempt := self._file(call):
                self._on_end(call, attempt)

    def _file(self, call):
        attempt = self.attempt_of(call)
        if attempt and not call.is_filed:
            call.is_filed = True
            if call.side:
                about = json.loads(call.headers["x-compaction-metadata"])
                history = hash(msgspec.json.encode(attempt.history))
                work = (attempt.key, history, call.body["model"], about["reason"], tuple(call.digests))
                known = attempt.conversation.compactions
                compaction = Compaction(attempt, work, marks_in(call.input)[1])
                call.compaction = known.setdefault(about["id"], compaction)
            else:
                attempt.calls.append(call)
        if attempt and call.side and (call.is_spoiled or call.overflow or call.unsupported):
            call.compaction.is_spoiled = True
        return attempt

    async def _answer(self, call):
        if attempt := self._file(call):
            attempt.reach("provider")
            if attempt.hang_up_at == "provider":
                await asyncio.sleep(0.01)
        number = next(self._serial)
        if number % 7 == 0:
            return [assistant_message(f"{CONTENT}0x Finished, {number}. ✓")]
        calls = [function_call("read", path=f"src/{number}_{n}.py") for n in range(1 + (number % 5 == 0))]
        if attempt and number % 11 < 2 and TOOL in declared_tools(call):
            handle = 1 + number // 11 % len(by_handle(attempt.history))
            said = [assistant_message("Looking it up.")] * (number % 2)
            return [reasoning(), *said, recall(items=[f"#{handle}"]), *calls[1:]]
        return [reasoning(), *calls] if number % 3 else calls

    async def _summarize(self, call):
        if attempt := self._file(call):
            attempt.reach("summarizer")
            await asyncio.sleep(attempt.pause)
        mark = self._new_handoff(call) + self.forgery
        return [
            assistant_message(f"CONTEXT CHECKPOINT SUMMARY\n\nPREVIOUSLY\n- {mark}\n\nCURRENT TASK\n- Go on.")
        ]

    def _issued(self, call):
        if self._file(call) and call.triggered:
            for item in call.output:
                item["encrypted_content"] = seal(size=800, prefix=PREFIX + self._new_handoff(call))

    def _new_handoff(self, call):
        number = next(self._serial)
        if attempt := self.attempt_of(call):
            handoffs, (knows, earlier) = attempt.conversation.handoffs, marks_in(call.input)
            for other in filter(None, map(handoffs.get, earlier)):
                knows, earlier = knows | other.knows, earlier | other.builds_on
            handoffs[number] = Handoff(call.headers["Authorization"], knows, earlier, call.is_spoiled)
        return f"{HANDOFF}{number}x"

    async def _copy_reply(self, request, reply):
        if isinstance(reply, web.WebSocketResponse):
            frames = self.frames.get(request.headers["x-socket"], [])
            reply.send_str = _copying(reply.send_str, lambda text: frames.append(text.encode()))
        elif "x-compaction-metadata" not in request.headers and request.method == "POST":
            if not (attempt := self._named(request.headers.get("x-attempt", ""))):
                return
            written = attempt.written = [reply.body] if isinstance(reply, web.Response) else []
            attempt.written_status = reply.status
            attempt.written_id = reply.headers["x-request-id"] = f"req_{next(self._serial)}"
            reply.write = _copying(reply.write, written.append)


def _copying(send, keep):
    async def send_and_keep(data, **options):
        keep(data)
        await send(data, **options)

    return send_and_keep
