"""Hidden steps: telling them from what the client sees, and finding the response that they belong to."""

from collections import Counter

from blake3 import blake3

from proxy.history.outline import History
from proxy.recall.recalled import MARKER
from proxy.responses import wire
from proxy.responses.items import RECALL_TOOL, SET_ASIDE_AGAIN, Kind, names_recall, pair_key, text_of, type_of
from proxy.responses.wire import Json, as_list, as_object, as_text

Signature = tuple[tuple[str, bytes], ...]


def is_recall(item: Json) -> bool:
    return item.get("name") == RECALL_TOOL and item.get("type") == "function_call"


def ends_in_recall(items: list[Json]) -> bool:
    """Whether a recall among them has no result."""
    newest = {pair_key(i): i for i in items if is_recall(i) or type_of(i) == "function_call_output"}
    return any(map(is_recall, newest.values()))


def result_for(call_id: str, output: str | list[Json]) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def signature_of(shown: list[Json]) -> Signature:
    """Reasoning is left out, because clients drop it."""
    return tuple(
        (as_text(item.get("id")), _digest(item)) for item in shown if item.get("type") != "reasoning"
    )


def end_of_response(history: History, start: int, signature: Signature) -> int:
    """Where the response ends that stands in `history` from `start` on, or 0 if it is another."""
    kinds, at = history.outline.kinds, start
    for item_id, digest in signature:
        while at < len(kinds) and kinds[at] == Kind.REASONING:
            at += 1
        item = history.value(at) if at < len(kinds) else {}
        if not (item_id == item.get("id") if type_of(item) == "item_reference" else digest == _digest(item)):
            return 0
        at += 1
    return at


def _digest(item: Json) -> bytes:
    """Looser than a fingerprint: no client sends an output back just as it got it."""
    arguments = as_text(item.get("arguments") or item.get("input"))
    parts = as_list(item.get("content"))
    text = text_of(item) or "".join(as_text(as_object(part).get("refusal")) for part in parts)
    said = [
        type_of(item),
        item.get("role"),
        pair_key(item),
        wire.load_object(arguments.encode()),
        text.split(),
    ]
    return blake3(wire.canonical(said)).digest(12)


def without_trace(items: list[Json], offer: str, *, is_input: bool) -> list[Json]:
    """A provider's items, oldest first, less the tool's declaration, calls and results, and our `offer`.

    `is_input`: it is to be sent upstream.
    """
    kept: list[Json] = []
    # A client may have answered one, and some providers give every call the same id.
    awaited = Counter[tuple[str, bool]]()  # calls with no result yet, by id and by whether they are recalls
    is_bare = False  # its response has lost its reasoning, which an id would still ask for
    for item in items:
        is_bare = is_bare and item.get("type") != "reasoning"
        while is_recall(item) and kept and kept[-1].get("type") == "reasoning":
            is_bare = bool(kept.pop())
        key = pair_key(item)
        if type_of(item) == "function_call_output":
            is_clear = bool(awaited[key, True]) != bool(awaited[key, False])
            is_ours = bool(awaited[key, True]) if is_clear else _reads_like_a_result(item)
            awaited[key, is_ours] = max(0, awaited[key, is_ours] - 1)
        else:
            is_ours = is_recall(item) or _is_declaration(item)
            awaited[key, is_recall(item)] += 1
        if not is_ours:
            kept.append(without_id(item) if is_bare and is_input else item)
    return as_list(wire.loads(wire.dumps(kept).replace(offer.encode(), b"")))


def without_id(item: Json) -> Json:
    is_optional = item.get("type") in ("message", "function_call", "custom_tool_call")
    return {name: value for name, value in item.items() if name != "id"} if is_optional else item


def _reads_like_a_result(output: Json) -> bool:
    """Of a recall. A page of a list may begin after the call, or a call of the client's share its id."""
    return text_of(output).startswith((MARKER, SET_ASIDE_AGAIN))


def _is_declaration(item: Json) -> bool:
    return item.get("type") == "additional_tools" and names_recall(item.get("tools"))


def with_tools_mended(response: Json) -> Json:
    """A response echoes `tools`, which may hold ours."""
    if not names_recall(tools := response.get("tools")):
        return response
    return response | {"tools": [tool for tool in as_list(tools) if not names_recall([tool])]}
