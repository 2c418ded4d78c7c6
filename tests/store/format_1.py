"""Stores that the proxy wrote in format 1, which every later release must open whole.

`python -m tests.store.format_1` made the files in `data/`. Do not make them again: a new format
gets files of its own.
"""

import asyncio
import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from tests.standin import Provider
from tests.standin.items import assistant_message
from tests.store.served import ENVIRONMENT
from tests.store.sites import DATA, SqliteSite, ValkeySite
from tests.support.agent import call, post, user, worked_history
from tests.support.process import ProxyProcess
from tests.support.valkey import valkey

HISTORY = [*worked_history(15), user("What did you find?")]
LABEL = {"x-compaction-conversation": "fixture"}
SUMMARY = "CONTEXT CHECKPOINT SUMMARY\n\nPREVIOUSLY\n- Written in format 1.\n\nCURRENT TASK\n- Carry on."


def proxy_on(site, provider, folder, settings=None):
    """Tenants depend on the upstream's URL, so that is fixed, and the stand-in is reached as its proxy."""
    route = {"http_proxy": provider.url.removesuffix("/v1"), "COMPACTION_PROXY_RETENTION_DAYS": "36500"}
    return ProxyProcess(
        "http://provider.invalid/v1", folder, env=ENVIRONMENT | route | (settings or {}), store=site.url
    )


def sent_digest(provider, number=0):
    return hashlib.sha256(provider.client_calls[number].raw).hexdigest()


class FormatContract:
    async def test_a_store_of_format_1_opens_whole(self, site, tmp_path):
        await site.load("format_1")
        written = json.loads((DATA / "format_1.json").read_text())[site.kind]
        async with Provider() as provider, proxy_on(site, provider, tmp_path / "logs") as proxy:
            shown = (await call("GET", f"{proxy.admin_url}/api/conversations/fixture")).json
            assert (shown["id"], shown["requests"]) == (written["conversation"], 2)
            assert [event["status"] for event in shown["checkpoints"]] == ["completed"]

            assert (await post(proxy.url, headers=LABEL, input=HISTORY)).action == "reused"
            assert sent_digest(provider) == written["sent"]

            # This provider has never heard of the response, so only the store can give its history.
            chained = {"previous_response_id": written["response"], "input": [user("Sum up.")]}
            assert (await post(proxy.url, headers=LABEL | {"x-compaction": "now"}, **chained)).status == 200
            (summarized,) = provider.side_calls
            for text in ("Written in format 1.", "Answer 1.", "And then?", "Answer 2."):
                assert text.encode() in summarized.raw
            assert await proxy.metric("faults_total") == 0


async def write(site, folder):
    answers = iter(["Answer 1.", "Answer 2."])
    provider = Provider(
        reply=lambda call: [assistant_message(next(answers))],
        side_reply=lambda call: [assistant_message(SUMMARY)],
    )
    async with provider, proxy_on(site, provider, folder) as proxy:
        first = (await post(proxy.url, headers=LABEL, input=HISTORY)).json["id"]
        second = await post(proxy.url, headers=LABEL, previous_response_id=first, input=[user("And then?")])
        shown = (await call("GET", f"{proxy.admin_url}/api/conversations/fixture")).json
    return {"conversation": shown["id"], "response": second.json["id"], "sent": sent_digest(provider)}


async def write_files(name, write):
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sqlite, redis = SqliteSite(folder), ValkeySite(await stack.enter_async_context(valkey(folder)))
        written = {site.kind: await write(site, folder) for site in (sqlite, redis)}
        shutil.copyfile(sqlite.path, DATA / f"{name}.db")
        (DATA / f"{name}.redis.json").write_text(json.dumps(await redis.dump(), indent=0) + "\n")
        (DATA / f"{name}.json").write_text(json.dumps(written, indent=2) + "\n")


if __name__ == "__main__":
    asyncio.run(write_files("format_1", write))
