"""Stores that hold records of format 2: a trim that offers recall, and the hidden steps of a recall.

`python -m tests.store.format_2` made the files in `data/`. Do not make them again.
"""

import asyncio
import json

from tests.recall.model import FACT, Model, quoting, recall, recalled
from tests.standin import Provider
from tests.standin.items import assistant_message, text_of
from tests.store.format_1 import LABEL, proxy_on, sent_digest, write_files
from tests.store.sites import DATA
from tests.support.agent import TOOL, call, post, user, worked_history

HISTORY = [*worked_history(60, tokens=1500), user("What opens the vault?")]
HISTORY[2]["output"] += FACT
GOING_ON = [*HISTORY, assistant_message(FACT), user("Thanks.")]
TRIMMING = {"COMPACTION_PROXY_CONTEXT_WINDOW": "400000", "COMPACTION_PROXY_STRATEGY": "auto"}
FIELDS = {"headers": LABEL, "tools": [TOOL], "store": False}


class Format2Contract:
    async def test_a_store_of_format_2_opens_whole(self, site, tmp_path):
        await site.load("format_2")
        written = json.loads((DATA / "format_2.json").read_text())[site.kind]
        async with (
            Provider(window=400_000, reply=(model := Model())) as provider,
            proxy_on(site, provider, tmp_path / "logs", TRIMMING) as proxy,
        ):
            shown = (await call("GET", f"{proxy.admin_url}/api/conversations/fixture")).json
            assert (shown["trims"], shown["recalls"]) == (1, 1)

            model.then([recall(items=["#3"])], quoting)
            result = await post(proxy.url, input=GOING_ON, **FIELDS)
            assert (result.action, text_of(result.output[0])) == ("reused", FACT)
            assert sent_digest(provider) == written["sent"] and FACT in recalled(provider.client_calls[0])[0]
            assert await proxy.metric("faults_total") == 0


async def write(site, folder):
    async with (
        Provider(window=400_000, reply=(model := Model())) as provider,
        proxy_on(site, provider, folder, TRIMMING) as proxy,
    ):
        model.then([recall()], quoting)
        assert (await post(proxy.url, input=HISTORY, **FIELDS)).action == "compacted"
        await post(proxy.url, input=GOING_ON, **FIELDS)
    return {"sent": sent_digest(provider, -1)}


if __name__ == "__main__":
    asyncio.run(write_files("format_2", write))
