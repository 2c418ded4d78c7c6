"""The unmodified pi and opencode, set up by hand, through the installed proxy."""

import asyncio
from functools import partial

import pytest

from tests.integration.opencode import Opencode
from tests.integration.pages import own_summary_requests, shell_page
from tests.integration.pi import Pi
from tests.integration.tool_loop import DONE, ToolLoop, assert_carried
from tests.standin import Provider
from tests.standin.items import assistant_message
from tests.support.process import ProxyProcess

WINDOW = 20_000


async def test_pi_through_several_windows_and_a_resumed_session(tmp_path):
    async with (
        Provider(window=WINDOW, reply=ToolLoop(18, shell_page)) as provider,
        ProxyProcess(provider.url, tmp_path, "--context-window", WINDOW) as proxy,
    ):
        pi = Pi(tmp_path, proxy.url, window=WINDOW, compaction={"enabled": False})
        assert [await pi.turn(), await pi.turn("--continue")] == [DONE, DONE]
        await assert_carried(provider, proxy, provider.reply, windows=4)
        assert own_summary_requests(provider) == []


async def test_opencode_through_several_windows(tmp_path):
    async with (
        Provider(window=WINDOW, reply=ToolLoop(26, shell_page)) as provider,
        ProxyProcess(provider.url, tmp_path, "--context-window", WINDOW) as proxy,
    ):
        assert await Opencode(tmp_path, proxy.url, compaction={"auto": False}).turn() == DONE
        await assert_carried(provider, proxy, provider.reply, windows=4)


@pytest.mark.timeout(600)
async def test_opencode_pays_no_more_summaries_when_it_prunes(tmp_path):
    async def work(prune):
        (folder := tmp_path / str(prune)).mkdir()
        async with (
            Provider(window=40_000, reply=ToolLoop(8, partial(shell_page, repeats=1500))) as provider,
            ProxyProcess(provider.url, folder, "--context-window", 40_000) as proxy,
        ):
            opencode = Opencode(folder, proxy.url, compaction={"auto": False, "prune": prune})
            async with opencode.serving() as attached:
                for turn in range(7):
                    await opencode.turn(*attached, *["--continue"] * bool(turn))
            assert provider.reply.pages_read == 7 * 8
            await assert_carried(provider, proxy, provider.reply, windows=8)
            paid = [call for call in provider.side_calls if call.accepted]
            return len(paid), await proxy.metric("prefix_breaks_total", cause="client_history")

    (usual, no_edits), (paid, edits) = await asyncio.gather(work(False), work(True))
    print(f"{paid} summaries with {edits:.0f} prunings, and {usual} with none")
    assert no_edits == 0 < edits and paid <= usual + 2


async def test_nothing_more_is_prepared_once_pi_has_compacted_first(tmp_path):
    loop = ToolLoop(45, shell_page)

    async def reply(call):
        return await loop(call) if call.body.get("tools") else [assistant_message("Pages were read.")]

    async with (
        Provider(window=100_000, reply=reply) as provider,
        ProxyProcess(provider.url, tmp_path, "--context-window", 100_000, "--strategy", "summary") as proxy,
    ):
        pi = Pi(tmp_path, proxy.url, window=100_000)
        assert [await pi.turn(*["--continue"] * bool(turn)) for turn in range(4)] == [DONE] * 4
        assert len(own_summary_requests(provider)) >= 2 and len(provider.side_calls) == 1
        assert proxy.log.count("In pi's settings.json") == 1
