"""Answering waits from the page."""

import re

from fiamme import Agent, Context
from tests.support import eventually

from .browser import IN_CHROMIUM, expect, fits_a_phone, press

pytestmark = IN_CHROMIUM


async def test_a_person_answers_and_is_told_what_counts(open_site, browse, ledger):
    clerk, answers = Agent("clerk"), {}

    @clerk.on("refunds")
    async def refund(name: str, ctx: Context):
        ask, returns = {"id": 2**60 + 1, "note": "<b>"}, int if name == "amount" else bool
        answers[name] = await ctx.wait("approval", name, ask=ask, returns=returns)

    async with open_site(clerk, ledger=ledger) as site:
        names = "first", "second", "amount", "raced", "dropped"
        tasks = {n: await site.bus.publish("refunds", n, tenant="acme") for n in names}

        async def all_wait():
            return len(await site.bus.waits()) == 5

        await eventually(all_wait)
        async with browse(site, live=False, refusals=True) as page:
            await page.get_by_role("link", name="5 questions wait for an answer").click()
            card = {name: page.locator(".wait", has_text=f"approval {name}") for name in names}
            toast = page.locator("#toast")
            await expect(card["first"].locator("pre")).to_contain_text(f"{2**60 + 1},")
            await expect(card["amount"].get_by_role("button")).to_have_text(["Send"])
            assert await fits_a_phone(page)

            await site.bus.signal("approval", "raced", False, tenant="acme")
            await press(card["raced"], "Approve")
            await expect(toast).to_contain_text(re.compile("Nothing changed.*stands: false"))
            await expect(card["raced"]).to_have_count(0)

            await site.bus.cancel(tasks["dropped"].session)
            await site.until(tasks["dropped"].session, "cancelled")
            await press(card["dropped"], "Approve")
            await expect(toast).to_contain_text("Nothing was sent")
            assert not (await site.bus.signal("approval", "dropped", tenant="acme")).duplicate

            await press(card["first"], "Approve")
            await expect(toast).to_have_text("Answered approval first for acme: true")
            await press(card["second"], "Refuse")
            await expect(card["second"]).to_have_count(0)
            for text, said in (("twelve", "is not JSON"), ("12", "Answered approval amount")):
                await card["amount"].get_by_label("Answer").fill(text)
                await press(card["amount"], "Send")
                await expect(toast).to_contain_text(said)
            await expect(page.locator("main")).to_contain_text("No handler in this ledger waits")
            await eventually(lambda: len(answers) == 4)
            assert answers == {"first": True, "second": False, "amount": 12, "raced": False}
