"""What an operator needs to see is on the page, and can be read."""

import contextlib
import json
import os
import re
import subprocess
import sys
from functools import partial

from fiamme import Agent, Context, Reject
from tests.support import eventually

from .browser import IN_CHROMIUM, expect, fits_a_phone, glance, press

pytestmark = IN_CHROMIUM

OVERLAPS = """(labels) => {
    const boxes = labels.map((label) => label.getBoundingClientRect());
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return boxes.filter((a) => boxes.some((b) => a !== b && meet(a, b))).length;
}"""
REPLICA = """
import asyncio, json, sys
from fiamme import Agent, Bus

async def handle(payload): ...

async def main(url, ledger, namespace):
    agents = [Agent(f"clerk{n}") for n in range(7)]
    for agent in agents:
        agent.on(agent.name)(handle)
    async with Bus(url, ledger=ledger, config={"namespace": namespace}) as bus:
        async with bus.running(*agents):
            print(flush=True)
            await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


async def test_every_held_message_is_listed_and_decided_singly(open_site, browse):
    shop, shipped, mended = Agent("shop"), [], set()

    @shop.on("orders", concurrency=1)
    async def ship(order: dict, ctx: Context):
        if order["n"] not in mended:
            raise Reject("no address" if order["n"] < 58 else "no stock")
        shipped.append(order["n"])

    async with open_site(shop) as site:
        for n in range(60):
            await site.bus.publish("orders", {"n": n, "note": "é" * 900 + "end"}, key=f"order-{n}")

        async def all_held():
            return (await site.incident("failed")).held == 60

        await eventually(all_held)
        async with browse(site, live=False) as page:
            await page.locator("summary").click()
            frames = re.findall(r'File "(.*?)"', await page.locator("dd > pre").inner_text())
            assert frames[0] == __file__
            await expect(page.locator("ol pre").first).to_contain_text("é…")
            await page.get_by_role("link", name="all 60").click()
            await expect(page.locator(".reasons li")).to_have_text(
                [re.compile("58 .*no address"), re.compile("2 .*no stock")]
            )
            await press(page, "Last")
            await expect(page.locator(".held")).to_have_count(10)
            await page.reload()
            one, other, third = (page.locator(".held", has_text=f"order-{n}") for n in (59, 58, 57))
            await expect(one).to_contain_text("no stock")
            await press(one, "Show all 1,821 bytes")
            await expect(one.locator("pre")).to_contain_text('end"}')
            assert json.loads(await one.locator("pre").inner_text())["note"] == "é" * 900 + "end"
            assert await fits_a_phone(page)

            mended.add(59)
            await press(one, "Resume")
            await eventually(lambda: shipped == [59])
            await expect(one).to_have_count(0)
            await press(other, "Cancel", "Confirm")
            await expect(other).to_have_count(0)
            incident = await site.incident("failed")
            assert incident.held == 58

            listed = await site.get(f"incidents/{incident.id}/messages", page=1)
            last = {"message": listed["messages"][-1]["id"]}
            await site.client.post(f"api/cancel/{incident.id}", json=last)
            await press(third, "Resume")
            await expect(page.locator("#toast")).to_contain_text(
                re.compile("Nothing changed.*skipped")
            )


async def test_a_key_in_a_large_batch_with_its_effect_and_its_error(open_site, browse):
    mailer, error = Agent("mailer"), "the mail server said: " + "try again later, " * 8 + "sorry"

    @mailer.on("mail.all")
    async def to_all(count: int, ctx: Context):
        for n in range(count):
            ctx.publish("mail.one", n, key=f"reader-{n}")

    @mailer.on("mail.one", concurrency=200)
    async def to_one(n: int, ctx: Context):
        if n == 43:
            await ctx.effect("send", lambda: {"receipt": 2**60 + 1}, key="letter-43")
        if n == 7 and ctx.attempt == 1:
            raise ConnectionError(error)

    async with open_site(mailer) as site:
        session = (await site.bus.publish("mail.all", 600)).session
        await site.until(session, "done")
        async with browse(site, "#/sessions?q=reader-43") as page:
            await expect(page.locator("tbody mark")).to_have_text("reader-43")
            await page.locator("tbody a").click()
            await expect(page.locator(".waterfall mark")).to_have_text(["reader-43"])
            await expect(page.locator(".part", has_text="send")).to_contain_text("letter-43")
            await page.locator("button.line:has(mark)").click()
            await expect(page.locator(".inspection")).to_contain_text(str(2**60 + 1))

            await page.set_viewport_size({"width": 390, "height": 500})
            name = page.locator(".part .name", has_text=error)
            assert await name.evaluate("(name) => name.scrollWidth <= name.clientWidth")
            assert await fits_a_phone(page)

            await page.locator(".fold").click()
            await press(page, "Last")
            await expect(page.get_by_text("Page 7 of 7")).to_be_visible()
            await page.reload()
            await expect(page.get_by_text("Page 7 of 7")).to_be_visible()


async def test_the_graphs_numbers_do_not_overlap(open_site, browse):
    hub, audit = Agent("hub"), Agent("audit")

    async def note(n: int): ...

    async def forward(n: int, ctx: Context):
        ctx.publish(f"out{n}", n)

    for n in range(15):
        hub.on(f"in{n}")(forward)
        audit.on(f"in{n}")(note)
    async with open_site(hub, audit) as site:
        for n in range(15):
            await site.until((await site.bus.publish(f"in{n}", n)).session, "done")
        async with browse(site) as page:
            labels = page.locator(".graph .number")
            await expect(labels).to_have_count(60)
            assert await labels.evaluate_all(OVERLAPS) == 0
            assert await fits_a_phone(page)


async def test_one_banner_for_a_dead_process_and_one_for_a_lost_replica(
    open_site, browse, nats, namespace, tmp_path
):
    def start():
        command = [sys.executable, "-c", REPLICA, nats.url, tmp_path / "ledger.db", namespace]
        return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ)

    async with open_site() as site, browse(site) as page:
        banners = page.locator(".lead .banner")

        async def serving(count):
            agents = (await site.get("overview"))["status"]["agents"]
            return sum(len(a["replicas"]) for a in agents if "clerk" in a["name"]) == 7 * count

        with contextlib.ExitStack() as stack:
            # The later one dies, so that the other cannot be taken for its replacement.
            replicas = []
            for count in (1, 2):
                replicas.append(stack.enter_context(start()))
                stack.callback(replicas[-1].kill)
                await eventually(partial(serving, count), 60)
            earlier, later = replicas
            later.kill()
            later.wait()
            await expect(banners).to_have_text([re.compile(f"Process {later.pid} .* lost")])
        await glance(page)
        await expect(banners.filter(has_text=f"process {earlier.pid} ")).to_have_text(
            [re.compile("clerk0, .*clerk6 are silent")]
        )


async def test_what_waits_and_what_was_spent_today(open_site, browse):
    buyer = Agent("buyer")

    @buyer.on("buy")
    async def buy(cost: float, ctx: Context):
        ctx.spend(tokens=1000, cost=cost)

    async with open_site(buyer) as site:
        for tenant, cost in (("acme", 1.5), ("acme", 1.0), ("zenith", 0.25)):
            await site.until((await site.bus.publish("buy", cost, tenant=tenant)).session, "done")
        await site.bus.pause("buyer")
        await site.bus.publish("buy", 9.0)
        async with browse(site) as page:
            spent = page.locator("section", has_text="Spent today").locator("tbody tr")
            await expect(spent).to_have_text(["buyer3,0002.75", "acme2,0002.5", "zenith1,0000.25"])
            await expect(page.locator("main")).to_contain_text("the end of its pause1 message")
            await expect(page.get_by_role("heading", level=1)).to_contain_text("1 agent is paused")
            assert await fits_a_phone(page)
