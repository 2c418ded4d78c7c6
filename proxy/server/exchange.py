"""The one request path, for HTTP and WebSocket alike:

    resolve the history -> match -> measure -> (compact) -> splice -> forward -> (recover) -> settle

No fault in here may end a turn: whatever fails, the request goes on as best it can.
"""

from urllib.parse import quote

import msgspec

from proxy import faults
from proxy.compaction import triggers
from proxy.compaction.engine import Plan
from proxy.compaction.ports import Feature, Turn
from proxy.compaction.records import Scope
from proxy.compaction.triggers import Cause
from proxy.history.outline import History
from proxy.responses import wire
from proxy.responses.amend import Amendment, written_response
from proxy.responses.body import read_body
from proxy.responses.errors import ProviderError, Refusal
from proxy.responses.reply import Reply, Usage
from proxy.server import serving
from proxy.server.caller import Caller, as_label, cohort_of
from proxy.server.fetching import adopt_chain
from proxy.server.provider import CallersProvider
from proxy.server.recording import Recorder
from proxy.server.resolve import LocalLinks, Resolved, resolve
from proxy.server.service import Service
from proxy.server.settling import Sent, record_served, settle
from proxy.server.steps import WHOLE_REPLY, Answer, Forward, Step
from proxy.server.visit import Visit

_MAX_RETRIES = 3
_MAX_MODEL_CHARACTERS = 256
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
        self._feature: Feature | None = None  # the provider's own compaction, if this request asks for it
        self._supported: bool | None = None
        self._asks_provider = False  # it is we who ask for the feature, on a history that we cannot see
        self._refusals: list[Reply] = []
        self._continues_chain = False
        self.is_stream = False

    async def begin(self, sent: History | None, steering: bytes = b"") -> Step:
        """`sent` is None for a body that cannot be read. Raises Refusal."""
        if sent is None:
            return Forward()
        self._sent, self._steering = sent, steering
        try:
            await self._resolve()
            asked_now = (
                self._override == "now" and self._may_compact and not self._leaves_it_to_the_provider()
            )
            return await self._decide(Cause(triggers.USER_REQUESTED) if asked_now else None)
        except Refusal:
            raise
        except Exception as error:
            if not isinstance(error, wire.Unreadable):
                faults.survived("planning", error)
            self._plan = None
            resolved = getattr(self, "_resolved", None)
            return Forward(resolved.history.body.data if resolved and resolved.was_opened else None)

    async def adopt(self, sent: History | None) -> None:
        """Follow a response that the provider began by itself."""
        if sent is None:
            return
        self._sent, self._continues_chain = sent, True
        try:
            await self._resolve()
            self._plan = await self._engine.match(self._turn)
        except Exception as error:
            faults.survived("observing", error)

    async def recover(self, reply: Reply) -> Step | None:
        if not self._plan or not (reply.error or self._feature) or len(self._refusals) >= _MAX_RETRIES:
            return None
        try:
            step = await self._second_try(self._plan, reply)
        except Refusal:
            raise
        except Exception as error:
            faults.survived("planning", error)
            return None
        if step and reply.usage:  # The client never sees this attempt, so it is a cost of ours.
            self._service.books.side_call(self._turn, self._turn.model, reply.usage)
        return step

    async def finish(self, reply: Reply) -> None:
        self._visit.replied(reply)
        if not (plan := self._plan):
            return
        try:
            if reply.status < 300 and not reply.error:
                self._provider.trust()
                self._learn_support(reply)
            elif reply.error and not any(reply is refusal for refusal in self._refusals):
                await self._cause_of(plan, reply.error)
            sent = Sent(
                plan=plan,
                route=self._visit.route,
                continues_chain=self._continues_chain,
                may_prepare=self._may_compact and not self._leaves_it_to_the_provider(),
                had_overflowed=any(r.error and r.error.overflow for r in self._refusals),
            )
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

    async def _resolve(self) -> None:
        service, caller, visit = self._service, self._caller, self._visit
        resolved = self._resolved = await resolve(service, caller, self._sent, self._local, self._steering)
        history, body, config = resolved.history, resolved.sent, service.config
        model = body.text("model")[:_MAX_MODEL_CHARACTERS]
        policy = caller.policy(config, model)
        family = history.family if resolved.is_whole else b""
        named = resolved.conversation_id or body.text("prompt_cache_key") or resolved.label
        label = caller.label or as_label(named or family.hex() or resolved.previous_id)
        scope = Scope(caller.tenant, family, caller.account(label))
        cohort = cohort_of(policy, scope.conversation)
        self._turn = Turn(history, scope, model, policy, config.models, self._provider, label, cohort)
        self._override = self._override if policy.allow_override else ""
        self.is_stream = body.get("stream") is True
        visit.model, visit.team, visit.cohort = model, policy.team, cohort
        if (
            not self._feature
            and self._may_compact
            and (feature := serving.feature_asked(visit.route, history))
        ):
            self._feature, self._supported = (
                feature,
                await self._engine.support.of(self._provider, model, feature),
            )

    def _leaves_it_to_the_provider(self) -> bool:
        """No compaction goes on top of the client's own, and no cut strands steering that is queued."""
        if self._feature == "context_management":
            return self._supported is not False
        return (
            self._visit.route == "compact" or self._turn.history.asks_for_compaction or bool(self._steering)
        )

    async def _decide(self, demand: Cause | None = None) -> Step:
        if not self._resolved.is_whole:
            return await self._decide_unseen(overflowed=demand is not None and demand.is_refusal)
        turn = self._turn
        if self._feature and self._supported is False:
            if self._feature != "context_management":
                return await self._serve(self._feature)
            threshold = serving.threshold_asked(turn.history.body) or turn.policy.limit
            turn.policy = msgspec.structs.replace(turn.policy, limit=min(turn.policy.limit, threshold))
        if demand or (self._may_compact and not self._leaves_it_to_the_provider()):
            return self._forward(await self._planned(demand))
        is_off = self._override == "off" and not self._resolved.previous_id
        plan = await self._engine.match(turn, use_checkpoints=not is_off)
        # Some gateways accept `context_management` and then ignore it.
        if self._feature == "context_management" and (mark := plan.position.mark) and not mark.estimated:
            promised = max(serving.threshold_asked(turn.history.body) or 0, plan.limits.limit)
            plan = await self._planned(None) if mark.tokens > promised else plan
        return self._forward(plan)

    async def _planned(self, demand: Cause | None) -> Plan:
        plan = await self._engine.plan(self._turn, demand)
        self._visit.stalled += plan.stalled
        return plan

    def _forward(self, plan: Plan) -> Forward:
        resolved, history, checkpoint = self._resolved, self._turn.history, plan.checkpoint
        self._plan, parent = plan, resolved.parent
        # The provider's copy of a chain serves until the checkpoint changes or a failed turn evicts it.
        self._continues_chain = bool(
            parent
            and parent.is_upstream
            and not (resolved.was_opened or self._refusals)
            and (parent.checkpoint_id == plan.position.checkpoint_id or self._override == "off")
        )
        step = Forward(hold=self._hold(plan))
        if not self._continues_chain and (checkpoint or resolved.was_opened or resolved.previous_id):
            runs = history.spliced(checkpoint.replacement, plan.position.covered) if checkpoint else None
            step.body = history.body.with_input(runs) if runs else history.body.data
            step.amendment = Amendment(resolved.previous_id) if resolved.previous_id else None
        if self._feature == "context_management" and self._supported is False:
            body = read_body(step.body) if step.body else resolved.sent
            step.body = body.edited({"context_management": None})
            if checkpoint and (plan.compacted or not resolved.previous_id):
                step.amendment = step.amendment or Amendment()
                step.amendment.item = self._own_output(self._feature, serving.compacted_run(history, plan))[0]
        return step

    def _hold(self, plan: Plan) -> float:
        if self._feature in ("trigger", "compact") and self._supported is None:
            return WHOLE_REPLY
        known_to_fit = max(
            _SMALLEST_WINDOW, self._engine.windows.largest_accepted(self._turn, self._turn.model)
        )
        has_ciphertext = plan.checkpoint and plan.checkpoint.has_ciphertext
        may_be_refused = (
            plan.tokens > known_to_fit or has_ciphertext or self._feature or not self._resolved.is_whole
        )
        return self._service.settings.hold_seconds if may_be_refused and self._may_compact else 0

    async def _decide_unseen(self, *, overflowed: bool) -> Step:
        """For a history that the provider holds: fetch it if need be, or else ask the provider."""
        engine, turn, resolved = self._engine, self._turn, self._resolved
        plan = self._plan = await engine.match(turn)
        room = plan.limits.limit - (resolved.parent.tokens if resolved.parent else 0)
        is_full = overflowed or (plan.tokens >= room and (await engine.count(turn, plan)).tokens >= room)
        is_needed = self._supported is False if self._feature else is_full
        self._continues_chain, self._asks_provider = True, False
        body = turn.history.body.data if resolved.was_opened else None
        if is_needed and self._may_compact:
            if resolved.previous_id and await adopt_chain(self._provider, turn, resolved.previous_id):
                await self._resolve()
                if self._resolved.is_whole:
                    return await self._decide()
            if not self._feature and not resolved.sent.get("context_management"):
                if self._supported is None:
                    self._supported = await engine.support.of(
                        self._provider, turn.model, "context_management"
                    )
                self._asks_provider = self._supported is not False
            if self._asks_provider:
                body = serving.ask_provider_to_compact(turn.history.body, plan.limits.limit)
            else:
                cause = "provider_owns_history" if resolved.conversation_id else "unknown_chain"
                self._service.books.skipped(turn, cause)
        return Forward(body, hold=self._hold(plan))

    async def _second_try(self, plan: Plan, reply: Reply) -> Step | None:
        error, turn = reply.error, self._turn
        feature: Feature | None = "context_management" if self._asks_provider else self._feature
        if feature and self._supported is not False and serving.shows_lack(feature, reply):
            was_withdrawn = (
                error and error.status == 404 and self._provider.configured_support(feature) is None
            )
            if self._supported is None or was_withdrawn:
                return await self._without_the_feature(reply)
        if not error or not (cause := await self._cause_of(plan, error)):
            return None
        self._refusals.append(reply)
        # A draining conversation depends on its checkpoint, so one that is refused is made again.
        if not self._may_compact and (cause.reason != triggers.CIPHERTEXT_REFUSED or self._override == "off"):
            return None
        if not self._resolved.is_whole:
            had_asked = self._asks_provider
            step = await self._decide(cause)
            return step if self._resolved.is_whole or (self._asks_provider and not had_asked) else None
        before = plan.position.checkpoint_id
        again = await self._engine.match(turn)
        if again.position.checkpoint_id == before:
            again = await self._planned(cause)
        again.compacted = True
        return self._forward(again) if again.position.checkpoint_id != before else None

    async def _without_the_feature(self, reply: Reply) -> Step | None:
        was_ours, plan = self._asks_provider, self._plan
        self._supported = False
        self._refusals.append(reply)
        step = await self._decide()
        if isinstance(step, Forward):
            return step if self._resolved.is_whole or was_ours else None
        # A bad history is refused just as a lacking feature is. Only a summary that worked tells them apart.
        checkpoint = self._plan.checkpoint if self._plan else None
        if self._feature and checkpoint and checkpoint.summary and checkpoint.report.trigger == "manual":
            self._engine.support.learn(self._provider, self._turn.model, self._feature, False)
        elif reply.error and not serving.is_plainly_about_the_feature(reply.error):
            self._plan = plan
            return None
        return step

    def _learn_support(self, reply: Reply) -> None:
        support, model = self._engine.support, self._turn.model
        feature: Feature | None = "context_management" if self._asks_provider else self._feature
        if self._supported is False and any(r.error and not r.error.overflow for r in self._refusals):
            if feature in (None, "context_management"):
                support.learn(self._provider, model, "context_management", False)
        elif (
            feature and self._supported is None and reply.is_final and not serving.shows_lack(feature, reply)
        ):
            support.learn(self._provider, model, feature, True)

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
        run = serving.compacted_run(turn.history, plan)
        usage = plan.checkpoint.report.usage if plan.checkpoint and plan.compacted else Usage()
        response = written_response(
            turn.model, self._own_output(feature, run), usage, self._resolved.previous_id
        )
        if feature == "trigger":
            await record_served(self._recorder(), response["id"], run)
        return Answer(response)

    def _own_output(self, feature: Feature, run: bytes) -> list[wire.Json]:
        cipher = self._service.store.vault.keyring.cipher
        return serving.output_of(feature, self._turn.history, run, cipher, self._turn.label)

    def _recorder(self) -> Recorder:
        return Recorder(self._service.store.chains, self._local, self._resolved, self._turn)


async def read_request(service: Service, caller: Caller, data: bytes | None) -> History | None:
    """None for what is not a JSON object that we can read."""
    try:
        return await service.memo.read(data, caller.tenant_key, caller.label) if data else None
    except Exception as error:
        if not isinstance(error, wire.Unreadable):
            faults.survived("planning", error)
        return None
