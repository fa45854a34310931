"""Driving the dashboard in headless Chromium."""

import contextlib
import shutil

import pytest
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=30_000)

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
IN_CHROMIUM = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.once_only,
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"),
]


@contextlib.asynccontextmanager
async def chromium():
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def open_page(browser, site, fragment="", *, live=True, refusals=False):
    """Fails on a script's error, a dialog, a CSP violation, or a request to another host.

    A page that is not `live` refreshes only on a `glance`, so it can be out of date.
    """
    surprises = []
    base = site.address.partition("?")[0]
    async with await browser.new_page(viewport={"width": 1100, "height": 500}) as page:
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog))
        page.on("console", lambda line: surprises.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(base) or surprises.append(sent.url))
        if not live:
            await page.add_init_script(_HIDDEN_BUT_FOR_A_GLANCE)
        await page.goto(site.address + fragment)
        yield page
    assert [each for each in surprises if not (refusals and "status of" in str(each))] == []


_HIDDEN_BUT_FOR_A_GLANCE = """Object.defineProperty(document, "hidden", {
    get: () => window.event?.type !== "visibilitychange" })"""


async def press(where, *labels):
    for label in labels:
        await where.get_by_role("button", name=label, exact=True).click()


async def glance(page):
    """Coming back to the tab refreshes it at once."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def fits_a_phone(page):
    await page.set_viewport_size({"width": 320, "height": 500})
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
