"""Routes about one stored response: polling, a resumed stream, cancelling and deleting."""

import msgspec

from proxy import faults
from proxy.app import Service
from proxy.exchange.caller import Caller
from proxy.exchange.settling import Unbooked
from proxy.exchange.steps import Answer, Forward, Step
from proxy.exchange.visit import Visit
from proxy.responses import wire
from proxy.responses.amend import Amendment
from proxy.responses.reply import Reply, Usage
from proxy.store.chains import Link
from proxy.store.vault import Unavailable

_BOOKED_SECONDS = 86_400


class StoredResponse:
    def __init__(
        self, service: Service, caller: Caller, visit: Visit, response_id: str, deleting: bool
    ) -> None:
        self._service, self._visit, self._deleting = service, visit, deleting
        self._chains, self._tenant, self._id = service.store.chains, caller.tenant, response_id
        self._is_tenant = not caller.is_claimed or caller.credential in service.accepted_credentials

    async def begin(self) -> Step:
        link = await self._chains.get(self._tenant, self._id)
        if self._deleting and link and not link.is_upstream and self._is_tenant:
            await self._delete()
            self._visit.outcome = "ok"
            return Answer({"id": self._id, "object": "response.deleted", "deleted": True}, is_stream=False)
        shown = link.shown_previous_id if link and not self._deleting else ""
        return Forward(amendment=Amendment(shown) if shown else None)

    async def recover(self, reply: Reply) -> None:
        return None

    def reply_headers(self, status: int) -> dict[str, str]:
        return {}

    async def finish(self, reply: Reply) -> None:
        self._visit.replied(reply)
        try:
            if self._deleting and (reply.status < 300 or (reply.status == 404 and self._is_tenant)):
                await self._delete()
            elif reply.was_accepted or reply.usage:
                link = await self._chains.get(self._tenant, self._id)
                if link and link.unbooked:
                    await self._book(link, reply)
        except Exception as error:
            faults.survived("observing", error)

    async def _delete(self) -> None:
        try:
            await self._chains.delete(self._tenant, self._id)
        except Unavailable:  # An empty link is queued, and replaces the copy when the store is back.
            await self._chains.record(self._tenant, f"{self._tenant}-", Link(id=self._id, label=""))

    async def _book(self, link: Link, reply: Reply) -> None:
        unbooked = msgspec.msgpack.decode(link.unbooked, type=Unbooked)
        service, entry = self._service, unbooked.entry
        usage = reply.usage or Usage(link.tokens, estimated=True)
        output = wire.join(map(wire.dumps, reply.output)) if link.has_content else b""
        done = msgspec.structs.replace(link, unbooked=b"", tokens=usage.input + usage.output, output=output)
        # Polls may race, on any replica.
        if await service.store.vault.count(f"{self._tenant}:booked:{link.id}", 1, _BOOKED_SECONDS) in (
            1,
            None,
        ):
            service.books.answered(entry, usage, reply.withheld, service.config.models)
        await self._chains.record(self._tenant, entry.account, done, is_chained=bool(link.ancestors))
        if unbooked.conversation_id:
            size = Link(id=unbooked.conversation_id, label=link.label, tokens=done.tokens)
            await self._chains.record(self._tenant, entry.account, size)
