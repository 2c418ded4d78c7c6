"""Getting a replacement from a model: which strategy, which model, and what to try next."""

from collections.abc import Awaitable, Callable

from proxy.compaction.keep.layout import Draft
from proxy.compaction.learned.support import Support
from proxy.compaction.ports import Feature
from proxy.compaction.run.side_calls import Failed, Job, Overflowed, Unsupported
from proxy.compaction.strategies import remote, summary

_STRATEGIES: dict[str, Callable[[Job], Awaitable[Draft]]] = {
    "remote-v2": remote.by_trigger,
    "remote-legacy": remote.by_route,
    "summary": summary.summarize,
}
_FEATURES: dict[str, Feature] = {"remote-v2": "trigger", "remote-legacy": "compact"}
_MAX_SHRINKS = 8


async def ask_model(job: Job, support: Support) -> Draft:
    """Raises Failed, with the first error if two models were tried."""
    try:
        return await _by_best_strategy(job, support, job.cause.previous_model or job.turn.model)
    except Failed as first:
        if not job.cause.previous_model or ends_every_try(first):
            raise
        job.report.error, job.report.model_fallback = str(first), "failed"
        try:
            draft = await _by_best_strategy(job, support, job.turn.model)
        except Failed:
            raise first from None
        job.report.model_fallback = "succeeded"
        return draft


def ends_every_try(failure: Failed) -> bool:
    """No other strategy or model would fare better with this request."""
    return failure.error is not None and (
        failure.error.refused_credential or failure.error.refused_ciphertext
    )


async def _by_best_strategy(job: Job, support: Support, model: str) -> Draft:
    provider = job.turn.provider
    chosen = "summary" if job.cause.plain else job.turn.policy.strategy
    lacking: list[Feature] = []
    for name, feature in _FEATURES.items():
        known = await support.of(provider, model, feature) if chosen == "auto" else None
        if chosen not in (name, "auto") or known is False:
            continue
        try:
            draft = await _shrinking(job, name, model)
        except remote.TooLong:
            break
        except Failed as failure:
            if chosen != "auto" or ends_every_try(failure):
                raise
            if isinstance(failure, Unsupported) and (known is None or _is_gone(failure)):
                lacking.append(feature)
        else:
            support.learn(provider, model, feature, True)
            _learn_lacking(job, support, model, lacking)
            return draft
    draft = await _shrinking(job, "summary", job.turn.policy.summary_model or model)
    _learn_lacking(job, support, model, lacking)
    return draft


def _is_gone(failure: Failed) -> bool:
    """A feature that has worked is given up only on an answer that no history could cause."""
    return failure.error is not None and failure.error.status in (404, 405, 501)


def _learn_lacking(job: Job, support: Support, model: str, lacking: list[Feature]) -> None:
    for feature in lacking:
        support.learn(job.turn.provider, model, feature, False)


async def _shrinking(job: Job, strategy: str, model: str) -> Draft:
    job.report.strategy = strategy
    await job.use(model)
    for _ in range(_MAX_SHRINKS):
        try:
            return await _STRATEGIES[strategy](job)
        except Overflowed:
            continue
    raise Failed("every side call overflowed")
