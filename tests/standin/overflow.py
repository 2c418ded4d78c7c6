"""How each provider says that a prompt is too long."""

import json

from tests.standin.refusals import error_body

MESSAGE = "Your input exceeds the context window of this model. Please adjust your input and try again."
OPENAI_ERROR = error_body(MESSAGE, "context_length_exceeded", "input")

IN_STREAM_SHAPES = ("openai_stream_nested", "openai_stream_flat", "openai_stream_failed")
# These look like success: a length stop with no text, or an answer to a prompt whose start was dropped.
SILENT_OVERFLOW_SHAPES = ("openai_incomplete", "openrouter_length_stop", "ollama_silent")


def error_replies(tokens, window, cap=0):
    """Map each shape that is an HTTP error to (status, body)."""
    maximum = f"maximum context length is {window} tokens."
    gemini = f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window})."

    def error(message, **fields):
        return {"error": {"message": message, **fields}}

    return {
        "openai": (400, OPENAI_ERROR),
        "azure": (
            400,
            error_body(f"This model's {maximum} However, your messages resulted in {tokens} tokens."),
        ),
        "vllm": (
            400,
            error(
                f"The engine prompt length {tokens} exceeds the max_model_len {window}. "
                "Please reduce prompt.",
                type="invalid_request_error",
                param="input",
                code=400,
            ),
        ),
        "llama_cpp": (
            400,
            error(
                f"request ({tokens} tokens) exceeds the available context size ({window} tokens), "
                "try increasing it",
                type="exceed_context_size_error",
                code=400,
                n_prompt_tokens=tokens,
                n_ctx=window,
            ),
        ),
        "llama_cpp_500": (500, error("Context size has been exceeded.", type="server_error", code=500)),
        "ollama": (400, error_body("the prompt is longer than the context length currently available")),
        "ollama_too_long": (
            400,
            error_body(f"prompt too long; exceeded max context length by {tokens - window} tokens"),
        ),
        "lm_studio": (
            400,
            error("The number of tokens to keep from the initial prompt is greater than the context length"),
        ),
        "lm_studio_string": (
            400,
            {
                "error": f"Trying to keep the first {tokens} tokens when context the overflows. However, the "
                f"model is loaded with context length of only {window} tokens, which is not enough."
            },
        ),
        "openrouter": (
            400,
            error(
                f"This endpoint's {maximum} However, you requested about {tokens + cap} tokens"
                + (f" ({tokens} of text input, {cap} in the output)." if cap else "."),
                code="invalid_prompt",
            ),
        ),
        "litellm": (
            400,
            error_body(f"litellm.ContextWindowExceededError: OpenAIException - {MESSAGE}", "400", type=None),
        ),
        "bedrock": (
            400,
            error_body(f"prompt tokens ({tokens}) exceed model maximum ({window})", "validation_error"),
        ),
        "bedrock_openai": (400, error_body(MESSAGE, "context_length_exceeded")),
        "copilot": (
            400,
            error(
                f"prompt token count of {tokens} exceeds the limit of {window}",
                code="model_max_prompt_tokens_exceeded",
            ),
        ),
        "vllm_newer": (
            400,
            error(
                f"You passed {tokens} input tokens and requested 0 output tokens. "
                f"However, the model's context length is only {window} tokens."
            ),
        ),
        "xai": (
            400,
            {
                "error": f"This model's maximum prompt length is {window} "
                f"but the request contains {tokens} tokens."
            },
        ),
        "gemini": (400, error(gemini)),
        "gateway_code": (400, error("Request failed.", code="context length exceeded")),
        "gateway_nested": (
            400,
            error("Provider returned error", metadata={"raw": json.dumps(error(gemini))}),
        ),
        "bedrock_too_long": (400, {"message": "Input is too long for requested model."}),
    }


OVERFLOW_SHAPES = (*error_replies(0, 0), *IN_STREAM_SHAPES, *SILENT_OVERFLOW_SHAPES)
