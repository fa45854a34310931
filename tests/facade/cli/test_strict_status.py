"""Unattended and overdue work, as the commands show it."""

import pytest

from fiamme import Agent, Retry
from tests.support import eventually

pytestmark = pytest.mark.once_only


async def test_strict_sees_an_overdue_tick_with_no_worker_until_within_is_removed(bus, cli):
    def version(**options):
        agent = Agent("clerk")

        @agent.every("* * * * * *", **options)
        async def job(tick):
            pass

        return agent

    async with bus.running(version(within="500ms")):
        pass
    [problem] = await eventually(lambda: cli.json("status", "--strict")["problems"])
    assert "not done within 500ms" in problem
    cli("status", "--check", "--strict", status=1)
    cli("status", "--check")
    async with bus.running(version()):
        pass
    cli("status", "--check", "--strict")


async def test_every_session_that_waits_for_a_removed_handler_shows_the_incident(bus, cli):
    old, new = Agent("a"), Agent("a")

    @old.on("job")
    async def job(n):
        raise Retry(after="1h")

    new.on("other")(job)
    receipts = await bus.publish_many("job", [1, 2])
    await bus.serve(old, until_idle=True)
    await bus.serve(new, until_idle=True)
    assert "unattended: messages wait" in cli("trace", receipts[0].session).stdout
    assert "closes by itself" in cli("incidents", receipts[1].session).stdout
    await bus.cancel(receipts[0].session)
    cli("status", "--check", "--strict", status=1)
    await bus.cancel(receipts[1].session)
    assert not await bus.incidents()
