"""The stream of events that spells out a finished response."""

DELTA_CHARACTERS = 40
# Item type -> (the field that is streamed, the stem of its events' names)
STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")


def unfinished(response, status="in_progress"):
    blank = {"output": [], "usage": None, "error": None, "incomplete_details": None}
    return {**response, **blank, "status": status}


def opening_events(response):
    return [
        {"type": f"response.{name}", "response": unfinished(response)} for name in ("created", "in_progress")
    ]


def events_of(response, *, empty_output=False):
    yield from opening_events(response)
    for index, item in enumerate(response["output"]):
        yield {"type": "response.output_item.added", "output_index": index, "item": _opened(item)}
        for event in _content_events(item):
            yield {**event, "item_id": item["id"], "output_index": index}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    final = {**response, "output": []} if empty_output else response
    yield {"type": f"response.{response['status']}", "response": final}


def _opened(item):
    if item["type"] in STREAMED_FIELDS:
        return {**item, "status": "in_progress", STREAMED_FIELDS[item["type"]][0]: ""}
    if item["type"] == "message":
        return {**item, "status": "in_progress", "content": []}
    if item["type"] == "reasoning":
        return {"type": "reasoning", "id": item["id"], "summary": []}
    return item


def _content_events(item):
    if item["type"] in STREAMED_FIELDS:
        field, stem = STREAMED_FIELDS[item["type"]]
        yield from _text_events(stem, field, item.get(field, ""), {})
    elif item["type"] == "message":
        for index, part in enumerate(item["content"]):
            field = "refusal" if part["type"] == "refusal" else "text"
            place = {"content_index": index, "logprobs": []}
            yield from _part_events("response.content_part", f"response.{part['type']}", field, part, place)
    elif item["type"] == "reasoning":
        for index, part in enumerate(item["summary"]):
            stem, place = "response.reasoning_summary", {"summary_index": index}
            yield from _part_events(f"{stem}_part", f"{stem}_text", "text", part, place)
    elif item["type"] == "compaction":
        yield {"type": "response.compaction.compacting"}


def _part_events(part_stem, text_stem, field, part, place):
    yield {"type": f"{part_stem}.added", "part": {**part, field: ""}, **place}
    yield from _text_events(text_stem, field, part[field], place)
    yield {"type": f"{part_stem}.done", "part": part, **place}


def _text_events(stem, field, text, place):
    step = max(DELTA_CHARACTERS, len(text) // 50)
    for start in range(0, len(text), step):
        yield {"type": f"{stem}.delta", "delta": text[start : start + step], **place}
    yield {"type": f"{stem}.done", field: text, **place}
