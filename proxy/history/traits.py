"""What tells a pruned result from another one: the call that it answers, and how much it says."""

import zlib
from typing import Any

from proxy.responses.items import is_media, pair_key, text_of, type_of
from proxy.responses.wire import Json, as_text

_MEDIA_WEIGHT = 7000  # in characters, about what an image costs


def traits_of(result: Json) -> tuple[int, int]:
    output = result.get("output")
    call = zlib.crc32(f"{type_of(result)} {pair_key(result)}".encode(errors="replace"))
    if isinstance(output, str) and "content" not in result:
        return call, len(output)
    media = filter(is_media, output if isinstance(output, list) else [output])
    return call, min(len(text_of(result)) + sum(map(_weight_of, media)), 2**32 - 1)


def _weight_of(media: Any) -> int:
    """Where a result must hold an image, a client prunes it to a tiny one."""
    url = as_text(media.get("image_url"))
    return min(len(url), _MEDIA_WEIGHT) if url.startswith("data:") else _MEDIA_WEIGHT
