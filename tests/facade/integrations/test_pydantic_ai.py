"""Pydantic AI's own suite for durable engines, and what is particular to that framework."""

import asyncio
import secrets
import sqlite3
from contextlib import closing

import pydantic_ai
import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.toolsets import FunctionToolset

from fiamme import Agent, Reject, TaskFailed
from fiamme.integrations.pydantic_ai import Durable
from tests.support.waiting import eventually

from .desk import Desk, held, refunding, settle
from .drivers import Spec
from .model_server import Reply

pytestmark = pytest.mark.once_only


class Engine:
    """Each run ends in an incident, and a recovery is a resume of it."""

    name = "Fiamme"

    def __init__(self, open_bus, ledger, tables):
        self.open_bus, self.ledger, self.tables = open_bus, ledger, tables
        self.worker = Agent("engine")

        @self.worker.on("runs")
        async def run(prompt: str):
            try:
                self.output = (await self.agent.run(prompt)).output
            except Exception as error:
                self.output = error
            raise Reject("keep the journal")

    def durability(self):
        return Durable()

    async def run(self, agent, prompt):
        self.agent, self.prompt = agent, prompt
        return await self.outcome(secrets.token_hex(4))

    async def recover(self, run, *, after=None):
        for unit in run.units[after:] if after else ():
            self.sql("DELETE FROM {}steps WHERE name = ? AND kind IN ('step', 'effect')", unit)
            self.sql("DELETE FROM {}effects WHERE name = ?", unit)
        return await self.outcome(run.id)

    async def outcome(self, key):
        self.output = None
        async with self.open_bus() as bus, bus.running(self.worker):
            for incident in await bus.incidents():
                await bus.resume(incident.id)
            with pytest.raises(TaskFailed, match="keep the journal"):
                await bus.request("runs", self.prompt, key=key, timeout="100s")
        assert self.output is not None
        rows = self.sql(
            "SELECT name FROM {}steps WHERE kind IN ('step', 'effect') ORDER BY started"
        )
        return EngineRun(key, self.output, [name for (name,) in rows])

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.ledger)) as db, db:
            return db.execute(statement.format(self.tables), values).fetchall()


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def engine(self, open_bus, tmp_path, namespace):
        return Engine(open_bus, tmp_path / "ledger.db", f"fiamme_{namespace}__")

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"


@pytest.mark.parametrize("given_to", ["agent", "run"])
async def test_a_toolset_needs_no_id(given_to, model, shop, open_bus):
    model.script, toolsets = refunding, {given_to: [FunctionToolset(shop.tools)]}
    used = Spec(model.url, "chat").pydantic_model()
    agent = pydantic_ai.Agent(used, toolsets=toolsets.get("agent"), capabilities=[Durable()])

    async def run(ticket):
        return (await agent.run(ticket, toolsets=toolsets.get("run"))).output

    desk = Desk(run, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        answer, _ = await settle(bus)
    assert (desk.answers, shop.done, len(model.asked)) == ([answer] * 2, ["refund A17"], 2)


async def test_a_tool_that_asks_for_a_retry_or_for_approval_did_nothing(model, shop, open_bus):
    async def refund(run: pydantic_ai.RunContext, order: str) -> str:
        if order != "A17":
            raise pydantic_ai.ModelRetry("there is no such order")
        if not run.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        return await shop.refund(order)

    replies = [Reply(calls=[("refund", {"order": order})]) for order in ("B2", "A17")]
    model.script = lambda asked: [*replies, Reply("Done.")][len(asked.results)]
    used = Spec(model.url, "chat").pydantic_model()
    agent = pydantic_ai.Agent(used, tools=[refund], capabilities=[Durable()])

    async def run(ticket):
        return (await agent.run(ticket)).output

    desk = Desk(run, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        await bus.publish("tickets", "A17", key="1")
        [wait] = await eventually(bus.waits)
        await bus.signal(wait.name, wait.key, True)
        await settle(bus)
    assert (desk.answers, shop.done, len(model.asked)) == (["Done."] * 2, ["refund A17"], 3)


@pytest.mark.parametrize("own_toolset", [False, True])
async def test_a_tool_that_times_out_is_in_doubt(model, shop, open_bus, own_toolset):
    async def refund(order: str) -> str:
        await shop.refund(order)
        await asyncio.Future()

    model.script = refunding
    tools = [pydantic_ai.Tool(refund, timeout=0.05)]
    given = {"toolsets": [FunctionToolset(tools)]} if own_toolset else {"tools": tools}
    used = Spec(model.url, "chat").pydantic_model()
    agent = pydantic_ai.Agent(used, capabilities=[Durable()], **given)
    async with open_bus() as bus, bus.running(Desk(agent.run).agent):
        assert "Timed out" in (await held(bus, "in_doubt")).reason
    assert (shop.done, len(model.asked)) == (["refund A17"], 1)
