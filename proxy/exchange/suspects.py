"""Which of the things that we added to a request a provider may have refused."""

from proxy.compaction.ports import Feature
from proxy.compaction.when.plan import Plan
from proxy.responses.errors import ProviderError
from proxy.responses.items import RECALL_TOOL


def suspect_among_ours(plan: Plan, error: ProviderError | None) -> Feature | None:
    """One that the error names; or else one that is unproven, the least valuable first."""
    if error and error.is_about_turns and plan.checkpoint and plan.position.takes_loose_turns is not False:
        return "loose_turns"
    if not error or not error.may_be_unsupported or not plan.checkpoint:
        return None
    offer = plan.position.offer
    if offer and (RECALL_TOOL in error.message or offer.form in error.message):
        return offer.form
    if plan.position.tries_breakpoints or (plan.checkpoint.has_breakpoints and "breakpoint" in error.message):
        return "breakpoints"
    return offer.form if offer and not offer.is_proven else None
