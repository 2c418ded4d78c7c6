"""gzip and zstd, decoded under a size limit so that a small body cannot fill the memory."""

import sys
import zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["ENCODINGS", "Corrupt", "Decoder", "TooLarge", "encode", "zstd"]

ENCODINGS = ("gzip", "zstd")
_GZIP = 16 + zlib.MAX_WBITS


class Corrupt(ValueError):
    pass


class TooLarge(ValueError):
    pass


class Decoder:
    """Decodes a stream of one or more gzip members or zstd frames, chunk by chunk."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._stream = self._new_stream()

    def _new_stream(self) -> "zlib._Decompress | zstd.ZstdDecompressor":
        return zlib.decompressobj(_GZIP) if self._encoding == "gzip" else zstd.ZstdDecompressor()

    @property
    def complete(self) -> bool:
        return self._stream.eof

    def feed(self, chunk: bytes, limit: int) -> bytes:
        parts = []
        # In slices: every frame's end copies the rest of what was fed.
        for start in range(0, len(chunk), 65536):
            rest = chunk[start : start + 65536]
            while rest:
                if self._stream.eof:
                    self._stream = self._new_stream()
                try:
                    parts.append(self._stream.decompress(rest, limit + 1))
                except (zlib.error, zstd.ZstdError) as error:
                    raise Corrupt(f"not valid {self._encoding}") from error
                limit -= len(parts[-1])
                if limit < 0:
                    raise TooLarge
                rest = self._stream.unused_data
        return b"".join(parts)


def encode(data: bytes, encoding: str) -> bytes:
    return zlib.compress(data, 1, _GZIP) if encoding == "gzip" else zstd.compress(data, 1)
