"""Timeouts, deadlines and unattended work pass in the agents' time."""

import pytest

from fiamme import Agent, NoAnswer, Retry
from fiamme.testing import Harness, Unsettled


async def test_a_call_times_out_only_if_its_answer_is_later():
    agent = Agent("a")

    @agent.on("ask")
    async def ask(delay, ctx):
        try:
            return await ctx.call("c", "sub", delay, timeout="1h")
        except NoAnswer:
            return "too late"

    @agent.on("sub")
    async def sub(delay, ctx):
        if not ctx.retries:
            raise Retry(after=delay)
        return "in time"

    async with Harness(agent) as harness:
        assert await harness.request("ask", "59m") == "in time"
        assert await harness.request("ask", "61m") == "too late"


async def test_calls_delayed_messages_and_ticks_are_reported_when_their_time_has_passed():
    agent = Agent("a")

    @agent.on("start")
    async def start(_, ctx):
        ctx.publish("reminder", delay="1h")

    @agent.every("@daily", within="3h")
    async def job(tick, ctx):
        await ctx.call("c", "nobody")

    async def causes(advance):
        await harness.settle(advance=advance)
        return {incident.evidence["cause"] for incident in await harness.incidents()}

    async with Harness(agent) as harness:
        await harness.publish("start")
        await harness.tick(job)
        assert await causes("30s") == set()
        assert await causes("1m") == {"unheard_call"}
        assert await causes("1h") == {"unheard_call", "unheard_message"}
        assert await causes("2h") == {"unheard_call", "unheard_message", "overdue"}
        with pytest.raises(Unsettled, match="no agent subscribes to nobody"):
            await harness.settle(timeout=0.1)
