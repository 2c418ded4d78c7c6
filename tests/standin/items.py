"""Builders and readers for items."""

import json
import secrets

from tests.standin.ciphertext import PREFIX, seal

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fc",
    "custom_tool_call": "ctc",
    "compaction": "cmp",
    "web_search_call": "ws",
}


def new_id(prefix):
    return f"{prefix}_{secrets.token_hex(16)}"


def type_of(item):
    return item.get("type") or ("message" if "role" in item else "item_reference")


def as_items(value):
    return [{"role": "user", "content": value}] if isinstance(value, str) else value or []


def text_of(item):
    content = item.get("content") or item.get("output") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def assistant_message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "content": content}


def reasoning(text="Thinking."):
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def function_call(name, **arguments):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}


def compaction(organisation, prefix=PREFIX):
    return {"type": "compaction", "encrypted_content": seal(organisation, size=800, prefix=prefix)}


def as_listed(item):
    """An item as a provider gives it back: typed, named, and with its text in parts."""
    kind = type_of(item)
    item = {**item, "type": kind, "id": item.get("id") or new_id(ID_PREFIXES.get(kind, "item"))}
    if kind == "message" and isinstance(text := item["content"], str):
        spoken = item["role"] == "assistant"
        item["content"] = (
            assistant_message(text)["content"] if spoken else [{"type": "input_text", "text": text}]
        )
    return item


def as_output(item, organisation):
    """Fill in what a scripted reply left out."""
    item = as_listed(item)
    if item["type"] in ("reasoning", "compaction"):
        item.setdefault("encrypted_content", seal(organisation))
    else:
        item.setdefault("status", "completed")
    if item["type"] == "reasoning":
        item.setdefault("summary", [])
    if item["type"] in ("function_call", "custom_tool_call"):
        item.setdefault("call_id", new_id("call"))
    return item
