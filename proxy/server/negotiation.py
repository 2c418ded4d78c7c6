"""Whether the provider does the compaction that a request asks for: known, or found out by trying."""

from dataclasses import dataclass

from proxy.compaction.ports import Feature, Turn
from proxy.compaction.records import Checkpoint
from proxy.compaction.support import Support
from proxy.history.outline import History
from proxy.responses.body import Body
from proxy.responses.items import Kind, classify, type_of
from proxy.responses.reply import Reply
from proxy.responses.wire import as_count, as_list, as_object

LEAST_THRESHOLD = 1000


@dataclass(slots=True)
class Negotiation:
    feature: Feature
    supported: bool | None
    is_ours: bool  # it is we who ask, for a history that only the provider holds
    _support: Support
    _turn: Turn
    _refusal: Reply | None = None

    @classmethod
    async def open(
        cls, support: Support, turn: Turn, feature: Feature, *, is_ours: bool = False
    ) -> "Negotiation":
        return cls(feature, await support.of(turn.provider, turn.model, feature), is_ours, support, turn)

    @property
    def is_inline(self) -> bool:
        """The compaction comes along with an ordinary response."""
        return self.feature == "context_management"

    def is_refused_by(self, reply: Reply) -> bool:
        """If so, the feature counts as lacking for the rest of this request."""
        was_withdrawn = reply.status == 404 and self._turn.provider.configured_support(self.feature) is None
        if (self.supported is None or (self.supported and was_withdrawn)) and self._shows_lack(reply):
            self.supported, self._refusal = False, reply
        return self._refusal is reply

    def confirm_by_reply(self, reply: Reply) -> None:
        """Given a reply that the provider accepted, with the feature or after a refusal without it."""
        if self._refusal and self.is_inline:
            self._learn(False)
        elif self.supported is None and reply.is_final and not self._shows_lack(reply):
            self._learn(True)

    def confirm_by_serving(self, made: Checkpoint | None) -> bool:
        """Whether our answer may stand in for the refusal.

        A bad history is refused just as a lacking feature is. A summary that worked tells them apart.
        """
        if made and made.summary and made.report.trigger == "manual":
            self._learn(False)
            return True
        if not (error := self._refusal and self._refusal.error):
            return True
        return "compact" in error.message or (
            error.status in (404, 405, 501) and error.code != "model_not_found"
        )

    def _shows_lack(self, reply: Reply) -> bool:
        if reply.error:
            return reply.error.may_be_unsupported
        compacted = any(classify(item, ()) is Kind.COMPACTION for item in reply.output)
        return reply.was_accepted and not (compacted or self.is_inline)

    def _learn(self, supported: bool) -> None:
        self._support.learn(self._turn.provider, self._turn.model, self.feature, supported)


def feature_asked(route: str, history: History) -> Feature | None:
    if route == "compact":
        return "compact"
    if history.asks_for_compaction and type_of(history.value(len(history) - 1)) == "compaction_trigger":
        return "trigger"
    return "context_management" if threshold_asked(history.body) is not None else None


def threshold_asked(body: Body) -> int | None:
    """Zero if the client left it open. None for no request, or one that only a provider can judge."""
    entries = as_list(body.get("context_management"))
    if len(entries) != 1 or as_object(entries[0]).get("type") != "compaction":
        return None
    threshold = entries[0].get("compact_threshold")
    return 0 if threshold is None else threshold if as_count(threshold) >= LEAST_THRESHOLD else None
