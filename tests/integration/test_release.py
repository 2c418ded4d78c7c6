"""What the last release stored is sent the same by this code, and the two can serve side by side."""

import asyncio
import shutil

import msgspec

from tests.integration.release import ReleaseProcess
from tests.recall.model import FACT, TOOL, Model, declared_tools, quoting, recall
from tests.server.support import eventually
from tests.standin import Provider
from tests.standin.items import function_call, text_of
from tests.support.agent import Agent, post, tool_pair, user, worked_history
from tests.support.process import ProxyProcess

WINDOW = ("--context-window", 8000)
STRATEGIES = ("summary", "remote-v2", "remote-legacy", "mask")
# Only the release that writes the store has these. Both readers have default settings.
WRITER = 'strategy = "summary"\nprepare = false\n' + "".join(
    f'[[rules]]\nmatch.headers.x-case = "{case}"\n{setting}\n'
    for case, setting in [
        *((name, f'strategy = "{name}"') for name in STRATEGIES),
        ("prepare", "prepare = true"),
    ]
)


async def prepared_agent(release, task, **options):
    """One step short of the limit, with its checkpoint made and not yet used."""
    before = await release.metric("prepared_checkpoints_total", fate="made")

    async def is_prepared():
        return await release.metric("prepared_checkpoints_total", fate="made") > before

    agent = Agent(release.url, task, headers={"x-case": "prepare"}, **options)
    await agent.step()
    agent.new[0]["output"] = " word" * 4000
    await agent.run(5)
    await eventually(is_prepared)
    agent.new[0]["output"] = " word" * 1100
    return agent


async def write_store(release, provider):
    """Returns, by name, the next request of each conversation and the action that it must get."""
    cases = {}
    compacted = await post(release.url, "/responses/compact", input=worked_history(12, task="Our item."))
    assert compacted.json["output"][-1]["encrypted_content"].startswith("compaction-proxy.")
    cases["our item"] = {"input": [*compacted.json["output"], user("More.")]}, "none"

    provider.trigger = provider.compact = True
    for strategy in STRATEGIES:
        history, fields = worked_history(15, task=f"By {strategy}."), {"model": f"model-{strategy}"}
        assert (await post(release.url, headers={"x-case": strategy}, input=history, **fields)).status == 200
        assert await release.metric("compactions_total", status="completed", strategy=strategy) >= 1
        cases[strategy] = {"input": [*history, *tool_pair(15, 50)], **fields}, "reused"

    cut = Agent(release.url, "A chain that was cut.", chained=True)
    assert "compacted" in [result.action for result in await cut.run(17)]
    cases["chain"] = cut.request(), "reused"
    cases["prepared"] = (await prepared_agent(release, "Prepared.")).request(), "compacted"
    # Its cut sends the history anew, and so shows every stored link.
    cases["prepared chain"] = (await prepared_agent(release, "Chained.", chained=True)).request(), "compacted"
    return cases


async def sent_by(replica, provider, cases):
    sent, side_calls = {}, len(provider.side_calls)
    for name, (request, action) in cases.items():
        result = await post(replica.url, **request)
        assert (name, result.status, result.action) == (name, 200, action)
        sent[name] = provider.client_calls[-1].raw
    # Where it cuts a chain, the release also drops the client's spaces between top-level fields.
    sent["prepared chain"] = msgspec.json.encode(
        msgspec.json.decode(sent["prepared chain"], type=dict[str, msgspec.Raw])
    )
    assert len(provider.side_calls) == side_calls
    assert await replica.metric("faults_total") == 0
    return sent


async def test_the_releases_store_gives_the_same_upstream_bytes(tmp_path):
    async with Provider() as provider:
        async with ReleaseProcess(provider.url, tmp_path / "old", *WINDOW, config=WRITER) as release:
            cases = await write_store(release, provider)
        shutil.copytree(tmp_path / "old", tmp_path / "new")
        async with ReleaseProcess(provider.url, tmp_path / "old", *WINDOW) as release:
            expected = await sent_by(release, provider, cases)
        async with ProxyProcess(provider.url, tmp_path / "new", *WINDOW) as proxy:
            assert await sent_by(proxy, provider, cases) == expected
    assert b"CONTEXT CHECKPOINT SUMMARY" in expected["our item"]
    assert b"previous_response_id" not in expected["prepared chain"]
    assert provider.rejections == []


async def test_the_release_opens_a_sqlite_file_that_we_are_using_and_shares_its_checkpoints(tmp_path):
    flags = (*WINDOW, "--strategy", "summary")
    env = {"COMPACTION_PROXY_RECALL": "false"}
    async with (
        Provider() as provider,
        ProxyProcess(provider.url, tmp_path, *flags, env=env) as proxy,
        ReleaseProcess(provider.url, tmp_path, *flags) as release,
    ):
        for task, replicas in (("Ours.", (proxy, release)), ("Theirs.", (release, proxy))):
            history = worked_history(15, task=task)
            assert [(await post(r.url, input=history)).action for r in replicas] == ["compacted", "reused"]
            assert provider.client_calls[-1].raw == provider.client_calls[-2].raw
        assert await proxy.metric("faults_total") == await release.metric("faults_total") == 0


async def test_a_chain_that_the_release_has_just_begun_under_a_summary_keeps_its_originals(tmp_path):
    flags = (*WINDOW, "--strategy", "summary")
    async with (
        Provider(window=8000, reply=(model := Model())) as provider,
        ProxyProcess(provider.url, tmp_path, *flags) as proxy,
        ReleaseProcess(provider.url, tmp_path, *flags) as release,
    ):
        await asyncio.sleep(1)  # for ours to notice the release
        history = worked_history(15)
        next(item for item in history if "output" in item)["output"] += FACT
        agent = Agent(release.url, chained=True)
        agent.new = history
        assert (await agent.step()).action == "compacted"
        agent.url = proxy.url  # before the release has written the link
        await agent.run(20)
        model.then([recall()], quoting)
        assert text_of((await agent.step()).output[0]) == FACT
    assert provider.rejections == []


async def test_in_a_rolling_upgrade_the_release_never_offers_a_tool_that_it_would_not_answer(tmp_path):
    async def is_idle():
        return not await proxy.metric("compactions_running")

    flags = (*WINDOW, "--strategy", "summary")
    async with (
        Provider(window=8000, reply=(model := Model())) as provider,
        ProxyProcess(provider.url, tmp_path, *flags) as proxy,
        ReleaseProcess(provider.url, tmp_path, *flags) as release,
    ):
        agent = Agent(proxy.url)
        await agent.step()
        agent.new[0]["output"] += FACT
        await agent.run(20)
        for _ in range(6):
            agent.url = proxy.url
            if TOOL in declared_tools(provider.client_calls[-1]):
                model.then([recall()], lambda call: [*quoting(call), function_call("read")])
                assert text_of((await agent.step()).output[0]) == FACT
            await eventually(is_idle)  # A summary that ours is preparing does declare the tool.
            agent.url, before = release.url, len(provider.calls)
            await agent.run(4)
            assert not any(TOOL.encode() in call.raw for call in provider.calls[before:])
            agent.url = proxy.url
            await agent.run(10)
        assert await proxy.metric("recalls_total", outcome="found") >= 2
        assert await proxy.metric("faults_total") == await release.metric("faults_total") == 0
    assert provider.rejections == []
