"""Routes about one stored response: polling, a resumed stream, cancelling and deleting."""

import msgspec

from proxy import faults
from proxy.accounting.bill import Entry
from proxy.responses import wire
from proxy.responses.amend import Amendment
from proxy.responses.reply import Reply, Usage
from proxy.server.caller import Caller
from proxy.server.service import Service
from proxy.server.steps import Forward
from proxy.server.visit import Visit
from proxy.store.chains import Link
from proxy.store.vault import Unavailable

_BOOKED_SECONDS = 86_400


class StoredResponse:
    def __init__(
        self, service: Service, caller: Caller, visit: Visit, response_id: str, deleting: bool
    ) -> None:
        self._service, self._visit, self._deleting = service, visit, deleting
        self._chains, self._tenant, self._id = service.store.chains, caller.tenant, response_id

    async def begin(self) -> Forward:
        link = await self._chains.get(self._tenant, self._id)
        shown = link.shown_previous_id if link and not self._deleting else ""
        return Forward(amendment=Amendment(shown) if shown else None)

    async def recover(self, reply: Reply) -> None:
        return None

    def reply_headers(self, status: int) -> dict[str, str]:
        return {}

    async def finish(self, reply: Reply) -> None:
        self._visit.replied(reply)
        try:
            if self._deleting and reply.status < 300:
                await self._chains.delete(self._tenant, self._id)
            elif reply.was_accepted or reply.usage:
                link = await self._chains.get(self._tenant, self._id)
                if link and link.unbooked:
                    await self._book(link, reply)
        except Unavailable:
            pass  # already logged and counted
        except Exception as error:
            faults.survived("observing", error)

    async def _book(self, link: Link, reply: Reply) -> None:
        service, entry = self._service, msgspec.msgpack.decode(link.unbooked, type=Entry)
        usage = reply.usage or Usage(link.tokens, estimated=True)
        output = wire.join(map(wire.dumps, reply.output)) if link.has_content else b""
        done = msgspec.structs.replace(link, unbooked=b"", tokens=usage.input + usage.output, output=output)
        # Polls may race, on any replica.
        if await service.store.vault.count(f"{self._tenant}:booked:{link.id}", 1, _BOOKED_SECONDS) in (
            1,
            None,
        ):
            service.books.answered(entry, usage, reply.withheld, service.config.models)
        await self._chains.record(self._tenant, entry.account, done)
