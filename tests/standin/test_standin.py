"""The stand-in is only worth having if each of its rules really rejects."""

import asyncio
import gzip
import json

import aiohttp
import openai
import pytest

from tests.standin import OVERFLOW_SHAPES, Fault, Provider, count_tokens, seal, validate
from tests.standin.history import ANSWERED_BY_OUTPUT

USER = {"role": "user", "content": "Hello"}
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "seen"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
TRIGGER = {"type": "compaction_trigger"}
APPROVAL = {"type": "mcp_approval_request", "id": "mcpr_1"}
APPROVED = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1"}
PROGRAM = {"type": "program", "call_id": "p"}
NESTED = {**CALL, "caller": {"type": "program", "caller_id": "p"}}
TOOLS = [{"type": "function", "name": "look", "parameters": {}}]


@pytest.fixture
async def provider():
    async with Provider(trigger=True, compact=True, websocket=True) as provider:
        yield provider


@pytest.fixture
async def client(provider):
    async with openai.AsyncOpenAI(base_url=provider.url, api_key="key", max_retries=0) as client:
        yield client


async def post(provider, route="", headers=None, data=None, **body):
    data = data or json.dumps({"model": "m", "input": [USER], **body})
    async with aiohttp.request(
        "POST", f"{provider.url}/responses{route}", data=data, headers=headers
    ) as reply:
        await reply.read()
    return provider.calls[-1]


def answered(call):
    return {**OUTPUT, "call_id": call.output[-1]["call_id"]}


@pytest.mark.parametrize("kind", ANSWERED_BY_OUTPUT)
def test_every_call_type_is_paired(kind):
    call, output = {"type": kind, "call_id": "a"}, {"type": f"{kind}_output", "call_id": "a"}
    assert validate([USER, call, output]) is None
    assert "No tool output found" in validate([USER, call])
    assert "No tool call found" in validate([USER, output])


@pytest.mark.parametrize(
    ("items", "complaint"),
    [
        ([OUTPUT, CALL], "No tool call found"),
        ([APPROVAL], "No tool output found"),
        ([APPROVED], "No tool call found"),
        ([NESTED, OUTPUT], "No program found"),
        ([REASONING, USER], "required following item"),
        ([USER, REASONING], "required following item"),
        ([{"type": "reasoning"}, CALL, OUTPUT], "summary"),
        ([{**USER, "id": "msg_1"}] * 2, "Duplicate item"),
        ([{**CALL, "id": "msg_1"}, OUTPUT], "begins with 'fc'"),
        ([TRIGGER, USER], "final input item"),
        ([{"role": "assistant", "content": [{"type": "input_text", "text": ""}]}], "input_text"),
        ([USER] * 16_385, "array too long"),
    ],
)
def test_invalid_histories(items, complaint):
    assert complaint in validate(items)


@pytest.mark.parametrize(
    "items",
    [
        [USER, {**CALL, "async": True}, USER],
        [{"type": "function_call_output", "name": "delegate", "output": "a task"}],
        [{"type": "local_shell_call", "call_id": "a"}, {"type": "local_shell_call_output", "id": "a"}],
        [APPROVAL, APPROVED],
        [PROGRAM, NESTED, OUTPUT],
        [REASONING, CALL, OUTPUT, {"type": "something_new"}, TRIGGER],
    ],
)
def test_valid_histories(items):
    assert validate(items) is None


def test_counts():
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:" + "A" * 9000}]}
    assert count_tokens([USER, image]) == 5 + 1004
    assert count_tokens({"input": "Hello", "instructions": "Be brief"}) == 7


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "not found"),
        ({"input": [{"type": "compaction", "encrypted_content": seal("other")}]}, "could not be verified"),
        ({"previous_response_id": "resp_1"}, "not found"),
        ({"max_output_tokens": 1}, "max_output_tokens"),
        ({"route": "/compact", "store": False}, "Unknown parameter"),
        ({"route": "/compact", "input": [{"type": "configuration_update"}]}, "configuration_update"),
        ({"route": "/compact", "input": [CALL]}, "No tool output found"),
        ({"headers": {"x-compaction": "off"}}, "Unknown header"),
        ({"headers": {"Content-Encoding": "gzip"}}, "Content-Encoding"),
        ({"data": gzip.compress(b"{}", mtime=0)}, "could not parse"),
    ],
)
async def test_invalid_requests(provider, request_, complaint):
    call = await post(provider, **request_)
    assert complaint in call.rejection
    assert call.status >= 400
    assert provider.rejections == [call]


async def test_issued_items_need_their_reasoning_and_organisation(provider):
    first = await post(provider, tools=TOOLS, store=False)
    thought, call = first.output
    assert (await post(provider, input=[thought, call, answered(first)])).accepted
    assert (await post(provider, input=[{**call, "id": None}, answered(first)])).accepted
    assert "required 'reasoning'" in (await post(provider, input=[call, answered(first)])).rejection
    assert "not found" in (await post(provider, input=[{"id": thought["id"]}])).rejection
    foreign = await post(provider, input=[thought, call, answered(first)], headers={"Authorization": "b"})
    assert "could not be verified" in foreign.rejection


async def test_unsupported_features_are_not_rejections(provider):
    provider.trigger = provider.compact = False
    await post(provider, input=[USER, TRIGGER])
    await post(provider, "/compact")
    await post(provider, context_management=[{"type": "compaction"}])
    assert [call.status for call in provider.calls if call.unsupported] == [400, 404, 400]
    assert not provider.rejections


async def test_stream_only(provider):
    provider.stream_only = True
    for body in (
        {"store": False},
        {"stream": True},
        {"stream": True, "store": False, "max_output_tokens": 99},
    ):
        assert (await post(provider, **body)).rejection
    body = {"model": "m", "input": "Hello", "stream": True, "store": False}
    async with aiohttp.request("POST", f"{provider.url}/responses", json=body) as reply:
        assert "Content-Type" not in reply.headers
        assert json.loads((await reply.text()).rpartition("data: ")[2])["response"]["output"] == []


@pytest.mark.parametrize("shape", OVERFLOW_SHAPES)
async def test_overflow(provider, shape):
    provider.window, provider.overflow = 4, shape
    for stream in (False, True):
        assert (await post(provider, stream=stream)).overflow
    assert len(provider.rejections) == 2


async def test_cache_and_its_breaks(provider):
    first = await post(provider, tools=TOOLS)
    second = await post(
        provider, tools=TOOLS, input=[answered(first)], previous_response_id=first.response_id
    )
    assert second.input == [USER, *first.output, answered(first)]
    assert (second.cached_tokens, provider.cache_breaks()) == (first.input_tokens, 0)
    third = await post(provider, input="Something else")
    assert (third.cached_tokens, provider.cache_breaks()) == (0, 1)


@pytest.mark.parametrize("compress", [None, "gzip", "zstd"])
async def test_streams_survive_awkward_framing(provider, compress):
    provider.compress, provider.chunk_size, provider.line_ending = compress, 7, "\r\n"
    body = {"model": "m", "input": "Hello", "stream": True}
    async with aiohttp.request("POST", f"{provider.url}/responses", json=body) as reply:
        assert reply.headers.get("Content-Encoding") == compress
        assert "event: response.completed\r\n" in await reply.text()


async def test_faults_apply_in_order(provider, client):
    provider.faults += [Fault("status", on="side"), Fault("cut", after=2), Fault("status", status=429)]
    with pytest.raises(aiohttp.ClientPayloadError):
        await post(provider, stream=True)
    assert [(await post(provider)).status for _ in range(2)] == [429, 200]
    assert [fault.on for fault in provider.faults] == ["side"]
    assert not any(call.cancelled for call in provider.calls)


async def test_a_hang_up_is_recorded(provider, client):
    provider.faults.append(Fault("stall", seconds=60, after=1))
    async with await client.responses.create(model="m", input="Hello", stream=True) as stream:
        await anext(stream)
    while not provider.counters["calls"]:
        await asyncio.sleep(0.01)
    assert provider.calls[0].cancelled


async def test_stored_responses(provider, client):
    queued = await client.responses.create(model="m", input=[USER] * 45, background=True)
    polls = [(await client.responses.retrieve(queued.id)).status for _ in range(2)]
    assert [queued.status, *polls] == ["queued", "in_progress", "completed"]
    resumed = await client.responses.retrieve(queued.id, stream=True, starting_after=3)
    assert (await anext(resumed)).sequence_number == 4
    assert len([item async for item in client.responses.input_items.list(queued.id)]) == 45
    await client.responses.delete(queued.id)
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve(queued.id)


async def test_context_management_shrinks_a_conversation(provider, client):
    provider.context_management = True
    provider.organisation = lambda headers: "one for every key"
    conversation = await client.conversations.create()
    managed = [{"type": "compaction", "compact_threshold": 4000}]
    for _ in range(6):
        await post(provider, conversation=conversation.id, input="word " * 3000, context_management=managed)
    assert count_tokens(provider.calls[-1].input) > provider.window
    assert not provider.rejections


async def test_websocket_chains_lanes_and_steering(provider):
    async def until_end(socket):
        while (event := await socket.receive_json())["type"] not in ("response.completed", "error"):
            pass
        return event

    create = {"type": "response.create", "model": "m", "input": [USER], "store": False, "stream_id": "a"}
    async with aiohttp.ClientSession() as session:
        async with session.ws_connect(f"{provider.url}/responses") as socket:
            await socket.send_json({**create, "generate": False})
            warm = (await until_end(socket))["response"]["id"]
            await socket.send_json({**create, "previous_response_id": warm})
            first = (await until_end(socket))["response"]["id"]
            await socket.send_json({"type": "response.steer", "previous_response_id": first, "input": "No"})
            assert (await socket.receive_json())["type"] == "response.steer.accepted"
            assert (await until_end(socket))["stream_id"] == "a"
            assert [item["role"] for item in provider.calls[-1].input] == [
                "user",
                "user",
                "assistant",
                "user",
            ]
        async with session.ws_connect(f"{provider.url}/responses") as socket:
            await socket.send_json({**create, "previous_response_id": first})
            assert (await until_end(socket))["error"]["code"] == "previous_response_not_found"
