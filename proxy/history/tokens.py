"""Token counts: text with tiktoken; images, files and ciphertext by kind."""

import base64
import gzip
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import tiktoken
from msgspec import Struct

from proxy import faults
from proxy.responses import wire
from proxy.responses.items import IMAGE_TYPES, is_media, type_of
from proxy.responses.wire import Json, as_text

ITEM_OVERHEAD = 4
# One pixel, which stands in where an image cannot give way to text.
BLANK_IMAGE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
_IMAGE_TOKENS = {"low": 256, "original": 10_000}
_RESIZED_IMAGE_TOKENS = 1844
_FILE_TOKENS = 2000
_FILE_CHARACTERS_PER_TOKEN = 100
_SLICE_CHARACTERS = 16_384  # A very long run of one character overflows the tokenizer's stack.
_NOT_READ = frozenset(
    {"type", "id", "call_id", "role", "status", "phase", "annotations", "logprobs"}
    | {"internal_chat_message_metadata_passthrough"}
)

# How o200k_base splits text before it merges bytes.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_loading = threading.Lock()
_encodings: list[tiktoken.Encoding] = []


def load_tokenizer() -> tiktoken.Encoding:
    """Slow the first time, so call it off the event loop."""
    with _loading:
        if not _encodings:
            packed = resources.files("proxy.history") / "vocabulary" / "o200k_base.tiktoken.gz"
            with packed.open("rb") as file, gzip.open(file) as lines:
                ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
            _encodings.append(
                tiktoken.Encoding("o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
            )
            ranks.clear()  # The tokenizer has its own copy, and keeps this one only to be pickled.
        return _encodings[0]


def count_text(text: str) -> int:
    try:
        encode = (_encodings[0] if _encodings else load_tokenizer()).encode_ordinary
        if len(text) <= _SLICE_CHARACTERS:
            return len(encode(text))
        return sum(
            len(encode(text[at : at + _SLICE_CHARACTERS])) for at in range(0, len(text), _SLICE_CHARACTERS)
        )
    except Exception as error:
        faults.survived("tokenizer", error)
        return len(text.encode()) // 3


def count_field(raw: wire.Bytes) -> int:
    """`instructions`, `tools` or `text`."""
    value = wire.loads(raw)
    return count_text(value if isinstance(value, str) else wire.dumps(value).decode()) if value else 0


class Size(Struct, gc=False):
    tokens: int = ITEM_OVERHEAD
    hidden: int = 0  # the part of `tokens` that is not text
    images: int = 0
    unmeasured: bool = False  # only the provider knows the true size


def measure_item(item: Json, count: Callable[[str], int] = count_text) -> Size:
    name = type_of(item)
    size = Size(unmeasured=name == "item_reference")
    texts: list[str] = []
    if name == "image_generation_call" and item.get("result"):
        item = item | {"result": {"type": "input_image", "image_url": item["result"]}}
    _gather(item, texts, size)
    size.tokens += size.hidden + count("\n".join(texts))
    return size


def _gather(value: Any, texts: list[str], size: Size) -> None:
    if isinstance(value, str):
        texts.append(value)
    elif isinstance(value, list):
        for inner in value:
            _gather(inner, texts, size)
    elif isinstance(value, dict) and not is_media(value):
        for name, inner in value.items():
            if name in _NOT_READ:
                continue
            if name == "encrypted_content":
                # Base64 around an envelope of some 650 bytes, at four bytes a token.
                size.hidden += max(0, len(as_text(inner)) * 3 // 4 - 650) // 4
            elif name == "tools":
                texts.append(wire.dumps(inner).decode())
            else:
                _gather(inner, texts, size)
    elif isinstance(value, dict) and value["type"] in IMAGE_TYPES:
        is_blank = as_text(value.get("image_url")).endswith(BLANK_IMAGE)
        size.images += not is_blank
        detail = "low" if is_blank else as_text(value.get("detail"))
        size.hidden += _IMAGE_TOKENS.get(detail, _RESIZED_IMAGE_TOKENS)
    elif isinstance(value, dict):
        size.unmeasured = True
        size.hidden += max(_FILE_TOKENS, len(wire.dumps(value)) // _FILE_CHARACTERS_PER_TOKEN)
