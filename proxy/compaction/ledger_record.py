"""The ledger, as a checkpoint stores it. Fields may only be added, with defaults."""

from msgspec import Struct


class Ledger(Struct, frozen=True):
    paths: tuple[str, ...] = ()  # newest first
    plan: str = ""
