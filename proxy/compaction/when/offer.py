"""How the recall tool is declared to a provider."""

from dataclasses import dataclass

from proxy.compaction.ports import Feature

# An item keeps the cached prefix and earlier reasoning. A change to top-level `tools` loses both.
FORMS: tuple[Feature, ...] = ("additional_tools", "function_tools")


@dataclass(slots=True, frozen=True)
class Offer:
    form: Feature
    is_proven: bool  # the provider is known to take it
