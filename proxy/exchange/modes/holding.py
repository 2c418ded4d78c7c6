"""How long a reply's opening events wait, in case the request has to be sent again."""

from dataclasses import dataclass

from proxy.compaction.learned.windows import Windows
from proxy.compaction.when.plan import Plan
from proxy.exchange.request import Request
from proxy.exchange.steps import WHOLE_REPLY

SMALLEST_WINDOW = 1024


@dataclass(slots=True, frozen=True)
class Holding:
    windows: Windows
    hold_seconds: float

    def seconds(self, request: Request, plan: Plan) -> float:
        asked, turn = request.asked, request.turn
        if asked and asked.supported is None and not asked.is_inline:
            return WHOLE_REPLY
        known_to_fit = max(SMALLEST_WINDOW, self.windows.largest_accepted(turn, turn.model))
        may_overflow = request.may_compact and (plan.at_most > known_to_fit or not request.resolved.is_whole)
        offer = plan.position.offer
        is_unproven = (
            (offer and not offer.is_proven)
            or plan.position.tries_breakpoints
            or plan.position.takes_loose_turns is None
        )
        may_be_refused = (
            may_overflow or asked or is_unproven or (plan.checkpoint and plan.checkpoint.has_ciphertext)
        )
        return self.hold_seconds if may_be_refused else 0
