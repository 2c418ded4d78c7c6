"""The one request path, for HTTP and WebSocket alike:

    resolve the history -> match -> measure -> (compact) -> splice -> forward -> (recover) -> settle

No fault in here may end a turn: whatever fails, the request goes on as best it can.
"""

from urllib.parse import quote

import msgspec

from proxy import faults
from proxy.app import Service
from proxy.compaction.engine import Plan
from proxy.compaction.ports import Feature, Turn
from proxy.compaction.when import triggers
from proxy.compaction.when.triggers import Cause
from proxy.exchange import splicing
from proxy.exchange.caller import Caller
from proxy.exchange.chains.fetching import fetch_chain
from proxy.exchange.chains.recording import Recorder
from proxy.exchange.chains.resolve import LocalLinks, Resolved, resolve, turn_of
from proxy.exchange.modes import own_output as serving
from proxy.exchange.modes.negotiation import Negotiation, feature_asked, threshold_asked
from proxy.exchange.provider import CallersProvider
from proxy.exchange.settling import Sent, settle
from proxy.exchange.steps import WHOLE_REPLY, Answer, Forward, Step
from proxy.exchange.visit import Visit
from proxy.history.outline import History
from proxy.responses import wire
from proxy.responses.amend import written_response
from proxy.responses.errors import ProviderError, Refusal
from proxy.responses.reply import Reply, Usage
from proxy.store.chains import Chain

_MAX_RETRIES = 3
_SMALLEST_WINDOW = 1024


class Exchange:
    _sent: History
    _resolved: Resolved
    _turn: Turn

    def __init__(
        self, service: Service, caller: Caller, visit: Visit, local: LocalLinks | None = None
    ) -> None:
        self._service, self._caller, self._visit, self._local = service, caller, visit, local
        self._engine = service.engine
        self._provider = CallersProvider(service, caller)
        self._override = caller.override
        self._steering = b""
        self._plan: Plan | None = None  # None: the request is passed on unmanaged
        self._asked: Negotiation | None = None
        self._refusals: list[Reply] = []
        self._continues_chain = False

    async def begin(self, sent: History | None, steering: bytes = b"") -> Step:
        """`sent` is None for a body that cannot be read. Raises Refusal."""
        if sent is None:
            return Forward()
        self._sent, self._steering, fallback = sent, steering, Forward()
        try:
            await self._resolve()
            fallback = splicing.as_sent(self._resolved)
            if self._may_compact and (feature := feature_asked(self._visit.route, self._turn.history)):
                self._asked = await Negotiation.open(self._engine.support, self._turn, feature)
            asked_now = self._override == "now" and self._is_ours_to_compact
            return await self._decide(Cause(triggers.USER_REQUESTED) if asked_now else None)
        except Refusal:
            raise
        except Exception as error:
            if not isinstance(error, wire.Unreadable):
                faults.survived("planning", error)
            self._plan = None
            return fallback

    async def adopt(self, sent: History | None) -> None:
        """Follow a response that the provider began by itself."""
        try:
            if sent is not None:
                self._sent, self._continues_chain = sent, True
                await self._resolve()
                self._plan = await self._engine.match(self._turn)
        except Exception as error:
            faults.survived("observing", error)

    async def recover(self, reply: Reply) -> Step | None:
        self._reconsider(reply)
        if self._plan and not reply.error:
            reply.error = self._engine.windows.hidden_overflow(self._turn, self._turn.model, reply)
        if not self._plan or not (reply.error or self._asked) or len(self._refusals) >= _MAX_RETRIES:
            return None
        try:
            if self._asked and self._asked.is_refused_by(reply):
                step = await self._without_the_feature(self._asked, reply)
            else:
                step = await self._after_compacting(self._plan, reply)
        except Refusal:
            raise
        except Exception as error:
            faults.survived("planning", error)
            return None
        if step and reply.usage:  # The client never sees this attempt, so it is a cost of ours.
            self._service.books.side_call(self._turn, self._turn.model, reply.usage)
        return step

    async def finish(self, reply: Reply, *, saw_all_input: bool = True) -> None:
        self._reconsider(reply)
        self._visit.replied(reply)
        if not (plan := self._plan):
            return
        try:
            if reply.status < 300 and not reply.error:
                self._provider.trust()
                if self._asked:
                    self._asked.confirm_by_reply(reply, plan.limits.limit)
            elif reply.error and not any(reply is refusal for refusal in self._refusals):
                await self._cause_of(plan, reply.error)  # Too late for this request, but not for the next.
            overflowed = any(refusal.error and refusal.error.overflow for refusal in self._refusals)
            sent = Sent(plan, self._visit.route, self._continues_chain, self._is_ours_to_compact, overflowed)
            self._resolved.is_whole &= saw_all_input
            await settle(self._service, self._recorder(), sent, reply)
        except Exception as error:
            faults.survived("observing", error)

    def reply_headers(self, status: int) -> dict[str, str]:
        plan = self._plan
        # A token that the provider has not accepted must learn nothing about the tenant that it names.
        if not plan or (self._caller.is_claimed and status >= 300 and not self._provider.is_trusted):
            return {}
        checkpoint = plan.checkpoint
        headers = {
            "x-compaction-action": "compacted" if plan.compacted else "reused" if checkpoint else "none",
            "x-compaction-conversation": quote(self._turn.label, safe="/:@=+,;"),
            "x-compaction-window": str(checkpoint.report.window if checkpoint else 0),
            "x-compaction-tokens-saved": str(max(0, plan.tokens_saved)),
        }
        return headers | {"x-reasoning-included": "true"} if checkpoint else headers

    @property
    def _may_compact(self) -> bool:
        return self._turn.cohort == "on" and self._override != "off" and self._visit.route != "input_tokens"

    @property
    def _is_ours_to_compact(self) -> bool:
        """No compaction goes on top of the client's own, and no cut strands steering that is queued."""
        if asked := self._asked:
            return asked.is_inline and asked.supported is False
        return self._may_compact and not (self._turn.history.asks_for_compaction or self._steering)

    def _reconsider(self, reply: Reply) -> None:
        """A stop for length means a full window only if no cap on output explains it."""
        if self._plan and reply.state == "incomplete" and reply.error and reply.error.overflow:
            cap = self._resolved.output_cap
            read, written = (
                (reply.usage.input, reply.usage.output) if reply.usage else (self._plan.tokens, cap)
            )
            if written >= min(cap // 2 or _SMALLEST_WINDOW, _SMALLEST_WINDOW) or read < _SMALLEST_WINDOW:
                reply.error = None

    async def _resolve(self, fetched: Chain | None = None) -> None:
        service, visit = self._service, self._visit
        self._resolved = await resolve(
            service, self._caller, self._sent, self._local, self._steering, fetched
        )
        turn = self._turn = turn_of(self._resolved, self._caller, service.config, self._provider)
        self._override = self._override if turn.policy.allow_override else ""
        visit.model, visit.team, visit.cohort = turn.model, turn.policy.team, turn.cohort

    async def _decide(self, demand: Cause | None = None) -> Step:
        if not self._resolved.is_whole:
            return await self._decide_unseen(overflowed=demand is not None and demand.is_refusal)
        turn, asked = self._turn, self._asked
        threshold = threshold_asked(turn.history.body) if asked and asked.is_inline else None
        if asked and asked.supported is False:
            if not asked.is_inline:
                return await self._serve(asked.feature)
            limit = min(turn.policy.limit, threshold or turn.policy.limit)
            turn.policy = msgspec.structs.replace(turn.policy, limit=limit)
        if self._is_ours_to_compact:
            return self._forward(await self._planned(demand))
        is_off = self._override == "off" and not self._resolved.previous_id
        plan = await self._engine.match(turn, use_checkpoints=not is_off)
        # Some gateways accept `context_management` and then ignore it.
        mark = plan.position.mark
        if (
            threshold is not None
            and mark
            and not mark.estimated
            and mark.tokens > max(threshold, plan.limits.limit)
        ):
            plan = await self._planned(None)
        return self._forward(plan)

    async def _decide_unseen(self, *, overflowed: bool) -> Step:
        """For a history that the provider holds: fetch it if need be, or else ask the provider."""
        engine, turn, resolved, asked = self._engine, self._turn, self._resolved, self._asked
        plan = self._plan = await engine.match(turn)
        room = plan.limits.limit - (resolved.parent.tokens if resolved.parent else 0)
        is_full = overflowed or (plan.tokens >= room and (await engine.count(turn, plan)).tokens >= room)
        is_due = self._may_compact and (asked.supported is False if asked else is_full)
        # In an outage, a chain that another replica served is of unknown size, and may be full.
        is_lost = self._may_compact and not resolved.parent and self._service.store.chains.may_lack_links
        is_fetchable = resolved.previous_id and not (asked and asked.is_ours)
        if (
            (is_due or is_lost)
            and is_fetchable
            and (fetched := await fetch_chain(self._provider, turn, resolved.previous_id))
        ):
            await self._resolve(fetched)
            if self._resolved.is_whole:
                return await self._decide()
        self._continues_chain = True
        step = await self._asking_the_provider(plan, overflowed) if is_due else splicing.as_sent(resolved)
        step.hold = self._hold(plan)
        return step

    async def _asking_the_provider(self, plan: Plan, overflowed: bool) -> Forward:
        turn, resolved, asked = self._turn, self._resolved, self._asked
        # A refusal costs a connection its history, so there we do not try our luck.
        is_fragile = resolved.previous_id in (self._local or ())
        if is_fragile and overflowed:
            message = (
                "This chain has outgrown the window. Send its whole history, which the proxy can compact."
            )
            raise Refusal(400, "previous_response_not_found", message, "previous_response_id")
        if not asked and not is_fragile and not resolved.sent.get("context_management"):
            support = self._engine.support
            asked = self._asked = await Negotiation.open(support, turn, "context_management", is_ours=True)
        if asked and asked.is_ours and asked.supported is not False:
            return splicing.asking_to_compact(resolved, plan.limits.limit)
        self._service.books.skipped(
            turn, "provider_owns_history" if resolved.conversation_id else "unknown_chain"
        )
        return splicing.as_sent(resolved)

    async def _planned(self, demand: Cause | None) -> Plan:
        plan = await self._engine.plan(self._turn, demand)
        self._visit.stalled += plan.stalled
        return plan

    def _forward(self, plan: Plan) -> Forward:
        resolved, parent, asked = self._resolved, self._resolved.parent, self._asked
        self._plan = plan
        # The routes beside `/responses` take no `user`, without which a checkpoint may not match.
        is_blind = self._visit.route != "responses" and not plan.checkpoint
        # The provider's copy of a chain serves until the checkpoint changes or a failed turn evicts it.
        self._continues_chain = bool(
            parent
            and parent.is_upstream
            and not (resolved.was_opened or self._refusals)
            and (parent.checkpoint_id == plan.position.checkpoint_id or self._override == "off" or is_blind)
        )
        step = Forward() if self._continues_chain else splicing.spliced(resolved, plan)
        if asked and asked.supported is False:
            is_news = plan.checkpoint and (plan.compacted or not resolved.keeps_history)
            item = self._own_output(asked.feature, plan)[0] if is_news else None
            step = splicing.managed_by_us(step, resolved, item)
        step.hold = self._hold(plan)
        return step

    def _hold(self, plan: Plan) -> float:
        if self._asked and self._asked.supported is None and not self._asked.is_inline:
            return WHOLE_REPLY
        known_to_fit = max(
            _SMALLEST_WINDOW, self._engine.windows.largest_accepted(self._turn, self._turn.model)
        )
        may_overflow = self._may_compact and (plan.tokens > known_to_fit or not self._resolved.is_whole)
        may_be_refused = may_overflow or self._asked or (plan.checkpoint and plan.checkpoint.has_ciphertext)
        return self._service.settings.hold_seconds if may_be_refused else 0

    async def _after_compacting(self, plan: Plan, reply: Reply) -> Step | None:
        if not reply.error or not (cause := await self._cause_of(plan, reply.error)):
            return None
        self._refusals.append(reply)
        # A draining conversation depends on its checkpoint, so one that is refused is made again.
        if not self._may_compact and (cause.reason != triggers.CIPHERTEXT_REFUSED or self._override == "off"):
            return None
        if not self._resolved.is_whole:
            step = None if self._asked else await self._decide(cause)
            has_asked = self._asked and self._asked.supported is not False
            return step if self._resolved.is_whole or has_asked else None
        before, again = plan.position.checkpoint_id, await self._engine.match(self._turn)
        if again.position.checkpoint_id == before:
            again = await self._planned(cause)
        again.compacted = True
        return self._forward(again) if again.position.checkpoint_id != before else None

    async def _without_the_feature(self, asked: Negotiation, reply: Reply) -> Step | None:
        self._refusals.append(reply)
        step = await self._decide()
        if isinstance(step, Forward):
            return step if self._resolved.is_whole or asked.is_ours else None
        return step if asked.confirm_by_serving(self._plan.checkpoint if self._plan else None) else None

    async def _cause_of(self, plan: Plan, error: ProviderError) -> Cause | None:
        if self._resolved.is_whole:
            return await self._engine.cause_of_refusal(self._turn, plan, error)
        if error.overflow:
            self._engine.windows.refused(self._turn, self._turn.model, error.overflow, None)
        return Cause(triggers.OVERFLOW) if error.overflow else None

    async def _serve(self, feature: Feature) -> Answer:
        turn = self._turn
        plan = await self._planned(Cause(triggers.USER_REQUESTED, plain=True))
        if objection := await self._provider.objection(turn.model):
            status = objection.status if objection.status >= 400 else 502
            raise Refusal(status, "upstream_refused", f"The upstream did not accept a call ({objection}).")
        self._plan, self._visit.outcome = plan, "ok"
        usage = plan.checkpoint.report.usage if plan.checkpoint and plan.compacted else Usage()
        response = written_response(
            turn.model, self._own_output(feature, plan), usage, self._resolved.previous_id
        )
        if feature == "trigger":
            await self._recorder().record_served(response["id"], serving.compacted_run(turn.history, plan))
        return Answer(response, is_stream=feature == "trigger" and self._resolved.sent.get("stream") is True)

    def _own_output(self, feature: Feature, plan: Plan) -> list[wire.Json]:
        return serving.output_of(feature, self._turn, plan, self._service.store.vault.keyring.cipher)

    def _recorder(self) -> Recorder:
        return Recorder(self._service.store.chains, self._local, self._resolved, self._turn)
