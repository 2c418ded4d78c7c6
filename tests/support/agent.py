"""A client that runs a tool loop over HTTP, and the plain calls that it is made of."""

import json
from dataclasses import dataclass, field

import aiohttp

MODEL = "test-model"
KEY = {"Authorization": "Bearer test-key"}
TOOL = {"type": "function", "name": "read", "parameters": {"type": "object", "properties": {}}}


def user(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def words(tokens, tag="word"):
    """About so many tokens, if `tag` is one."""
    return f" {tag}" * tokens


def tool_pair(number, tokens=500):
    call = {"type": "function_call", "call_id": f"call_{number}", "name": "read", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": f"call_{number}", "output": words(tokens)}]


def worked_history(pairs, tokens=500, task="Do the task."):
    return [user(task), *(item for number in range(pairs) for item in tool_pair(number, tokens))]


@dataclass
class Result:
    status: int
    headers: dict
    raw: bytes = field(repr=False)

    @property
    def events(self):
        lines = self.raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        return [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]

    @property
    def json(self):
        """The document, or the response in a stream's last event."""
        return json.loads(self.raw) if self.raw.startswith(b"{") else self.events[-1]["response"]

    @property
    def output(self):
        done = [event["item"] for event in self.events if event["type"] == "response.output_item.done"]
        return done or self.json["output"]

    @property
    def action(self):
        return self.headers.get("x-compaction-action")


async def call(method, url, headers=None, **options):
    async with aiohttp.request(method, url, headers=KEY | (headers or {}), **options) as reply:
        return Result(reply.status, reply.headers, await reply.read())


async def post(base_url, route="/responses", headers=None, **body):
    return await call("POST", base_url + route, headers, json={"model": MODEL, **body})


async def ask_over_a_socket(base_url, text, headers):
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.ws_connect(f"{base_url}/responses") as socket,
    ):
        await socket.send_json({"type": "response.create", "model": MODEL, "input": text})
        while (await socket.receive_json())["type"] != "response.completed":
            pass


class Agent:
    """Resends its history, or with `chained` sends only what is new. `fields` go into every request."""

    def __init__(self, url, task="Do the task.", *, chained=False, tokens=500, headers=None, **fields):
        self.url, self.chained, self.tokens, self.headers = url, chained, tokens, headers
        self.fields = {"instructions": "Be brief.", "tools": [TOOL], **fields}
        self.history, self.new, self.previous_id, self.results = [], [user(task)], None, []

    def request(self):
        if self.chained and self.previous_id:
            return {**self.fields, "previous_response_id": self.previous_id, "input": self.new}
        return {**self.fields, "input": self.history + self.new}

    def take(self, response_id, output):
        self.history, self.previous_id = self.history + self.new + output, response_id
        self.new = [
            {"type": "function_call_output", "call_id": item["call_id"], "output": words(self.tokens)}
            for item in output
            if item["type"] == "function_call"
        ]

    async def step(self, headers=None):
        """One request, which must succeed."""
        result = await post(self.url, headers=(self.headers or {}) | (headers or {}), **self.request())
        assert result.status == 200 and result.json["status"] == "completed", result.raw[-600:]
        self.take(result.json["id"], result.output)
        self.results.append(result)
        return result

    async def run(self, steps):
        return [await self.step() for _ in range(steps)]
