"""JSON as clients and providers really write it."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Json = dict[str, Any]
Bytes = bytes | memoryview

_ANY = msgspec.json.Decoder()
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])
_ESCAPE = re.compile(
    rb"\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)

dumps = msgspec.json.Encoder().encode
canonical = msgspec.json.Encoder(order="sorted").encode


class Unreadable(ValueError):
    """Not JSON of the expected shape. The provider, not the proxy, judges such input."""


def mend(data: Bytes) -> bytes:
    """Turn lone surrogates (JavaScript writes one when it cuts an emoji) into U+FFFD. Offsets stay."""
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def decode(data: Bytes, decoder: "msgspec.json.Decoder[T]") -> T:
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(mend(data))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Unreadable(type(error).__name__) from None


def loads(data: Bytes) -> Any:
    return decode(data, _ANY)


def load_object(data: Bytes) -> Json:
    """The object in `data`, or an empty one if it holds anything else."""
    try:
        return as_object(loads(data))
    except Unreadable:
        return {}


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 2**40 else 0


def join(runs: Iterable[Bytes]) -> bytes:
    """A *run* is zero or more array elements with commas between them and no brackets."""
    return b",".join([run for run in runs if len(run)])


def split(run: bytes) -> list[bytes]:
    return [bytes(raw) for raw in decode(b"[" + run + b"]", _ARRAY)]
