"""The page in real Chromium."""

import contextlib
import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.accounting.traffic import PRICED
from tests.standin import Fault, Provider
from tests.standin.items import assistant_message, text_of
from tests.standin.replies import summary_reply
from tests.support.agent import Agent, post
from tests.support.process import PATIENCE
from tests.support.serving import local_proxy

MARKUP = '"></title></pre><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}'
expect.set_options(timeout=PATIENCE * 1000)


@contextlib.asynccontextmanager
async def browsing(proxy, **options):
    """Fails on a script's error, a breach of the content policy, or a request to anywhere else."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, problems = await browser.new_page(**options), []
        page.on("pageerror", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(proxy.admin_url) or problems.append(sent.url))
        reply = await page.goto(proxy.admin_url)
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert "unsafe" not in reply.headers["content-security-policy"]
        yield page
        assert not problems
        await browser.close()


async def test_the_page_follows_a_conversation_from_nothing_with_no_reload():
    async with Provider() as provider, contextlib.AsyncExitStack() as serving:
        settings = {"context_window": 8000, "show_summaries": True, "prepare": False, "admin_token": "sesame"}
        proxy = await serving.enter_async_context(local_proxy(provider.url, config=PRICED, **settings))
        async with browsing(proxy, http_credentials={"username": "", "password": "sesame"}) as page:
            await expect(page.locator("main")).to_contain_text(f"OPENAI_BASE_URL={proxy.url}")
            await expect(page.locator("main")).to_contain_text(f'openai_base_url="{proxy.url}"')
            agent = Agent(proxy.url, prompt_cache_key="fix/tests")
            await agent.run(16)
            await page.get_by_role("link", name="fix/tests").click()
            await expect(page.locator(".mark")).to_have_count(1)
            await expect(page.locator("#totals")).to_contain_text(
                re.compile(r"Estimated net saving\s+.?\$\d")
            )
            await expect(page.locator(".lineage")).to_contain_text(re.compile(r"Tool results\d+"))
            await page.locator(".lineage summary").click()
            await expect(page.locator(".lineage details pre")).to_contain_text("PREVIOUSLY")

            while (await agent.step()).action != "compacted":
                pass
            await expect(page.locator(".mark")).to_have_count(2)
            await expect(page.locator(".lineage details")).to_have_count(2)
            await expect(page.locator("details[open]")).to_have_count(1)
            await page.get_by_role("button", name="Rebuild").click()
            await expect(page.get_by_text("The next request will rebuild it.")).to_be_visible()
            await expect(page.locator("#stale")).to_be_hidden()
            await serving.aclose()
            await expect(page.get_by_role("alert")).to_contain_text("Stale")
            await expect(page.locator("#status")).to_contain_text("Not updating")
            await expect(page.locator(".mark")).to_have_count(2)


@pytest.mark.parametrize(("theme", "width"), [("light", 1200), ("dark", 360)])
async def test_clients_text_stays_text_and_fits_the_screen_in_both_themes(theme, width):
    def marked_up_summary(call):
        return [assistant_message(text_of(summary_reply(call)[0]) + MARKUP)]

    async with (
        Provider(side_reply=marked_up_summary, usage=False) as provider,
        local_proxy(provider.url, context_window=8000, show_summaries=True) as proxy,
    ):
        await Agent(proxy.url, model=MARKUP, prompt_cache_key=MARKUP + "W" * 100).run(18)
        await Agent(proxy.url, prompt_cache_key="another").step()
        async with browsing(proxy, color_scheme=theme, viewport={"width": width, "height": 800}) as page:

            async def check():
                await expect(page.locator("main")).to_contain_text(MARKUP)
                await expect(page.locator("main")).to_contain_text("tokens are estimated")
                await expect(page.locator("main img, main script")).to_have_count(0)
                assert "$" not in await page.locator("main").inner_text()
                assert await page.evaluate("document.documentElement.scrollWidth") <= width
                background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
                assert (int(re.search(r"\d+", background)[0]) < 128) == (theme == "dark")

            await page.get_by_label("Search").fill(MARKUP)
            await page.get_by_role("button").click()
            await expect(page.locator(".name")).to_have_count(1)
            await expect(page.get_by_label("Search")).to_have_value(MARKUP)
            await check()
            await page.locator(".name a").click()
            await expect(page.locator(".lineage details pre").first).to_contain_text(MARKUP)
            await check()

            await page.goto(f"{proxy.admin_url}/?limit=1&sort=requests")
            await page.get_by_role("link", name="Next page").click()
            await expect(page.locator(".name a")).to_have_text("another")
            await page.goto(f"{proxy.admin_url}/conversations/nobody")
            await expect(page.locator("main")).to_contain_text("No conversation has this id")


async def test_spend_failures_and_search_on_a_phone():
    async with (
        Provider() as provider,
        local_proxy(provider.url, config=PRICED, team_header="x-team") as proxy,
    ):
        for label, steps in (("dear", 5), ("cheap", 1)):
            await Agent(proxy.url, label, prompt_cache_key=label, headers={"x-team": MARKUP[:60]}).run(steps)
        provider.faults.append(Fault("status", status=500))
        failed = (await post(proxy.url, input="Hi")).headers["x-compaction-request-id"]
        async with browsing(proxy, viewport={"width": 390, "height": 800}) as page:

            async def assert_all_is_on_screen():
                edges = await page.locator("td, dd, a, input, select").evaluate_all(
                    "all => all.map(each => each.getBoundingClientRect().right)"
                )
                assert min(edges) > 0 and max(edges) <= 390 and not await page.locator("main img").count()

            await page.goto(f"{proxy.admin_url}/?utm_source=x&sort=spend")
            await expect(page.locator(".name a")).to_have_text(["dear", "cheap"])
            await expect(page.locator('#conversations [data-name="Spent"]').first).to_contain_text("$")
            await assert_all_is_on_screen()
            own_id = (await page.locator(".name a").first.get_attribute("href")).rpartition("-")[2]
            await page.get_by_label("Search").fill(own_id)
            await page.get_by_label("Search").press("Enter")
            await expect(page.locator(".name")).to_contain_text(["Matches its id"])

            await page.evaluate("getSelection().selectAllChildren(document.querySelector('#totals'))")
            await Agent(proxy.url, "Another.").step()
            await expect(page.locator("#status")).to_contain_text("Paused")

            await expect(page.locator("#failures")).to_contain_text("provider")
            await page.get_by_role("link", name="Requests").click()
            await page.get_by_label("Request id").fill(f" {failed} ")
            await page.get_by_role("button").click()
            await expect(page.locator("dl")).to_contain_text("upstream_error")
            await assert_all_is_on_screen()
            await page.get_by_role("link", name="Spend").click()
            await expect(page.locator("#spend")).to_contain_text(MARKUP[:60])
            await expect(page.locator("#cohorts")).to_contain_text("on")
            await assert_all_is_on_screen()
