"""Where the process stands, for those who must stop taking work."""

import asyncio
from dataclasses import dataclass, field

from proxy.config import Config


@dataclass(slots=True)
class Lifecycle:
    config: Config  # replaced on reload, but for its `settings`
    is_ready: bool = True
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
