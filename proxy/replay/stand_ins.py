"""Text that takes the room of what no model is there to write. None of it names a file."""

from itertools import cycle, islice

from proxy.compaction.prompts import HEADING
from proxy.history.tokens import count_text
from proxy.responses.items import message
from proxy.responses.wire import Json

_MOST_SUMMARY_TOKENS = 3000
_WORDS = ("this", "is", "text", "that", "takes", "the", "place", "of", "real", "words")  # a token each
_SUMMARY_OPENING = (
    f"{HEADING}\n"
    "PREVIOUSLY: A simulated provider wrote this. A real model would record the work so far here.\n"
    "PARKED TASKS: None.\n"
    "CURRENT TASK: Carry on. What follows only gives this summary a realistic size:"
)
_CIPHERTEXT_ENVELOPE_BYTES = 650


def summary_size(limit: int) -> int:
    """Under a small limit, the proxy asks for less."""
    return min(_MOST_SUMMARY_TOKENS, limit // 30)


def filler(tokens: int) -> str:
    return "".join(f" {word}" for word in islice(cycle(_WORDS), max(0, tokens)))


def summary(tokens: int) -> Json:
    return message("assistant", _SUMMARY_OPENING + filler(tokens - count_text(_SUMMARY_OPENING)))


def compaction_item(tokens: int, serial: int) -> Json:
    characters = (tokens * 4 + _CIPHERTEXT_ENVELOPE_BYTES) * 4 // 3
    return {"type": "compaction", "encrypted_content": str(serial).ljust(characters, "A")}
