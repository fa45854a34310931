"""What is particular to the OpenAI Agents SDK."""

import agents
import pytest

from fiamme import TaskFailed
from fiamme.integrations.openai_agents import durable

from .desk import Desk, refunding, settle
from .drivers import Spec
from .model_server import Reply

pytestmark = pytest.mark.once_only


def agent_on(model, name, tools=(), **options):
    return agents.Agent(
        name, model=Spec(model.url, "responses").openai_model(), tools=list(tools), **options
    )


def desk_of(agent, failures=1, **options):
    async def run(ticket):
        return (await agents.Runner.run(agent, ticket, **options)).final_output

    return Desk(run, failures)


@pytest.mark.parametrize("target", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
async def test_hand_offs_there_and_back_are_covered(target, model, shop, open_bus):
    calls = [("transfer_to_clerk", {}), ("refund", {"order": "A17"}), ("transfer_to_triage", {})]
    replies = [*(Reply(calls=[call]) for call in calls), Reply("Done.")]
    model.script = lambda asked: replies[len(asked.results)]
    clerk = agent_on(model, "clerk", [agents.function_tool(shop.refund)])
    triage = agent_on(model, "triage", handoffs=[target(clerk)])
    clerk.handoffs.append(target(triage))
    desk = desk_of(durable(triage))
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    assert (desk.answers, shop.done, len(model.asked)) == (["Done."] * 2, ["refund A17"], 4)


async def test_an_agent_as_a_tool_is_replayed(model, shop, open_bus):
    def script(asked):
        if asked.prompt != "Help!":
            return refunding(asked)
        return (
            Reply(asked.results[0]) if asked.results else Reply(calls=[("ask", {"input": "A17"})])
        )

    model.script = script
    clerk = durable(agent_on(model, "clerk", [agents.function_tool(shop.refund)]))
    desk = desk_of(durable(agent_on(model, "boss", [clerk.as_tool("ask", "Ask the clerk")])))
    async with open_bus() as bus, bus.running(desk.agent):
        answer, session = await settle(bus, "Help!")
    assert desk.answers == [answer] * 2 and "refunded A17" in answer
    assert (shop.done, len(model.asked), session.tokens) == (["refund A17"], 4, 4400)


@pytest.mark.parametrize(("amount", "waits"), [(5, False), (500, True), ("500", True)])
async def test_a_rule_decides_whether_a_call_needs_approval(amount, waits, model, open_bus):
    paid = []

    async def is_large(_, arguments, __):
        return arguments["amount"] == 500

    @agents.function_tool(needs_approval=is_large)
    async def pay(amount: int) -> None:
        paid.append(amount)

    call = Reply(calls=[("pay", {"amount": amount})])
    model.script = lambda asked: Reply("Done.") if asked.results else call
    async with open_bus() as bus:
        await bus.publish("tickets", "A17")
        await bus.serve(desk_of(durable(agent_on(model, "clerk", [pay])), 0).agent, until_idle=True)
        assert (len(await bus.waits()), paid) == ((1, []) if waits else (0, [5]))


async def test_a_named_model_goes_to_the_provider_with_its_default_settings(model, open_bus):
    provider = agents.OpenAIProvider(openai_client=Spec(model.url, "responses").sdk())
    agent = agents.Agent("clerk", model="gpt-5")
    await agents.Runner.run(agent, "A17", run_config=agents.RunConfig(model_provider=provider))
    async with open_bus() as bus, bus.running(desk_of(durable(agent, provider=provider)).agent):
        await settle(bus)
    plain, wrapped = model.asked
    plain.body.pop("prompt_cache_key", None)
    assert wrapped.body == plain.body and "reasoning" in plain.body


async def test_what_cannot_be_recorded_is_refused(model, shop, open_bus):
    model.script = refunding
    agent = agent_on(model, "clerk", [agents.function_tool(shop.refund)])
    bypass = agents.RunConfig(model=agent.model)
    shell = agent_on(model, "clerk", [agents.LocalShellTool(executor=str)])
    desks = {
        "RunConfig": desk_of(durable(agent), run_config=bypass),
        "LocalShellTool": desk_of(durable(shell)),
    }
    async with open_bus() as bus:
        for cause, desk in desks.items():
            async with bus.running(desk.agent):
                with pytest.raises(TaskFailed, match=cause):
                    await bus.request("tickets", cause)
    assert shop.done == []
