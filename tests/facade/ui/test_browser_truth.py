"""The page claims only what happened, also when it is out of date or a part is down."""

import asyncio
import re
import time

from fiamme import Agent, Context
from fiamme.ui import pages
from tests.support import eventually

from .browser import IN_CHROMIUM, expect, glance, press

pytestmark = IN_CHROMIUM


async def test_a_late_decision_is_told_what_stands(open_site, browse):
    async with open_site() as site:
        await site.bus.publish("invoices.eu", "42")
        await site.bus.publish("articles.draft", {"title": "Late"})
        failed, doubt = await site.incident("failed"), await site.incident("in_doubt")
        async with browse(site, live=False) as page:
            answer = page.locator("#toast")
            await expect(page.locator(".incident")).to_have_count(2)
            await site.bus.cancel(failed.id)
            await press(page.locator("[data-kind=failed]"), "Resume")
            await expect(answer).to_contain_text(re.compile("Nothing changed.*cancelled already"))

            await expect(page.locator(".incident")).to_have_count(1)
            await site.bus.resume(doubt.id, happened=True)
            await press(page, "It did not happen", "Confirm")
            await expect(answer).to_contain_text(re.compile("Nothing changed.*said it happened"))
            assert site.room.posts == ["Late"]


async def test_a_session_that_was_cancelled_already(open_site, browse):
    async with open_site() as site:
        slow = await site.bus.publish("articles.draft", {"title": "Long", "slow": True})
        await site.until(slow.session, "running")
        async with browse(site, f"#/sessions/{slow.session}", live=False) as page:
            await press(page, "Cancel session")
            await site.bus.cancel(slow.session)
            await press(page, "Confirm")
            await expect(page.locator("#toast")).to_contain_text("cancelled already")


async def test_a_decision_is_refused_at_once_while_the_broker_is_down(open_site, browse, own_nats):
    async with open_site(url=own_nats.url) as site:
        await site.bus.publish("invoices.eu", "42")
        incident = await site.incident("failed")
        async with browse(site, refusals=True) as page:
            await press(page, "Cancel")
            own_nats.kill()
            try:
                started = time.monotonic()
                await press(page, "Confirm")
                await expect(page.locator("body")).to_contain_text("nothing was changed")
                assert time.monotonic() - started < 15, "it waited for JetStream's 20 s"
                await expect(page.locator("body")).not_to_contain_text("CONSUMER")
                assert (await site.get(f"incidents/{incident.id}"))["state"] == "open"
            finally:
                own_nats.start()


async def test_search_results_stay_live(open_site, browse):
    async with open_site() as site:
        first = await site.bus.publish("invoices.eu", "1", key="order-1")
        await site.until(first.session, "held")
        async with browse(site, "#/sessions?q=order-") as page:
            states = page.locator("tbody .badge")
            await expect(states).to_have_text(["held"])
            site.room.bank_is_up = True
            await site.bus.resume(first.session)
            await site.bus.publish("invoices.eu", "2", key="order-2")
            await expect(states).to_have_text(["done", "done"])


async def test_a_stalled_server_is_reported_and_then_read_again(open_site, browse):
    async with open_site() as site, browse(site, "#/rules") as page:
        await page.clock.install()
        await page.reload()
        await expect(page.locator(".source")).to_contain_text("SQLite")
        stalled, recovered = asyncio.Event(), asyncio.Event()

        async def stall(route):
            stalled.set()
            await recovered.wait()
            await route.continue_()

        await page.route("**/api/rules*", stall)
        await glance(page)
        await stalled.wait()
        await page.clock.fast_forward(45_000)
        await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
        await expect(page.locator(".source")).to_have_text("not updating")
        recovered.set()
        await expect(page.get_by_role("alert")).to_have_count(0)
        async with page.expect_request("**/api/rules*"):
            await page.clock.fast_forward(2_000)


async def test_emptied_pages_do_not_deny_incidents(open_site, browse, monkeypatch):
    monkeypatch.setattr(pages, "INCIDENT_PAGE", 1)
    async with open_site() as site:
        await site.bus.publish("invoices.eu", "42")
        older = await site.incident("failed")
        await site.bus.publish("articles.draft", {"title": "Late"})
        newer = await site.incident("in_doubt")
        async with browse(site, "#/incidents") as page:
            listed = page.locator("section").first.locator(".incident")
            await press(page, "Next")
            await expect(listed).to_have_attribute("data-kind", "failed")
            await page.reload()
            await expect(listed).to_have_attribute("data-kind", "failed")
            await site.bus.cancel(older.id)
            await glance(page)
            await expect(listed).to_have_attribute("data-kind", "in_doubt")
            await site.bus.cancel(newer.id)
            await page.get_by_role("link", name="Overview").click()
            await expect(page.locator("main")).to_contain_text("No incident is open")
            await expect(page.locator("main")).not_to_contain_text("Nothing was stopped")


async def test_a_search_finds_an_order_that_is_still_in_the_broker(open_site, browse):
    packer = Agent("packer")

    @packer.on("orders")
    async def pack(_, ctx: Context): ...

    async with open_site() as site:
        async with site.bus.running(packer):
            await site.until((await site.bus.publish("orders", key="order-70")).session, "done")
        order = await site.bus.publish("orders", {"n": 7}, key="order-7")

        async def counted():
            return any(a["in_broker"] for a in (await site.get("overview"))["status"]["agents"])

        await eventually(counted)
        async with browse(site, "#/sessions?q=order-7") as page:
            row = page.locator("tbody tr", has_text=order.session[:12])
            await expect(row).to_contain_text("packer")
            await expect(page.locator("tbody tr")).to_have_count(2)
            await row.get_by_role("link").click()
            await expect(page.locator("main")).to_contain_text("in the broker for packer")
