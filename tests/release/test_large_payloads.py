"""The release cannot read the object store, so it must never take a reference for a payload."""

import asyncio

from fiamme import Agent, Bus

from .versions import PROGRAMS

LARGE = "x" * 2**21
ASK = """
from fiamme import Bus, TaskFailed
import asyncio

async def ask():
    async with Bus() as bus:
        try:
            print(len(await bus.request("jobs", "ask")))
        except TaskFailed as error:
            print(error)

asyncio.run(ask())
"""


async def test_the_release_gets_no_message_and_no_result(release, nats, namespace, tmp_path):
    settings = f'url = "{nats.url}"\nnamespace = "{namespace}"\n'
    (tmp_path / "fiamme.toml").write_text(settings)
    agent, seen = Agent("today"), []

    @agent.on("jobs")
    async def answer(job: str):
        seen.append(job)
        return LARGE

    config = {"namespace": namespace, "broker": {"max_body": "4MiB"}}
    async with Bus(nats.url, ledger="today.db", config=config) as bus:
        await bus.publish("jobs", LARGE)
        release.fiamme("run", PROGRAMS / "tenants.py", "--until-idle", cwd=tmp_path)
        assert not (tmp_path / "handled").exists()
        async with bus.running(agent):
            told = await asyncio.to_thread(release.python, "-c", ASK, cwd=tmp_path)
    assert "cannot read a result from the object store" in told
    assert sorted(seen) == ["ask", LARGE]
