"""How the recall tool is declared to a provider."""

from msgspec import Struct

from proxy.compaction.ports import Feature

# An item keeps the cached prefix and earlier reasoning. A change to top-level `tools` loses both.
FORMS: tuple[Feature, ...] = ("additional_tools", "function_tools")


class Offer(Struct, frozen=True):
    form: Feature
    is_proven: bool  # the provider is known to take it
