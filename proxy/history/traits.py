"""What tells a pruned result from another one: the call that it answers, and how much it says."""

import zlib

from proxy.responses.items import is_media, pair_key, text_of, type_of
from proxy.responses.wire import Json

_MEDIA_WEIGHT = 7000  # in characters, about what an image costs


def traits_of(result: Json) -> tuple[int, int]:
    output = result.get("output")
    call = zlib.crc32(f"{type_of(result)} {pair_key(result)}".encode(errors="replace"))
    if isinstance(output, str) and "content" not in result:
        return call, len(output)
    media = sum(map(is_media, output if isinstance(output, list) else [output]))
    return call, min(len(text_of(result)) + media * _MEDIA_WEIGHT, 2**32 - 1)
