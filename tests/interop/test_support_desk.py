"""The support desk example, under uvicorn and in Chromium."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from .conftest import EXAMPLES

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.once_only,
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH"),
]
GREETING = "Thank you for writing. We are sorry about this:"


@pytest.fixture
def server(nats, namespace):
    """Yields the address, and a function that kills the server and starts another."""
    Path("fiamme.toml").write_text(f'url = "{nats.url}"\nnamespace = "{namespace}"\n')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "desk:app", "--fd", str(listener.fileno())]
        env = os.environ | {"PYTHONPATH": str(EXAMPLES / "support_desk")}
        running = []

        def stop():
            while running:
                with running.pop() as process:
                    process.kill()

        def restart():
            stop()
            running.append(subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]))

        restart()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/", restart
        stop()


async def test_an_answer_and_its_approval_outlast_kills(server):
    address, restart = server
    complaint = "<b>broken</b> lamp" + " again" * 40
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = await browser.new_page()
        answer, state = page.locator("#answer"), page.locator("#state")

        async def send(text, refund):
            await page.get_by_label("What went wrong?").fill(text)
            await page.get_by_label("Refund").fill(str(refund))
            await page.get_by_role("button", name="Send").click()

        await page.goto(address)
        await send(complaint, 250)
        await expect(answer).to_contain_text("Thank")
        restart()
        await expect(state).to_have_text("Waiting for a manager.")
        await expect(answer).to_have_text(f"{GREETING} {complaint}")
        restart()
        await page.get_by_role("button", name="Approve").click()
        for _ in ("live", "reloaded"):
            await expect(state).to_have_text("Closed.")
            await expect(answer).to_have_text(f"{GREETING} {complaint} We have refunded 250.")
            await page.reload()

        await send("dull", 101)
        await page.get_by_role("button", name="Refuse").click()
        await expect(answer).to_have_text(f"{GREETING} dull We cannot refund this.")
        await browser.close()
    assert len(Path("refunds.txt").read_text().split()) == 1
