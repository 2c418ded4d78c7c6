"""The ledger, as a checkpoint stores it. Fields may only be added, with defaults."""

from msgspec import Struct


class Ledger(Struct, frozen=True):
    paths: tuple[str, ...] = ()  # newest first
    plan: str = ""
    uses: dict[str, str] = {}  # "written" or "read", for the paths that were more than named
    handles: dict[str, int] = {}  # where each path was last read or written
    plan_age: int = 0  # how far the user has moved on since the plan was set
    task: int = 0  # the handle of the input that began the turn, until the model has ended it
    unread_from: int = 0  # the first handle of what trims have covered since. They show no ledger.
    is_vetted: bool = False  # Release 91dd015 also took paths from tool results.
