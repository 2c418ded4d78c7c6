"""A scripted model that keeps a client reading pages, and the checks that such a loop must pass."""

import asyncio
import json

from tests.standin.items import assistant_message, function_call, reasoning

DONE = "All pages are read."
TASK = "Read the next pages"


def read_page(number):
    return function_call("read_page", number=number)


class ToolLoop:
    """Each turn is `pages` tool calls and a final message.

    It counts for itself, because a compacted history no longer says how far the loop has come.
    """

    def __init__(self, pages, tool_call=read_page):
        self.pages, self.tool_call = pages, tool_call
        self.pages_read = self.read_this_turn = 0
        self.deliveries = []  # (page, the call that had to bring it)
        self.hang_at = None
        self.hanging = asyncio.Event()

    async def __call__(self, call):
        if self.read_this_turn:
            self.deliveries.append((self.pages_read, call))
        if self.pages_read == self.hang_at and not self.hanging.is_set():
            self.hanging.set()
            await asyncio.Future()  # until the caller hangs up
        if self.read_this_turn >= self.pages:
            self.read_this_turn = 0
            return [reasoning(), {**assistant_message(DONE), "phase": "final_answer"}]
        self.pages_read += 1
        self.read_this_turn += 1
        remark = {**assistant_message("Turning the page."), "phase": "commentary"}
        return [reasoning(), remark, self.tool_call(self.pages_read)]

    def assert_model_saw_its_work(self):
        assert self.deliveries
        for page, call in self.deliveries:
            prompt = json.dumps(call.input)
            assert TASK in prompt, f"the task was lost at page {page}"
            assert f"page {page} " * 100 in prompt, f"page {page} never reached the model"


async def completed_compactions(proxy, **labels):
    return await proxy.metric("compaction_proxy_compactions_total", status="completed", **labels)


async def kill_proxy_during(client, loop, proxy, page):
    """Kill and restart the proxy with a request in flight, which the client then has to retry.

    Returns the client's result and the compactions that the first process counted.
    """
    loop.hang_at = page

    async def restart():
        await loop.hanging.wait()
        counted = await completed_compactions(proxy)
        await proxy.restart(kill=True)
        return counted

    async with asyncio.TaskGroup() as group:
        result, counted = group.create_task(client), group.create_task(restart())
    return result.result(), counted.result()


async def assert_carried(provider, proxy, *loops, windows, earlier_compactions=0, other_breaks=0):
    """`other_breaks` are cache breaks that no compaction of the proxy's own accounts for."""
    assert [call.rejection for call in provider.rejections] == []
    compactions = earlier_compactions + await completed_compactions(proxy)
    assert compactions >= windows - 1
    assert windows - 1 <= provider.cache_breaks() <= compactions + other_breaks
    assert "Traceback" not in proxy.log
    for loop in loops:
        loop.assert_model_saw_its_work()
