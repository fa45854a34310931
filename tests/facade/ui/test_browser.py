"""The page itself, in headless Chromium."""

import re

from fiamme import Agent, Bus, Context
from fiamme.bus.reports import search
from fiamme.ui.server import dashboard
from tests.support import eventually

from .browser import IN_CHROMIUM, expect, fits_a_phone, glance, press
from .conftest import TRACE_URL, Site
from .newsroom import INTENT, wanderer

MARKUP = "<img src=x onerror=alert(1)></pre><script>alert(2)</script>"

pytestmark = IN_CHROMIUM


async def test_a_night_of_decisions(open_site, browse, monkeypatch):
    monkeypatch.setattr(search, "SCAN_SECONDS", 0)  # so that a search takes several answers
    monkeypatch.setattr(search, "SCAN_NUMBERS", 20)
    async with open_site() as site, browse(site) as page:
        bus, room = site.bus, site.room
        headline = page.get_by_role("heading", level=1)
        card = {
            kind: page.locator(f"[data-kind={kind}]") for kind in ("loop", "failed", "in_doubt")
        }
        await expect(headline).to_have_text("Nothing needs you")
        loop = await bus.publish("articles.draft", {"title": "Again", "hopeless": True})
        late = await bus.publish("articles.draft", {"title": "Late 1"})
        await site.until(loop.session, "held")
        await site.until(late.session, "held")
        await glance(page)
        await expect(headline).to_have_text("2 incidents need a decision")
        await expect(page.locator(".edge.stopped")).to_have_count(4)

        # An update that puts a new card above this one leaves the operator where they were.
        await card["loop"].locator("summary").click()
        field = card["loop"].get_by_label("Correct the intent")
        await field.press_sequentially("Be br")
        place = (await field.bounding_box())["y"]
        assert await page.evaluate("scrollY") > 0
        await bus.publish(f"invoices.{'x' * 200}", f"{MARKUP}\x1b[2J\u202e", key=MARKUP)
        await expect(headline).to_have_text("3 incidents need a decision")
        await page.keyboard.type("ief")
        await expect(field).to_have_value("Be brief")
        assert abs((await field.bounding_box())["y"] - place) < 2

        await card["failed"].locator("summary").click()
        await expect(card["failed"].locator("ol pre")).to_have_text(rf"{MARKUP}\x1b[2J\u202e")
        await expect(page.locator("main img, main script")).to_have_count(0)
        assert await fits_a_phone(page)

        first = await site.incident("loop")
        await press(card["loop"], "Resume")

        async def stopped_anew():
            return (await site.incident("loop")).id != first.id

        await eventually(stopped_anew)
        await glance(page)
        await expect(card["loop"]).not_to_contain_text(first.id[:12])
        assert (await site.get(f"sessions/{loop.session}"))["report"][
            "corrected_intent"
        ] == "Be brief"
        await press(card["loop"], "Cancel session", "Back")
        await site.until(loop.session, "held")
        await press(card["loop"], "Cancel session", "Confirm")
        await site.until(loop.session, "cancelled")

        await press(card["in_doubt"], "It happened", "Confirm")
        await site.until(late.session, "done")
        later = await bus.publish("articles.draft", {"title": "Late 2"})
        await site.until(later.session, "held")
        room.blog_is_up = room.bank_is_up = True
        await press(card["failed"], "Resume")
        await eventually(lambda: room.invoices)
        await expect(card["failed"]).to_have_count(0)
        await press(card["in_doubt"], "It did not happen", "Confirm")
        await site.until(later.session, "done")
        assert room.posts == ["Late 1", "Late 2", "Late 2"]
        await expect(headline).to_have_text("Nothing needs you")

        await page.get_by_role("link", name="Incidents").click()
        await expect(page.locator(".incident")).to_have_count(5)
        await page.get_by_role("link", name="Sessions").click()
        await expect(page.locator("tbody a", has_text=loop.session[:12])).to_be_visible()
        await page.get_by_role("searchbox").fill("<script>")
        await expect(page.locator("tbody a", has_text=later.session[:12])).to_have_count(0)
        await expect(page.locator("tbody tr")).to_have_count(1)
        await page.locator("tbody a").click()
        await page.locator("button.line").click()
        await expect(page.locator(".inspection")).to_contain_text(f"Key{MARKUP}")
        await expect(page.locator("main img, main script")).to_have_count(0)
        assert await fits_a_phone(page)


async def test_the_headline_names_the_ledger_that_agents_use(open_site, browse, nats, namespace):
    async with (
        open_site(ledger="shop.db"),
        Bus(nats.url, ledger="other.db", config={"namespace": namespace}) as bus,
        dashboard(bus) as address,
        browse(Site(address=address)) as page,
    ):
        headline = page.get_by_role("heading", level=1)
        await expect(headline).to_have_text(re.compile(r"No agent uses this ledger.*shop\.db"))
        assert await fits_a_phone(page)
        async with bus.running(wanderer()):
            await expect(headline).to_have_text(re.compile(r"agents also use .*shop\.db"))


async def test_drift_and_a_session_of_5000_messages(open_site, browse):
    mailer = Agent("mailer")

    @mailer.on("mail.all")
    async def to_all(count: int, ctx: Context):
        for n in range(count):
            ctx.publish(f"mail.to.{n}", n)

    @mailer.on("mail.to.*", concurrency=200)
    async def to_one(n: int, ctx: Context):
        if n == 4321:
            await ctx.step("address", str, n)
            await ctx.effect("send", str, n)
            if ctx.attempt == 1:
                raise ConnectionError("try later")

    async with open_site(mailer, wanderer()) as site:
        notes = await site.bus.publish("notes", "On solar power for homes", intent=INTENT)
        await site.incident("drift")
        mail = await site.bus.publish("mail.all", 4999)
        async with browse(site, f"#/sessions/{notes.session}") as page:
            await expect(page.locator(".drift [data-action=halt]")).to_have_count(1)
            await expect(page.locator(".drift [data-action=pin]")).not_to_have_count(0)
            await expect(page.locator(".drift [data-action=pin]").first).to_contain_text(
                "asked for"
            )
            await expect(page.locator(".drift [data-pins]")).to_have_text(["intent pinned"])
            link = page.locator("a[target=_blank]")
            await expect(link).to_have_attribute("href", TRACE_URL.format(trace_id=notes.session))

            async def mailed():
                [found] = (await site.get("sessions", q=mail.session))["sessions"]
                return (found["messages"], found["state"]) == (5000, "done")

            await eventually(mailed, 90)
            await page.goto(f"{site.address}#/sessions/{mail.session}")
            lines = page.locator("button.line")
            await expect(lines).to_contain_text(["mail.all", "mail.to.4321", "4,998 done"])
            await expect(lines).to_have_count(3)
            parts = [re.compile(each) for each in ("attempt 1.*try later", "address", "send")]
            await expect(page.locator(".part")).to_have_text(parts)
            await lines.last.click()
            await expect(lines).to_have_count(100)
            await press(page, "Last")
            await expect(page.get_by_text("Page 51 of 51")).to_be_visible()

            await page.get_by_role("link", name="Dedup rules").click()
            await expect(page.locator(".rule")).to_contain_text("Dedup window2 min")


async def test_a_session_says_what_it_waits_for_and_all_that_it_cost(open_site, browse):
    buyer = Agent("buyer")

    @buyer.on("buy")
    async def buy(_, ctx: Context):
        await ctx.step("dear", lambda: ctx.spend(cost=8.01))
        await ctx.step("cheap", lambda: ctx.spend(cost=0.00003))
        ctx.publish("deliver", delay="1h")

    limits = {"buyer": {"max_cost": 5, "max_age": "1h20m"}}
    async with open_site(buyer, agents=limits) as site:
        session = (await site.bus.publish("buy")).session
        await site.until(session, "held")
        await site.bus.resume(session)
        await site.until(session, "waiting")
        async with browse(site, f"#/sessions/{session}") as page:
            main = page.locator("main")
            await expect(main).to_contain_text("8.01, and since the resume 0.00003 of 5")
            await expect(main).to_contain_text(" of 1 h 20 min")
            await expect(main).to_contain_text("1 message on deliver delayed until")
            await page.evaluate("location.hash = '#/sessions'")
            await expect(page.locator("td", has_text="waiting")).to_contain_text("deliver delayed")
