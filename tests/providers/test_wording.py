import json

import pytest

from proxy.responses.errors import read_error
from proxy.responses.wording import Excess, Overflow


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("prompt is too long: 213462 tokens > 200000 maximum", Overflow(200_000, 213_462)),
        ("Please reduce the length of the messages or completion.", Overflow()),
        ("invalid params, context window exceeds limit", Overflow()),
        ("Your request exceeded model token limit: 262144 (requested: 291351)", Overflow(262_144, 291_351)),
        (
            "Prompt contains 40,123 tokens, too large for model with 32,768 maximum context length",
            Overflow(32_768, 40_123),
        ),
        ("model_context_window_exceeded", Overflow()),
        ("Range of input length should be [1, 30720]", Overflow()),
        (
            "Input validation error: `inputs` must have less than 4096 tokens. Given: 5021",
            Overflow(4096, 5021),
        ),
        ("The conversation does not fit in the model's memory.", Overflow()),
        ("Token limit reached for this request (id req_8812345).", Overflow()),
        ("输入长度超过了模型的最大上下文", Overflow()),
        ("Request exceeds the maximum size of 32 MB", Excess("bytes", 32_000_000)),
        ("Request body too large: 2400000 bytes, limit 2097152 bytes", Excess("bytes", 2_097_152)),
        ("Too many images in request: 101, maximum allowed: 100", Excess("images", 100)),
        ("At most 4 image(s) may be provided in one prompt.", Excess("images", 4)),
        (
            "Invalid 'input': array too long. Expected maximum length 16384, but got 16390.",
            Excess("items", 16_384),
        ),
        ("Too many tokens, please wait before trying again.", None),
        ("Request too large for model on tokens per minute (TPM): Limit 6000, Requested 9000", None),
        ("max_tokens is too large: 90000. This model supports at most 16384 completion tokens.", None),
        ("Invalid 'max_output_tokens': integer above maximum value. Expected a value <= 128000.", None),
        ("Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.", None),
        ("Invalid 'tools': array too long. Expected an array with maximum length 128.", None),
        ("messages.3.content.0.image: image exceeds 5 MB maximum", None),
        ("context deadline exceeded", None),
        ("No tool output found for function call call_1.", None),
    ],
)
@pytest.mark.parametrize("status", [400, 422])
def test_a_refusal_is_judged_by_what_it_says_wherever_that_stands(text, meaning, status):
    nested = {
        "message": "Provider returned error",
        "metadata": {"raw": json.dumps({"error": {"message": text}})},
    }
    for document in (text, {"error": text}, {"detail": [{"msg": text}]}, {"error": nested}):
        error = read_error(status, document)
        assert (error.overflow or error.excess) == meaning
    assert not read_error(429, text).is_too_large


def test_413_is_about_bytes_unless_it_says_otherwise():
    assert read_error(413, "").excess == Excess("bytes")
    assert read_error(413, "Prompt has too many tokens.").overflow
    assert not read_error(413, "Request too large on tokens per minute").is_too_large


def test_an_echo_of_the_request_is_no_statement():
    echo = {"msg": "Field required", "input": [{"content": "My prompt exceeds the context window."}]}
    assert not read_error(422, {"detail": [echo]}).is_too_large
