"""A command as it is to be started."""

import contextlib
from dataclasses import dataclass, field
from typing import Protocol

from yarl import URL


class Routes(Protocol):
    url: str  # the proxy's base URL, which leads to the default upstream
    variables: dict[str, str]  # what `reroute.js` needs to ask for routes of its own

    def to(self, base_url: str) -> str:
        """The base URL at the proxy that leads to that provider. Raises ValueError."""

    def is_default(self, base_url: str) -> bool: ...


@dataclass(frozen=True)
class Launch:
    arguments: list[str]  # those after the program's name
    variables: dict[str, str] = field(default_factory=dict)
    warning: str = ""


def options_of(arguments: list[str]) -> list[str]:
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def plain_url(text: str) -> str:
    """Spelt as the configuration spells it, so that `serve` finds the same checkpoints. Empty if unfit."""
    with contextlib.suppress(ValueError):
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.user is None and url.password is None:
            return str(url.with_path(url.raw_path.rstrip("/"), encoded=True, keep_query=True))
    return ""
