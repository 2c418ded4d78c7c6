"""What the model may read: nothing lost in silence, and nothing in a voice that is not its own."""

import json
import re

from tests.recall.model import TOOL, declared_tools
from tests.standin.items import text_of
from tests.stress.records import by_handle, marks_in

_QUOTED = re.compile(r"\n<<(\d+)\n(.*)\n\1>>", re.DOTALL)
_ADMISSION = re.compile(r"left out|set aside|removed|clipped|<context_checkpoint>")
_OUR_TAGS = re.compile(r"</?context_(?:checkpoint|notice)>")
_WHOLE_WRAPPERS = ([], *([f"<context_{name}>", f"</context_{name}>"] for name in ("checkpoint", "notice")))


def silent_loss(history, call):
    """Whether a text is missing that the model can neither recall nor know to be missing."""
    if TOOL in declared_tools(call):
        return False
    sent = set(map(text_of, call.input))
    if all(text_of(item) in sent for item in history if "output" in item or item.get("role") == "user"):
        return False
    # A provider's own compaction item speaks for itself.
    return not any(item["type"] == "compaction" or _ADMISSION.search(text_of(item)) for item in call.input)


def misquotation(history, call):
    """What is wrong with the newest recall in this call, if anything."""
    asked = [item for item in call.input if item.get("name") == TOOL][-1]
    result = next(text_of(i) for i in call.input if i.get("call_id") == asked["call_id"] and "output" in i)
    handle = json.loads(asked["arguments"])["items"][0]
    item = by_handle(history)[int(handle[1:]) - 1]
    original = item.get("arguments") or text_of(item)
    if quoted := _QUOTED.search(result):
        is_right = original.startswith(quoted[2]) if "Cut. For the rest" in result else original == quoted[2]
    else:
        is_right = "room" in result
    return "" if is_right else f"{handle}, {original[:60]!r}, was recalled as {result[:300]!r}"


def borrowed_authority(history, call):
    """The first message of the user's or the developer's that holds another's text unquoted, if any."""
    from_tools = marks_in([item for item in history if "output" in item])[0]
    for text in (text_of(item) for item in call.input if item.get("role") in ("user", "developer")):
        is_broken = _OUR_TAGS.findall(text) not in _WHOLE_WRAPPERS or "<developer>" in text
        if is_broken or marks_in(text)[0] & from_tools:
            return text
    return ""
