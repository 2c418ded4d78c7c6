"""A tool loop on the `openai` package. Modes: plain, chained, stream, connect, compact."""

import contextlib
import json
import sys

from openai import OpenAI
from task import INSTRUCTIONS, MODEL, TURNS, read_page

PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOL = {"type": "function", "name": "read_page", "parameters": PARAMETERS}
REQUEST = {"model": MODEL, "instructions": INSTRUCTIONS, "tools": [TOOL]}

mode = sys.argv[1]
client = OpenAI(max_retries=10)  # enough to outlast a restart of the proxy


def respond(connection, history, new_items, previous):
    chain = {"previous_response_id": previous.id} if previous else {}
    if mode == "connect":
        connection.response.create(**REQUEST, **chain, input=new_items, store=False)
        for event in connection:
            if event.type == "response.completed":
                return event.response
            if event.type in ("error", "response.failed"):
                break
        sys.exit(f"the response did not complete: {event}")
    if mode == "chained":
        return client.responses.create(**REQUEST, **chain, input=new_items)
    if mode == "stream":
        with client.responses.stream(**REQUEST, input=history + new_items, store=False) as stream:
            return stream.get_final_response()
    return client.responses.create(**REQUEST, input=history + new_items)


def tool_results(response):
    return [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": read_page(**json.loads(item.arguments)),
        }
        for item in response.output
        if item.type == "function_call"
    ]


with client.responses.connect() if mode == "connect" else contextlib.nullcontext() as connection:
    history, response = [], None
    for turn in TURNS:
        new_items = [{"role": "user", "content": turn}]
        while new_items:
            previous, response = response, respond(connection, history, new_items, response)
            if previous and mode in ("chained", "connect") and response.previous_response_id != previous.id:
                sys.exit(f"sent {previous.id} as the previous response, got {response.previous_response_id}")
            history += [*new_items, *response.output]
            new_items = tool_results(response)
        print(response.output_text)
        if mode == "compact":
            history = client.responses.compact(model=MODEL, input=history).output
