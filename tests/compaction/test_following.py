"""Two copies of a pruned request at once: one moves the checkpoints while the other reads them."""

import contextlib
import itertools
import json
from types import SimpleNamespace

from msgspec.structs import replace

from proxy.compaction.following import Follower
from proxy.compaction.policy import Policy
from proxy.compaction.ports import Found
from tests.recall.asking import history_from, result
from tests.store.sites import SqliteSite, checkpoint, scope


async def test_whichever_part_the_reader_saw_it_is_told_to_look_again(tmp_path):
    history = history_from(json.dumps({"input": [result(f"Result {n}.") for n in range(8)]}).encode())
    turn = SimpleNamespace(history=history, scope=scope(), policy=Policy(), answer=[])
    active, *hidden = (
        replace(checkpoint(count, f"at {count}"), fingerprint=history.fingerprint(count))
        for count in (2, 4, 6)
    )
    async with contextlib.aclosing(SqliteSite(tmp_path)) as site:
        store = (await site.replica()).checkpoints
        follower = Follower(store, books=None)
        await store.save(turn.scope, active, active=True)
        await follower.remember(turn, active.covered)
        for steps in hidden:
            await follower.keep_hidden(turn, replace(steps, shown=(("msg_1", b"digest"),)))
        for seen in itertools.product([0, 1], repeat=3):
            found = Found(active=[active] * seen[0], hidden=[*itertools.compress(hidden, seen[1:])])
            assert await follower.follow(turn, found) == (not all(seen))
