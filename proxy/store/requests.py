"""The newest requests, by id. Each process writes its own ring of pages, so an id says where to look."""

import os
import re
from collections import OrderedDict

from msgspec import Struct

from proxy.store.backend import Record
from proxy.store.vault import Vault

KEPT_REQUESTS = 100_000  # by each process
KEPT_SECONDS = 24 * 3600
_PAGE = 32
_OPEN_PAGES = 4096  # that a slow request may still add to
_ID = re.compile(r"cpr_([0-9a-f]{16})([0-9a-f]{10})")


class RequestRecord(Struct, frozen=True, kw_only=True, gc=False):
    """It holds no content."""

    id: str
    time: float
    route: str
    transport: str
    status: int
    outcome: str
    fault: str  # whose: "client", "provider" or "proxy"; empty if it did not fail
    error: str  # a code
    provider_request_id: str
    response_id: str
    conversation: str
    model: str
    team: str
    cohort: str
    action: str
    upstream_calls: int
    received_bytes: int
    sent_bytes: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    seconds: float
    added_seconds: float
    stall_seconds: float
    first_byte_seconds: float


class Requests:
    def __init__(self, vault: Vault) -> None:
        self._vault, self._writer, self._count = vault, os.urandom(8).hex(), 0
        self._pages: OrderedDict[int, list[RequestRecord]] = OrderedDict()
        self._changed: dict[int, list[RequestRecord]] = {}

    def new_id(self) -> str:
        number, self._count = self._count, self._count + 1
        if not number % _PAGE:
            self._pages[number // _PAGE] = []
            if len(self._pages) > _OPEN_PAGES:
                self._pages.popitem(last=False)
        return f"cpr_{self._writer}{number:010x}"

    def note(self, record: RequestRecord) -> None:
        number = int(record.id[-10:], 16) // _PAGE
        if (page := self._pages.get(number)) is not None:
            page.append(record)
            self._changed[number] = page
            if len(page) == _PAGE:
                del self._pages[number]

    def flush(self) -> None:
        changed, self._changed = self._changed, {}
        for number, page in changed.items():
            if self._count - number * _PAGE < KEPT_REQUESTS:
                key = _key(self._writer, number)
                self._vault.write_later(Record(key, self._vault.seal(page, key), seconds=KEPT_SECONDS))

    async def get(self, request_id: str) -> RequestRecord | None:
        """Raises Unavailable."""
        if not (parts := _ID.fullmatch(request_id)):
            return None
        self.flush()
        key = _key(parts[1], int(parts[2], 16) // _PAGE)
        page = self._vault.open((await self._vault.read([key]))[0], key, list[RequestRecord])
        return next((record for record in page or () if record.id == request_id), None)


def _key(writer: str, page: int) -> str:
    return f"requests:{writer}:{page % (KEPT_REQUESTS // _PAGE)}"
