"""The rules that a list of items must obey, whoever sends it."""

from tests.standin.items import ID_PREFIXES, as_items, type_of

ANSWERED_BY_OUTPUT = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "shell_call",
    "apply_patch_call",
    "clock_call",
    "video_metadata_call",
    "video_read_call",
    "local_shell_call",
    "program",
)
CALL_OF_OUTPUT = {f"{call}_output": call for call in ANSWERED_BY_OUTPUT} | {
    "tool_search_output": "tool_search_call",
    "mcp_approval_response": "mcp_approval_request",
}
CALLS = set(CALL_OF_OUTPUT.values())
# A reference may stand for anything, so only its resolved item can be judged.
REASONING_FOLLOWERS = CALLS | {"reasoning", "item_reference", "mcp_list_tools", "agent_message"}
ROLES = ("user", "assistant", "system", "developer")
MAX_ITEMS = 16_384
MAX_TEXT = 10_485_760


def validate(items, reasoning_of=None):
    """Return the provider's complaint about these items, or None.

    `reasoning_of` maps the id of each item that the provider issued to the reasoning before it.
    """
    items = as_items(items)
    return (
        malformed(items)
        or _misplaced_trigger(items)
        or _bad_id(items)
        or _unpaired(items)
        or _stranded_reasoning(items)
        or _lost_reasoning(items, reasoning_of or {})
    )


def malformed(items):
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return "Invalid type for 'input': expected a string or an array of objects."
    if len(items) > MAX_ITEMS:
        return f"Invalid 'input': array too long. Expected an array with maximum length {MAX_ITEMS}."
    for index, item in enumerate(items):
        kind = type_of(item)
        for name in ("type", "id", "call_id", "encrypted_content"):
            if not isinstance(item.get(name) or "", str):
                return f"Invalid type for 'input[{index}].{name}': expected a string."
        required = {"message": "content", "reasoning": "summary", "compaction": "encrypted_content"}.get(kind)
        if required and item.get(required) is None:
            return f"Missing required parameter: 'input[{index}].{required}'."
        if kind == "message" and (complaint := _bad_message(item)):
            return f"Invalid value in 'input[{index}]': {complaint}"
        for name, most in (("call_id", 64), ("content", MAX_TEXT), ("output", MAX_TEXT)):
            if isinstance(item.get(name), str) and len(item[name]) > most:
                return f"Invalid 'input[{index}].{name}': string too long."
    return None


def _bad_message(item):
    if item.get("role") not in ROLES:
        return f"'{item.get('role')}' is not a role."
    wrong = "input_text" if item["role"] == "assistant" else "output_text"
    parts = item["content"] if isinstance(item["content"], list) else []
    if any(not isinstance(part, dict) or part.get("type") == wrong for part in parts):
        return f"'{wrong}' is not supported in a message whose role is '{item['role']}'."
    return None


def _misplaced_trigger(items):
    if any(item.get("type") == "compaction_trigger" for item in items[:-1]):
        return "The 'compaction_trigger' item must be the final input item."
    return None


def _bad_id(items):
    seen = set()
    for index, item in enumerate(items):
        kind, item_id = type_of(item), item.get("id")
        if not item_id or kind == "local_shell_call_output":  # whose `id` names its call
            continue
        if item_id in seen:
            return f"Duplicate item found with id {item_id}. Remove duplicate items from your input."
        seen.add(item_id)
        if not item_id.startswith(prefix := ID_PREFIXES.get(kind, "")):
            return f"Invalid 'input[{index}].id': '{item_id}'. Expected an ID that begins with '{prefix}'."
    return None


def _pairing_key(kind, item):
    if kind == "mcp_approval_request":
        return item.get("id")
    if kind == "local_shell_call_output":
        return item.get("call_id") or item.get("id")
    return item.get("approval_request_id") or item.get("call_id")


def _unpaired(items):
    made, waiting = set(), {}
    for item in items:
        kind = type_of(item)
        key = _pairing_key(kind, item)
        if program := (item.get("caller") or {}).get("caller_id"):
            if ("program", program) not in made:
                return f"No program found for {kind.replace('_', ' ')} with caller_id {program}."
            waiting.pop(("program", program), None)  # it stays open while its own calls are answered
        if kind in CALLS and key:
            made.add((kind, key))
            if not item.get("async"):
                waiting[kind, key] = True
        elif kind == "mcp_call" and item.get("approval_request_id"):
            if ("mcp_approval_request", key) not in made:
                return f"No approval request found for mcp call with approval_request_id {key}."
        elif kind in CALL_OF_OUTPUT:
            call = CALL_OF_OUTPUT[kind], key
            waiting.pop(call, None)
            delivered_task = kind == "function_call_output" and item.get("name")
            hosted_search = kind == "tool_search_output" and not key
            if call not in made and not delivered_task and not hosted_search:
                return f"No tool call found for {kind.replace('_', ' ')} with call_id {key}."
    for kind, key in waiting:
        return f"No tool output found for {kind.replace('_', ' ')} {key}."
    return None


def _stranded_reasoning(items):
    for item, follower in zip(items, [*items[1:], {"role": "user"}], strict=False):
        if item.get("type") != "reasoning":
            continue
        kind = type_of(follower)
        if not (kind in REASONING_FOLLOWERS or kind.endswith("_call") or follower.get("role") == "assistant"):
            return (
                f"Item '{item.get('id')}' of type 'reasoning' was provided "
                "without its required following item."
            )
    return None


def _lost_reasoning(items, reasoning_of):
    latest = None
    for item in items:
        if item.get("type") == "reasoning":
            latest = item.get("id")
        elif (needed := reasoning_of.get(item.get("id"))) and needed != latest:
            return (
                f"Item '{item['id']}' of type '{type_of(item)}' was provided "
                f"without its required 'reasoning' item: '{needed}'."
            )
    return None
