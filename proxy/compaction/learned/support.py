"""Which features a provider has: configured, or learned for each upstream and model."""

from proxy.compaction.ports import CheckpointStore, Feature, Provider, Turn
from proxy.compaction.when.offer import FORMS, Offer

_REMEMBERED_SECONDS = 6 * 3600


class Support:
    def __init__(self, store: CheckpointStore) -> None:
        self._store = store

    async def of(self, provider: Provider, model: str, feature: Feature) -> bool | None:
        configured = provider.configured_support(feature)
        return (
            configured if configured is not None else await self._store.fact(_name(provider, model, feature))
        )

    async def offer(self, turn: Turn) -> Offer | None:
        """The best way to declare the recall tool that is not known to fail."""
        for form in FORMS if turn.may_recall else ():
            if (
                form not in turn.refused
                and (known := await self.of(turn.provider, turn.model, form)) is not False
            ):
                return Offer(form, is_proven=bool(known))
        return None

    async def takes_breakpoints(self, turn: Turn) -> bool | None:
        return "breakpoints" not in turn.refused and await self.of(turn.provider, turn.model, "breakpoints")

    async def takes_loose_turns(self, turn: Turn) -> bool | None:
        return "loose_turns" not in turn.refused and await self.of(turn.provider, turn.model, "loose_turns")

    def learn(self, provider: Provider, model: str, feature: Feature, supported: bool) -> None:
        """Call a feature unsupported only once the same request has worked without it.

        Otherwise one client's bad history would switch the feature off for every tenant.
        """
        self._store.keep_fact(_name(provider, model, feature), supported, _REMEMBERED_SECONDS)


def _name(provider: Provider, model: str, feature: Feature) -> str:
    return f"{feature} {provider.url} {model}"
