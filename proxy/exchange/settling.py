"""The last phase of a request: learn from the reply, book its usage, and record it for chaining."""

from dataclasses import dataclass

import msgspec

from proxy.accounting.bill import Entry, entry_of
from proxy.app import Service
from proxy.compaction.engine import Plan
from proxy.compaction.learning import learn
from proxy.exchange.chains.recording import Recorder
from proxy.responses.reply import Reply, Usage
from proxy.store.chains import Link


@dataclass(slots=True, frozen=True)
class Sent:
    """How a request went upstream in the end."""

    plan: Plan
    route: str
    continues_chain: bool
    may_prepare: bool
    had_overflowed: bool


class Unbooked(msgspec.Struct, frozen=True):
    """What a background response's link holds until its usage arrives."""

    entry: Entry
    conversation_id: str


async def settle(service: Service, recorder: Recorder, sent: Sent, reply: Reply) -> None:
    turn, resolved, plan, books = recorder.turn, recorder.resolved, sent.plan, service.books
    if sent.route == "input_tokens":
        return
    entry = entry_of(turn, plan)
    unseen = resolved.parent.tokens if resolved.parent and not turn.scope.family else 0
    is_running = bool(reply.id) and not reply.is_final and resolved.sent.get("background") is True
    if sent.route == "compact" or not (reply.was_accepted or is_running):
        # A model that began to answer is billed, even if the stream never said for how much.
        if reply.usage or reply.has_begun:
            usage = reply.usage or Usage(
                unseen + (await service.engine.count(turn, plan)).tokens, estimated=True
            )
            books.answered(entry, usage, reply.withheld, turn.models)
        return

    recorded_as = reply.id if recorder.may_store_content else ""
    usage = await learn(
        service.engine, turn, plan, reply, recorded_as=recorded_as, may_prepare=sent.may_prepare
    )
    if usage.estimated:
        usage = msgspec.structs.replace(usage, input=usage.input + unseen)
    # A warm-up that reports no usage was not billed.
    if not is_running and (reply.usage or resolved.sent.get("generate") is not False):
        books.answered(entry, usage, reply.withheld, turn.models)
    if sent.had_overflowed:
        books.metrics.add("overflows_recovered", books.who(entry.model, entry.team, entry.cohort))

    parent = resolved.parent if sent.continues_chain else None
    link = Link(
        id=reply.id,
        label=turn.label,
        tokens=usage.input + usage.output,
        checkpoint_id=parent.checkpoint_id if parent else plan.position.checkpoint_id,
        shown_previous_id="" if sent.continues_chain else resolved.previous_id,
        unbooked=msgspec.msgpack.encode(Unbooked(entry, resolved.conversation_id)) if is_running else b"",
    )
    await recorder.record(link, plan.position, reply.output)
    # The client's next request may reach another replica, which must find a preparation begun here.
    await service.engine.jobs.until_announced(turn, plan.position.covered)
