"""Errors: recognising a provider's, and wording our own."""

import re
from dataclasses import dataclass
from typing import Any

from proxy.responses import wire
from proxy.responses.wire import Json, as_count, as_object, as_text

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|ContextWindowExceeded|exceeds the context window"
    r"|maximum context length|max_model_len|available context size|^[^\w\n]*context size"
    r"|(?:longer|greater) than the context length|max context length|trying to keep the first"
    r"|exceeds? model maximum|(?:input|prompt) (?:is )?too long",
    re.IGNORECASE | re.MULTILINE,
)
_STATED_WINDOW = re.compile(
    r"(?:maximum context length is|max_model_len(?: of)?|model maximum|context size"
    r"|context length of(?: only)?)"
    r"[ (]+(\d[\d,]{2,10})",
    re.IGNORECASE,
)
_STATED_SIZE = re.compile(r"(?:prompt length|prompt tokens|resulted in)[ (]+(\d[\d,]{2,10})", re.IGNORECASE)
_STATED_OUTPUT = re.compile(r"(\d{1,9}) in the (?:output|completion)")
_PERMANENT_CODES = frozenset({"insufficient_quota", "usage_limit_reached", "usage_not_included"})
_PASSING_CODES = frozenset(
    {"", "server_error", "server_is_overloaded", "rate_limit_exceeded", "slow_down", "vector_store_timeout"}
)


@dataclass(slots=True, frozen=True)
class Overflow:
    """The input did not fit. Zero stands for a figure that the provider did not give."""

    window: int = 0
    tokens: int = 0


@dataclass(slots=True, frozen=True)
class ProviderError:
    status: int  # 200 inside a stream, 0 if there was no answer
    code: str = ""
    message: str = ""  # may quote content: never log it
    overflow: Overflow | None = None

    @property
    def refused_ciphertext(self) -> bool:
        return self.code == "invalid_encrypted_content"

    @property
    def refused_credential(self) -> bool:
        return self.status == 401  # A 403 may be about one model or route only.

    @property
    def is_passing(self) -> bool:
        if self.overflow or self.code in _PERMANENT_CODES:
            return False
        if self.status == 200:
            return self.code in _PASSING_CODES
        return self.status in (0, 408, 409, 429) or (self.status >= 500 and self.status != 501)

    @property
    def may_be_unsupported(self) -> bool:
        """A lacking feature looks like this, but so does a bad history."""
        specific = self.overflow or self.refused_ciphertext or self.code in _PERMANENT_CODES
        return not specific and not self.is_passing and self.status in (200, 400, 404, 405, 422, 501)

    def __str__(self) -> str:
        code = self.code if re.fullmatch(r"[\w.-]{1,60}", self.code, re.ASCII) else ""
        return f"{f'status {self.status}' if self.status else 'no answer'} {code}".strip()


def read_error(status: int, document: Any) -> ProviderError:
    """`document` is an error body, an `error` event (flat or nested) or a failed response."""
    outer = as_object(document)
    inner = outer.get("error") or outer.get("detail") or document
    error = inner if isinstance(inner, dict) else {"message": inner}
    code = as_text(error.get("code"))[:200]
    message = as_text(error.get("message"))[:4000]
    text = f"{code} {as_text(error.get('type'))[:200]}\n{message}"
    overflow = None
    if status not in (401, 403, 429) and _OVERFLOW.search(text):
        window = as_count(error.get("n_ctx")) or _number(_STATED_WINDOW, message)
        overflow = Overflow(
            # Some providers count the requested output against the window.
            window=max(0, window - _number(_STATED_OUTPUT, message)),
            tokens=as_count(error.get("n_prompt_tokens")) or _number(_STATED_SIZE, message),
        )
    return ProviderError(status, code, message, overflow)


def _number(pattern: re.Pattern[str], message: str) -> int:
    found = pattern.search(message)
    return int(found[1].replace(",", "")) if found else 0


class Refusal(Exception):
    """An error that the proxy itself answers with."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.error: Json = {"message": message, "type": kind, "param": param, "code": code}

    def body(self) -> bytes:
        return wire.dumps({"error": self.error})
