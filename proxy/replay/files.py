"""From a file to a transcript: which format it is in, and what to say of the lines that are bad."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from proxy.compression import zstd
from proxy.replay.codex import CodexReader
from proxy.replay.pi import PiReader
from proxy.replay.records import Record, records_in
from proxy.replay.requests import RequestReader
from proxy.replay.transcript import BadRecord, Transcript, Unusable, Warn

MAX_FILE_BYTES = 512 << 20
ENDINGS = (".jsonl", ".ndjson", ".json", ".jsonl.zst")
_READERS = (CodexReader, PiReader, RequestReader)
_RECORDS_TO_RECOGNISE = 100
_MOST_WARNINGS = 20


def files_in(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.rglob("*") if path.name.lower().endswith(ENDINGS) and path.is_file()
    )


def read_transcript(path: Path, warn: Warn) -> Transcript:
    """Raises Unusable. Warnings do not name the file."""
    records = records_in(_contents(path))
    first = list(islice(records, _RECORDS_TO_RECOGNISE))
    reader = _reader_for(first)
    skipped = 0
    for place, fault in _faults(reader, chain(first, records)):
        if (skipped := skipped + 1) <= _MOST_WARNINGS:
            warn(f"{place} is skipped: {fault}")
    if skipped > _MOST_WARNINGS:
        warn(f"{skipped - _MOST_WARNINGS:,} more records are skipped")
    if not reader.transcript.calls:
        raise Unusable(f"holds no model call to replay ({reader.transcript.format})")
    return reader.transcript


def _contents(path: Path) -> bytes:
    too_large = Unusable(f"is larger than {MAX_FILE_BYTES >> 20} MiB, which is the limit")
    data = bytearray()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        # Codex compresses the rollouts that have lain idle.
        with zstd.open(path) if path.suffix == ".zst" else path.open("rb") as file:
            while chunk := file.read(1 << 20):
                data += chunk
                if len(data) > MAX_FILE_BYTES:
                    raise too_large
    except OSError as error:
        raise Unusable(f"cannot be read: {error.strerror}") from None
    except (zstd.ZstdError, EOFError):
        raise Unusable("is not a whole zstd file") from None
    return bytes(data)


def _reader_for(records: list[Record]) -> CodexReader | PiReader | RequestReader:
    for record in records:
        for reader in _READERS:
            if reader.recognises(record.value):
                return reader()
    if not records:
        raise Unusable("is empty")
    if records[0].fault == "not UTF-8 text":
        raise Unusable("is not UTF-8 text. Save it as UTF-8")
    detail = f" ({records[0].place} is {records[0].fault})" if records[0].fault else ""
    raise Unusable(
        f"is in an unknown format{detail}. Expected a Codex rollout, a pi session, "
        "or JSON or JSON Lines of Responses requests"
    )


def _faults(
    reader: CodexReader | PiReader | RequestReader, records: Iterator[Record]
) -> Iterator[tuple[str, str]]:
    for record in records:
        try:
            if record.fault:
                raise BadRecord(record.fault)
            reader.take(record.value)
        except BadRecord as fault:
            yield record.place, str(fault)
        except RecursionError:  # Just shallow enough to be decoded, but not to be encoded again.
            yield record.place, "nested too deeply"
