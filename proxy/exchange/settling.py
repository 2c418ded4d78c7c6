"""The last phase of a request: learn from the reply, book its usage, and record it for chaining."""

from dataclasses import dataclass

import msgspec

from proxy.accounting.bill import Entry, entry_of
from proxy.accounting.books import Books
from proxy.compaction.learning import Learner
from proxy.compaction.matching import Matcher
from proxy.compaction.run.jobs import Jobs
from proxy.exchange.chains.recording import Recorder
from proxy.exchange.steps import Managed
from proxy.responses.reply import Reply, Usage
from proxy.store.chains import Chains, Link


class Unbooked(msgspec.Struct, frozen=True):
    """What a background response's link holds until its usage arrives."""

    entry: Entry
    conversation_id: str


@dataclass(slots=True, frozen=True)
class Settler:
    matcher: Matcher
    learner: Learner
    jobs: Jobs
    books: Books
    chains: Chains

    async def settle(self, managed: Managed, reply: Reply) -> None:
        request, plan, books = managed.request, managed.plan, self.books
        turn, resolved = request.turn, request.resolved
        if reply.status < 300 and not reply.error:
            request.arrival.upstream.trust()
            if request.asked:
                request.asked.confirm_by_reply(reply, plan.limits.limit)
        if request.route == "input_tokens":
            return
        entry = entry_of(turn, plan)
        unseen = resolved.parent.tokens if resolved.parent and not turn.scope.family else 0
        is_running = bool(reply.id) and not reply.is_final and resolved.sent.get("background") is True
        if request.route == "compact" or not (reply.was_accepted or is_running):
            # A model that began to answer is billed, even if the stream never said for how much.
            if reply.usage or reply.has_begun:
                tokens = 0 if reply.usage else unseen + (await self.matcher.estimate(turn, plan)).tokens
                books.answered(
                    entry, reply.usage or Usage(tokens, estimated=True), reply.withheld, turn.models
                )
            return

        recorder = Recorder.of(self.chains, request)
        recorded_as = reply.id if recorder.may_store_content else ""
        usage = await self.learner.accepted(
            turn, plan, reply, recorded_as=recorded_as, may_prepare=request.is_ours_to_compact
        )
        if usage.estimated:
            usage = msgspec.structs.replace(usage, input=usage.input + unseen)
        # A warm-up that reports no usage was not billed.
        if not is_running and (reply.usage or resolved.sent.get("generate") is not False):
            books.answered(entry, usage, reply.withheld, turn.models)
        if any(refusal.error and refusal.error.overflow for refusal in request.refusals):
            books.metrics.add("overflows_recovered", books.who(entry.model, entry.team, entry.cohort))

        parent = resolved.parent if managed.continues_chain else None
        link = Link(
            id=reply.id,
            label=turn.label,
            tokens=usage.input + usage.output,
            checkpoint_id=parent.checkpoint_id if parent else plan.position.checkpoint_id,
            shown_previous_id="" if managed.continues_chain else resolved.previous_id,
            unbooked=msgspec.msgpack.encode(Unbooked(entry, resolved.conversation_id)) if is_running else b"",
        )
        await recorder.record(link, plan.position, reply.output)
        # The client's next request may reach another replica, which must find a preparation begun here.
        await self.jobs.until_announced(turn, plan.position.covered)
