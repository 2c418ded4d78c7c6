"""Checkpoints, marks and learned facts: in the store, with memory in front of it and in place of it."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from blake3 import blake3

from proxy.background import offload
from proxy.bounded import Bounded
from proxy.compaction.ports import Found
from proxy.compaction.records import FORMAT, RECALL_FORMAT, Checkpoint, Mark, Scope, Trail
from proxy.history.fingerprint import SIZE, matches, short
from proxy.store.backend import ACTIVE, LEASE, Record, Slot, StoreError, has_active, scoped_key
from proxy.store.vault import Unavailable, Vault

_MAX_MARKS = 50_000
_INLINE_BYTES = 256 << 10
_FACT_SECONDS = 60
_WRITES_AT_ONCE = 16  # which leaves most connections to requests
_LIKELIEST_WITNESSES = 32  # are asked for first, since each older one may bring a whole trail

Place = tuple[bytes, str]  # a fingerprint, and the name of a slot there


@dataclass(slots=True)
class _Entry:
    """The slots at one fingerprint."""

    scope: Scope
    fingerprint: bytes
    origin: bytes  # of the store that holds them
    slots: dict[str, Checkpoint] = field(default_factory=dict)
    unsaved: set[str] = field(default_factory=set)

    @property
    def memory(self) -> int:
        return sum(8000 + len(c.replacement) + len(c.summary) for c in self.slots.values())


class Checkpoints:
    def __init__(self, vault: Vault, max_bytes: int, mark_seconds: float) -> None:
        self._vault, self._mark_seconds = vault, mark_seconds
        self._room = max_bytes
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._unsaved: dict[int, _Entry] = {}
        self._marks: OrderedDict[int, Mark] = OrderedDict()
        self._unsaved_marks: dict[Scope, Mark] = {}
        self._facts: Bounded[str, bool] = Bounded(10_000, _FACT_SECONDS)

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    async def find(self, scope: Scope, prints: bytes, beside: str = "") -> Found:
        marked = next(matches(prints, self._marks), None)
        mark = self._marks[short(marked)] if marked else None
        if mark and not beside and (certain := self._certain_along(prints)) is not None:
            return _found(certain, [], prints, mark)
        vault, entries = self._vault, self._entries_along(prints)
        held = {(entry.fingerprint, name): c for entry in entries for name, c in entry.slots.items()}
        unsaved = {(entry.fingerprint, name) for entry in entries for name in entry.unsaved}
        floor = next((key for key in held if key[1].startswith(ACTIVE)), None)
        wants_mark = len(prints) > SIZE and (vault.backend.has_company or not mark)
        key = _mark_key(scope) if wants_mark else ""
        # One that does not match still tells of a client that edits. It may be written while we wait.
        mark = mark or self._unsaved_marks.get(scope) or vault.open(vault.queued(key), key, Mark)
        origin = entries[-1].origin if floor else b""
        newer = prints[prints.rfind(floor[0]) :] if floor else prints
        try:
            stored_slots, leases, (sealed_mark, other) = await self._read(
                scope, newer, held, unsaved, (key, beside)
            )
        except Unavailable:
            return _found(held, [], prints, mark)

        usable = {place: held[place] for place in unsaved} | stored_slots
        if floor and not any(name.startswith(ACTIVE) for _, name in usable):
            if not await self._should_restore(entries[-1], origin):
                self._drop(entries[-1])
                return await self.find(scope, prints, beside)
            usable = held | usable
        stored = vault.open(sealed_mark, key, Mark)
        if stored and (not mark or prints.rfind(stored.fingerprint) > prints.rfind(mark.fingerprint)):
            mark = stored
        found = _found(usable, leases, prints, mark)
        found.is_overtaken = bool(
            stored and mark and stored.time > mark.time and stored.fingerprint not in prints
        )
        found.beside = other or b""
        return found

    async def save(self, scope: Scope, checkpoint: Checkpoint, *, active: bool) -> Checkpoint:
        name = f"{ACTIVE}{checkpoint.revision}{_suffix(checkpoint)}" if active else _prepared_slot(checkpoint)
        return await self._save(scope, name, checkpoint)

    async def save_hidden(self, scope: Scope, steps: Checkpoint) -> None:
        await self._save(scope, f"h{steps.id[-12:]}", steps)

    async def save_rebuild(self, scope: Scope, request: Checkpoint) -> None:
        """Raises Unavailable."""
        await self._put(scope, f"w{request.id[-12:]}", request, patient=True)

    async def _save(self, scope: Scope, name: str, checkpoint: Checkpoint) -> Checkpoint:
        try:
            return await self._put(scope, name, checkpoint)
        except Unavailable:
            entry = self._entries.get(short(checkpoint.fingerprint))
            if entry and name in entry.slots:
                return entry.slots[name]
            self._hold(scope, name, checkpoint, saved=False)
            return checkpoint

    async def lease(self, scope: Scope, fingerprint: bytes, holder: str, seconds: float) -> bool:
        try:
            return await self._vault.ask(self._vault.backend.lease, scope, fingerprint, holder, seconds)
        except Unavailable:
            return True

    def keep_mark(self, scope: Scope, mark: Mark, replacing: Mark | None) -> None:
        if replacing:
            self._marks.pop(short(replacing.fingerprint), None)
        self._marks[short(mark.fingerprint)] = mark
        while (
            len(self._marks) > _MAX_MARKS
            or next(iter(self._marks.values())).time < mark.time - self._mark_seconds
        ):
            self._marks.popitem(last=False)
        self._unsaved_marks[scope] = mark

    async def trail(self, scope: Scope) -> Trail | None:
        return await self._vault.get(_trail_key(scope), Trail)

    async def keep_trail(self, scope: Scope, trail: Trail, *, for_forks: bool = False) -> None:
        keys = [_trail_key(scope), _witness_key(scope, trail.witness)][: 1 + for_forks]
        for key in keys:
            self._vault.write_later(Record(key, self._vault.seal(trail, key), scope.conversation))
        await self._vault.write_now(keys)

    async def witnessed_trail(self, scope: Scope, witnesses: list[str]) -> Trail | None:
        keys = [_witness_key(scope, witness) for witness in witnesses]
        with suppress(Unavailable):
            for some in filter(None, (keys[:_LIKELIEST_WITNESSES], keys[_LIKELIEST_WITNESSES:])):
                for key, sealed in zip(some, await self._vault.read(some), strict=True):
                    if sealed:
                        return self._vault.open(sealed, key, Trail)
        return None

    async def fact(self, name: str) -> bool | None:
        fact = self._facts.get(name)
        if fact is None and (fact := await self._vault.get(self._fact_key(name), bool)) is not None:
            self._facts[name] = fact
        return fact

    def keep_fact(self, name: str, fact: bool, seconds: float) -> None:
        if self._facts.get(name) != fact:
            self._facts[name], key = fact, self._fact_key(name)
            self._vault.write_later(Record(key, self._vault.seal(fact, key), seconds=seconds))

    async def flush(self) -> None:
        """Raises Unavailable."""
        marks, self._unsaved_marks = self._unsaved_marks, {}
        for scope, mark in marks.items():
            key = _mark_key(scope)
            self._vault.write_later(Record(key, self._vault.seal(mark, key), scope.conversation))
        # Replicas disagree until the backlog is written. One goes first, because many failures at once
        # would give up a full store, which can still be read.
        backlog = list(self._unsaved.values())
        if backlog:
            await self._write_unsaved(backlog[0])
        for start in range(1, len(backlog), _WRITES_AT_ONCE):
            writes = map(self._write_unsaved, backlog[start : start + _WRITES_AT_ONCE])
            for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
                raise error

    def forget(self, owner_prefix: str) -> None:
        for entry in [e for e in self._entries.values() if e.scope.conversation.startswith(owner_prefix)]:
            self._drop(entry)
        for scope in [s for s in self._unsaved_marks if s.conversation.startswith(owner_prefix)]:
            del self._unsaved_marks[scope]

    async def _write_unsaved(self, entry: _Entry) -> None:
        for name in sorted(entry.unsaved):
            if name in entry.unsaved:
                await self._put(entry.scope, name, entry.slots[name], patient=True)

    async def _read(
        self,
        scope: Scope,
        prints: bytes,
        held: dict[Place, Checkpoint],
        unsaved: set[Place],
        keys: tuple[str, str],
    ) -> tuple[dict[Place, Checkpoint], list[str], list[bytes | None]]:
        """The checkpoints, the leases' holders and the records at `keys`. Raises Unavailable."""
        found: dict[Place, Checkpoint] = {}
        leases = []
        while True:
            slots, records = await self._vault.ask(
                self._vault.backend.find, scope, prints, held.keys() - unsaved, *keys
            )
            for slot in slots:
                if slot.name == LEASE:
                    leases.append(slot.value.decode(errors="replace"))
                elif checkpoint := await self._open(scope, slot) if slot.value else held.get(slot[:2]):
                    found[slot[:2]] = checkpoint
            active = [slot[:2] for slot in slots if slot.name.startswith(ACTIVE)]
            if not active or any(place in found for place in active):
                return found, leases, records
            # One that is damaged, or of a later format, must not hide those before it.
            prints = prints[: prints.find(active[0][0])]

    async def _put(
        self, scope: Scope, name: str, checkpoint: Checkpoint, patient: bool = False
    ) -> Checkpoint:
        vault, fingerprint = self._vault, checkpoint.fingerprint
        heavy = len(checkpoint.replacement) > _INLINE_BYTES
        slot = Slot(
            fingerprint,
            name,
            await offload(heavy, vault.seal, checkpoint, _slot_key(scope, fingerprint, name)),
        )
        replacing = _prepared_slot(checkpoint) if name.startswith(ACTIVE) else ""
        winner = await vault.ask(vault.backend.put_first, scope, slot, replacing, patient=patient)
        if winner != slot.value and (theirs := await self._open(scope, slot._replace(value=winner))):
            return theirs
        self._hold(scope, name, checkpoint, saved=True)
        return checkpoint

    async def _open(self, scope: Scope, slot: Slot) -> Checkpoint | None:
        key = _slot_key(scope, slot.fingerprint, slot.name)
        checkpoint: Checkpoint | None = await offload(
            len(slot.value) > _INLINE_BYTES, self._vault.open, slot.value, key, Checkpoint
        )
        if not checkpoint or checkpoint.format not in (FORMAT, RECALL_FORMAT):
            return None
        self._hold(scope, slot.name, checkpoint, saved=True)
        return checkpoint

    async def _should_restore(self, entry: _Entry, origin: bytes) -> bool:
        """The store lacks what we hold: it was erased or has expired, unless the store lost everything."""
        try:
            if not self._vault.is_up or not await self._vault.connect():
                return True  # for this request; a later one will find out
        except StoreError:
            return True
        if origin == self._vault.keyring.origin:
            return False
        for name, checkpoint in list(entry.slots.items()):
            self._hold(entry.scope, name, checkpoint, saved=False)
        return True

    def _certain_along(self, prints: bytes) -> dict[Place, Checkpoint] | None:
        """All that the store has along a history, if memory is known to hold it."""
        if self._unsaved or (places := self._vault.backend.certain_places(prints)) is None:
            return None
        held = {}
        for fingerprint, name in places:
            entry = self._entries.get(index := short(fingerprint))
            if not entry or entry.fingerprint != fingerprint or name not in entry.slots:
                return None
            self._entries.move_to_end(index)
            held[fingerprint, name] = entry.slots[name]
        return held

    def _entries_along(self, prints: bytes) -> list[_Entry]:
        entries = []
        for fingerprint in matches(prints, self._entries):
            entry = self._entries[index := short(fingerprint)]
            if entry.fingerprint == fingerprint:
                entries.append(entry)
                self._entries.move_to_end(index)
                if has_active(entry.slots):
                    break
        return entries

    def _hold(self, scope: Scope, name: str, checkpoint: Checkpoint, *, saved: bool) -> None:
        index = short(checkpoint.fingerprint)
        entry = self._entries.setdefault(index, _Entry(scope, checkpoint.fingerprint, b""))
        self._room += entry.memory
        entry.origin = self._vault.keyring.origin
        entry.slots[name] = checkpoint
        (entry.unsaved.discard if saved else entry.unsaved.add)(name)
        if name.startswith(ACTIVE):
            entry.slots.pop(_prepared_slot(checkpoint), None)
            entry.unsaved.discard(_prepared_slot(checkpoint))
        self._room -= entry.memory
        if entry.unsaved:
            self._unsaved[index] = entry
        else:
            self._unsaved.pop(index, None)
        while self._room < 0 and len(self._entries) > 1:
            # What the store does not have yet goes last.
            others = (e for e in self._entries.values() if e is not entry)
            self._drop(next((e for e in others if not e.unsaved), None) or next(iter(self._entries.values())))

    def _drop(self, entry: _Entry) -> None:
        self._unsaved.pop(short(entry.fingerprint), None)
        if dropped := self._entries.pop(short(entry.fingerprint), None):
            self._room += dropped.memory

    def _fact_key(self, name: str) -> str:
        return "fact:" + blake3(name.encode(), key=self._vault.keyring.identity).hexdigest(16)


def _found(slots: dict[Place, Checkpoint], leases: list[str], prints: bytes, mark: Mark | None) -> Found:
    found = Found(leases=leases, mark=mark)
    places = list(slots)
    if len(places) > 1:
        places.sort(key=lambda p: (prints.rfind(p[0]), slots[p].revision, p[1]), reverse=True)
    for place in places:
        if found.active and place[0] != found.active[0].fingerprint:
            break
        slot = slots[place]
        inactive = found.hidden if slot.shown else found.rebuilds if slot.asks_rebuild else found.prepared
        (found.active if place[1].startswith(ACTIVE) else inactive).append(slot)
    return found


def _prepared_slot(checkpoint: Checkpoint) -> str:
    return f"p{checkpoint.base_id[-12:]}{_suffix(checkpoint)}"


def _suffix(checkpoint: Checkpoint) -> str:
    """A replica that cannot read a format must find its own slot free."""
    return "r" if checkpoint.format == RECALL_FORMAT else ""


def _slot_key(scope: Scope, fingerprint: bytes, name: str) -> str:
    return scoped_key(scope, f"{fingerprint.hex()}:{name}")


def _mark_key(scope: Scope) -> str:
    return scoped_key(scope, f"mark:{scope.conversation}")


def _trail_key(scope: Scope) -> str:
    return scoped_key(scope, f"trail:{scope.conversation}")


def _witness_key(scope: Scope, witness: str) -> str:
    return scoped_key(scope, f"witness:{witness}")
