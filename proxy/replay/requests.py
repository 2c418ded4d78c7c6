"""Responses requests: bare, or under `body` or `request` beside a `timestamp` and a `response`."""

from dataclasses import dataclass, field, replace
from typing import Any

from proxy.history.fingerprint import meaning
from proxy.replay.transcript import BadRecord, Call, Node, Transcript, begins_response, encoded, history_of
from proxy.responses import wire
from proxy.responses.items import FROM_MODEL, Kind, message
from proxy.responses.reply import Reply
from proxy.responses.wire import Json, as_list, as_object, as_text

_KEPT_FIELDS = (
    "instructions",
    "tools",
    "text",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
_TIME_FIELDS = ("timestamp", "time", "created_at")


@dataclass(slots=True)
class _Conversation:
    number: int
    last: Call | None = None
    seen: set[bytes] = field(default_factory=set)


class RequestReader:
    @staticmethod
    def recognises(record: Json) -> bool:
        return bool(_request_in(record))

    def __init__(self) -> None:
        self.transcript = Transcript("Responses requests")
        # Each request repeats its history, which is kept once.
        self._nodes: dict[tuple[Node | None, bytes], Node] = {}
        self._fields: dict[bytes, bytes] = {}
        self._responses: dict[str, Node | None] = {}
        self._conversations: dict[tuple[str, bytes], _Conversation] = {}
        self._tool_calls: set[bytes] = set()

    def take(self, record: Json) -> None:
        request = _request_in(record)
        route = as_text(record.get("path") or record.get("url")).partition("?")[0].rstrip("/")
        if not request or route.endswith(("/compact", "/input_tokens", "/embeddings")):
            raise BadRecord("not a request for a response")
        reply = Reply()
        reply.take_document(encoded(_unwrapped(record.get("response"))))
        fields = encoded({name: request[name] for name in _KEPT_FIELDS if name in request})
        given = request["input"]
        sent = self._extend(
            self._start_of(request), [message("user", given)] if isinstance(given, str) else given
        )
        answered = self._extend(sent, reply.output)
        if reply.id:
            self._responses[reply.id] = answered
        if request.get("generate") is False or reply.error:
            return
        self.transcript.advance(next((record[name] for name in _TIME_FIELDS if name in record), None))
        call = Call(
            self.transcript.time, as_text(request.get("model")), self._fields.setdefault(fields, fields), sent
        )
        call.output, call.usage = (
            history_of(answered)[-len(reply.output) :] if reply.output else [],
            reply.usage,
        )
        self._add(call, as_text(request.get("prompt_cache_key")))

    def _add(self, call: Call, cache_key: str) -> None:
        """Also gives earlier calls their output, which shows only in the history of the next."""
        history = history_of(call.input)
        opening = next((node.raw for node in history if node.kind is not Kind.CONTEXT), b"")
        key = (cache_key, meaning(wire.load_object(opening)))
        conversation = self._conversations.setdefault(key, _Conversation(len(self._conversations)))
        call.conversation = conversation.number
        unseen = [node for node in history if node.kind in FROM_MODEL and node.raw not in conversation.seen]
        if conversation.last:
            conversation.last.output = conversation.last.output or unseen
        elif self._tool_calls.isdisjoint(node.raw for node in unseen):
            # A history that no earlier request led up to stands for the calls that made it.
            for node in unseen:
                if begins_response(node):
                    self.transcript.add(replace(call, input=node.parent, output=[], usage=None))
                self.transcript.calls[-1].output.append(node)
        conversation.last = self.transcript.add(call)
        conversation.seen.update(node.raw for node in unseen + call.output)
        self._tool_calls.update(node.raw for node in unseen if node.kind is Kind.CALL)

    def _start_of(self, request: Json) -> Node | None:
        previous = as_text(request.get("previous_response_id"))
        if request.get("conversation") or (previous and previous not in self._responses):
            raise BadRecord("continues a history that the provider holds and this file does not")
        return self._responses.get(previous)

    def _extend(self, newest: Node | None, items: list[Any]) -> Node | None:
        for item in items:
            if not isinstance(item, dict):
                raise BadRecord("`input` holds something that is not an item")
            node = self._nodes.get((newest, wire.dumps(item))) or Node.after(newest, item)
            newest = self._nodes[newest, node.raw] = node
        return newest


def _unwrapped(value: Any) -> Json:
    """Logs hold a body as an object or as text, and some put it under `body` once more."""
    value = as_object(value).get("body", value)
    return wire.load_object(value.encode()) if isinstance(value, str) else as_object(value)


def _request_in(record: Json) -> Json:
    request = _unwrapped(record.get("request") or record)
    items = request.get("input")
    # Many data sets have an `input` too, but of text, and with no model.
    is_request = isinstance(items, str | list) and ("model" in request or any(map(as_object, as_list(items))))
    return request if is_request else {}
