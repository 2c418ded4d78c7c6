"""pi sessions: a tree of entries that hold pi's own messages, turned here into the items that it sends."""

from typing import Any

from proxy.replay.transcript import BadRecord, Call, Node, Transcript, encoded
from proxy.responses import wire
from proxy.responses.items import message
from proxy.responses.reply import Usage
from proxy.responses.wire import Json, as_count, as_list, as_object, as_text


class PiReader:
    @staticmethod
    def recognises(record: Json) -> bool:
        if record.get("type") == "session":
            return "cwd" in record
        return record.get("type") == "message" and "role" in as_object(record.get("message"))

    def __init__(self) -> None:
        self.transcript = Transcript("pi session")
        self._newest: Node | None = None
        self._newest_at: dict[str, Node | None] = {}  # by entry id
        self._tools: dict[str, Json] = {}
        self._fields = b"{}"

    def take(self, record: Json) -> None:
        kind, body = record.get("type"), as_object(record.get("message"))
        if not kind or (kind == "message" and not body):
            raise BadRecord("not a session entry")
        self.transcript.advance(record.get("timestamp"))
        if kind == "session":
            self.transcript.directory = as_text(record.get("cwd"))
            return
        # The first version has no tree, and a parent may be on a line that was skipped.
        parent = record.get("parentId", "")
        self._newest = None if parent is None else self._newest_at.get(as_text(parent), self._newest)
        # A `compaction` entry adds nothing: behind the proxy, pi would not have compacted.
        if kind in ("custom_message", "branch_summary"):
            self._append([_user_message(record.get("content") or record.get("summary"))])
        elif kind == "message" and body.get("role") == "assistant":
            self._take_response(body)
        elif kind == "message":
            self._append(_input_items(body))
            self._take_tools(body)
        if name := as_text(record.get("id")):
            self._newest_at[name] = self._newest

    def _append(self, items: list[Json]) -> list[Node]:
        nodes: list[Node] = []
        for item in items:
            nodes.append(Node.after(nodes[-1] if nodes else self._newest, item))
        self._newest = nodes[-1] if nodes else self._newest
        return nodes

    def _take_response(self, body: Json) -> None:
        if body.get("stopReason") in ("error", "aborted"):  # pi leaves these out of later requests.
            return
        call = Call(self.transcript.time, as_text(body.get("model")), self._fields, self._newest)
        call.output = self._append(
            [item for block in _blocks(body.get("content")) if (item := _output(block))]
        )
        call.usage = _usage(as_object(body.get("usage")))
        self.transcript.add(call)

    def _take_tools(self, body: Json) -> None:
        added, removed = (_blocks(body.get(name)) for name in ("toolsAdded", "toolsRemoved"))
        if added or removed:
            gone = {as_text(tool.get("name")) for tool in removed}
            tools = {name: tool for name, tool in self._tools.items() if name not in gone}
            tools |= {as_text(tool.get("name")): {"type": "function"} | tool for tool in added}
            self._fields, self._tools = encoded({"tools": list(tools.values())}), tools


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [as_object(block) for block in as_list(content)]


def _parts(content: Any) -> list[Json]:
    return [
        {"type": "input_image", "image_url": f"data:;base64,{as_text(block.get('data'))}"}
        if block.get("type") == "image"
        else {"type": "input_text", "text": as_text(block.get("text"))}
        for block in _blocks(content)
    ]


def _user_message(content: Any) -> Json:
    return {"type": "message", "role": "user", "content": _parts(content)}


def _input_items(body: Json) -> list[Json]:
    role, content = body.get("role"), body.get("content")
    if role == "toolResult":
        call_id = as_text(body.get("toolCallId"))
        return [{"type": "function_call_output", "call_id": call_id, "output": _parts(content)}]
    if role == "system":
        texts = [
            *(block.get("text") for block in _blocks(content)),
            *as_object(body.get("sections")).values(),
        ]
        return [message("developer", "\n\n".join(filter(None, map(as_text, texts))))]
    if role == "bashExecution":
        text = f"Ran {as_text(body.get('command'))}\n{as_text(body.get('output'))}"
        return [] if body.get("excludeFromContext") else [_user_message(text)]
    if role not in ("user", "custom", "hookMessage"):
        raise BadRecord("a message with an unknown role")
    return [_user_message(content)]


def _output(block: Json) -> Json | None:
    if block.get("type") == "toolCall":
        named = {"call_id": as_text(block.get("id")), "name": as_text(block.get("name"))}
        return {"type": "function_call", **named, "arguments": encoded(block.get("arguments")).decode()}
    if block.get("type") == "thinking":
        # With a Responses provider, the signature is the reasoning item itself.
        item = wire.load_object(as_text(block.get("thinkingSignature")).encode())
        summary = [{"type": "summary_text", "text": as_text(block.get("thinking"))}]
        return item if item.get("type") == "reasoning" else {"type": "reasoning", "summary": summary}
    return message("assistant", as_text(block.get("text"))) if block.get("type") == "text" else None


def _usage(usage: Json) -> Usage | None:
    plain, cached, written = (as_count(usage.get(name)) for name in ("input", "cacheRead", "cacheWrite"))
    tokens = plain + cached + written
    return Usage(tokens, cached, written, as_count(usage.get("output"))) if tokens else None
