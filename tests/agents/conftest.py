"""A bus on the shared broker. A test that takes `rig` runs on SQLite and on PostgreSQL."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from fiamme import Agent, Bus
from fiamme.client import core_of

QUICK = {"first_retry": "10ms", "longest_retry": "40ms", "settle": "200ms", "grace": "5s"}


class Rig:
    def __init__(self, stack, url, ledger, namespace):
        self._stack, self.url, self.ledger, self.namespace = stack, url, ledger, namespace

    async def bus(self, ledger=None, embed=None, **settings):
        config = {"namespace": self.namespace, **settings}
        config["worker"] = QUICK | settings.get("worker", {})
        bus = Bus(self.url, ledger=ledger or self.ledger, config=config, embed=embed)
        return await self._stack.enter_async_context(bus)

    @staticmethod
    async def rows(bus, sql, **params):
        admin = await core_of(bus).admin(caught_up=True)
        return await admin.ledger.read(lambda tx: tx.database.run_sql(sql, params))

    @staticmethod
    async def execute(bus, sql, **params):
        await (await core_of(bus).admin()).ledger.write(lambda tx: tx.database.run_sql(sql, params))

    async def outcomes(self, bus):
        sql = "SELECT outcome, count(*) FROM fiamme.inbox GROUP BY outcome"
        return dict(await self.rows(bus, sql))

    async def duplicates(self, bus):
        sql = "SELECT layer, count(*) FROM fiamme.duplicates GROUP BY layer"
        return dict(await self.rows(bus, sql))

    @staticmethod
    def listener(pattern, name="listener", **options):
        """An agent, and the list of payloads that it has been given."""
        agent, seen = Agent(name, **options), []

        @agent.on(pattern)
        async def listen(payload, ctx):
            seen.append(payload)

        return agent, seen

    @staticmethod
    async def outlast(seconds):
        """Let a broker's window or retention pass. There is no event for that."""
        await asyncio.sleep(seconds + 0.3)


@pytest.fixture
async def rig(nats, ledger, namespace):
    async with AsyncExitStack() as stack:
        yield Rig(stack, nats.url, ledger, namespace)


@pytest.fixture
async def lite(nats, tmp_path, namespace):
    """The same on SQLite alone, for what does not depend on the database."""
    async with AsyncExitStack() as stack:
        yield Rig(stack, nats.url, str(tmp_path / "ledger.db"), namespace)
