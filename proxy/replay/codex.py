"""Codex rollouts: each line has a `type` and a `payload`, and a `response_item` holds a Responses item."""

from typing import Any

from proxy.replay.transcript import BadRecord, Call, Node, Transcript, begins_response, encoded
from proxy.responses.items import FROM_MODEL, Kind
from proxy.responses.reply import Usage
from proxy.responses.wire import Json, as_count, as_list, as_object, as_text

_TYPES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")


class CodexReader:
    @staticmethod
    def recognises(record: Json) -> bool:
        return record.get("type") in _TYPES and isinstance(record.get("payload"), dict)

    def __init__(self) -> None:
        self.transcript = Transcript("Codex rollout")
        self._newest: Node | None = None
        self._fields = b""
        self._model = ""
        self._running_total: Any = None

    def take(self, record: Json) -> None:
        kind, payload = record.get("type"), as_object(record.get("payload"))
        if not kind or (kind in _TYPES and not payload):
            raise BadRecord("not a rollout record")
        self.transcript.advance(record.get("timestamp"))
        if kind == "response_item":
            self._take_item(payload)
        elif kind == "session_meta" and not self._fields:  # A fork repeats its parent's after its own.
            instructions = as_object(payload.get("base_instructions")).get("text")
            self._fields = encoded({"instructions": as_text(instructions)})
            self.transcript.directory = as_text(payload.get("cwd"))
        elif kind == "turn_context":
            self._model = as_text(payload.get("model")) or self._model
        elif kind == "compacted" and not self.transcript.calls:
            # Behind the proxy Codex would not have compacted. But here what it replaced is not on record.
            for item in as_list(payload.get("replacement_history")):
                self._newest = Node.after(self._newest, as_object(item))
        elif kind == "event_msg" and payload.get("type") == "token_count":
            self._take_usage(as_object(payload.get("info")))
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            self._roll_back(as_count(payload.get("num_turns")))

    def _take_item(self, item: Json) -> None:
        if item.get("type") == "ghost_snapshot":  # Codex's own bookkeeping, which it never sends
            return
        node, calls = Node.after(self._newest, item), self.transcript.calls
        if node.kind in FROM_MODEL:
            # Usage ends a response, so one that needs no tool result can be followed by another.
            if begins_response(node) or not calls or calls[-1].usage:
                call = Call(self.transcript.time, self._model, self._fields or b"{}", self._newest)
                self.transcript.add(call)
            calls[-1].output.append(node)
        self._newest = node

    def _take_usage(self, info: Json) -> None:
        last, total = as_object(info.get("last_token_usage")), info.get("total_token_usage")
        calls, tokens = self.transcript.calls, as_count(last.get("input_tokens"))
        if not tokens or (total and total == self._running_total):
            return
        self._running_total = total
        if calls and not calls[-1].usage:
            cached = min(tokens, as_count(last.get("cached_input_tokens")))
            written = min(tokens - cached, as_count(last.get("cache_write_input_tokens")))
            calls[-1].usage = Usage(tokens, cached, written, as_count(last.get("output_tokens")))

    def _roll_back(self, turns: int) -> None:
        node = self._newest
        while node and turns:
            if node.kind is Kind.USER:
                self._newest, turns = node.parent, turns - 1
            node = node.parent
