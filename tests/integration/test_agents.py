"""The unmodified pi and opencode, set up by hand, through the installed proxy."""

from tests.integration.opencode import Opencode
from tests.integration.pages import own_summary_requests, shell_page
from tests.integration.pi import Pi
from tests.integration.tool_loop import DONE, ToolLoop, assert_carried
from tests.standin import Provider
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
