"""What is particular to LangChain and LangGraph."""

import asyncio
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from fiamme import UsageError
from fiamme.integrations.langchain import Durable

from .desk import Desk, held, refunding, settle
from .drivers import Spec, build
from .model_server import TOKENS, Reply

pytestmark = pytest.mark.once_only


class Verdict(BaseModel):
    refund: bool


def agent_on(model, tools=(), api="chat", **options):
    used = Spec(model.url, api).langchain_model()
    return create_agent(used, tools, middleware=[Durable()], **options)


async def twice(open_bus, run):
    """Returns what the first attempt got, after checking that a replay got the same."""
    results = []

    async def handle(ticket):
        results.append(await run({"messages": [("user", ticket)]}))
        return "ok"

    async with open_bus() as bus, bus.running(Desk(handle, failures=1).agent):
        await settle(bus)
    first, replayed = ({**r, "messages": [m.text for m in r["messages"]]} for r in results)
    assert first == replayed
    return first


async def test_an_agent_can_be_a_node_that_is_visited_again(model, open_bus):
    model.script = lambda _: Reply(f"Draft {len(model.asked)}")
    graph = StateGraph(MessagesState)
    graph.add_node("write", agent_on(model))
    graph.add_node("review", lambda _: {"messages": [("user", "Once more.")]})
    graph.add_edge(START, "write").add_edge("review", "write")
    graph.add_conditional_edges("write", lambda s: END if len(s["messages"]) > 5 else "review")
    state = await twice(open_bus, graph.compile().ainvoke)
    assert state["messages"][1::2] == ["Draft 1", "Draft 2", "Draft 3"]


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
async def test_a_structured_response_keeps_its_class(strategy, api, model, open_bus):
    by_tool = Reply(calls=[("Verdict", {"refund": True})])
    model.script = lambda _: by_tool if strategy is ToolStrategy else Reply('{"refund": true}')
    agent = agent_on(model, api=api, response_format=strategy(Verdict))
    state = await twice(open_bus, agent.ainvoke)
    assert (state["structured_response"], len(model.asked)) == (Verdict(refund=True), 1)


async def test_a_tool_may_return_a_command(model, shop, open_bus):
    async def refund(order: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Refund an order."""
        result = ToolMessage(await shop.refund(order), tool_call_id=call_id)
        return Command(update={"messages": [result]})

    model.script = refunding
    state = await twice(open_bus, agent_on(model, [refund]).ainvoke)
    assert (state["messages"][2], shop.done) == ("refunded A17", ["refund A17"])


async def test_a_blocking_run_works_only_outside_a_handler(model, open_bus):
    agent, question = agent_on(model), {"messages": [("user", "Hello")]}
    assert agent.invoke(question)["messages"][-1].text == "Hello there."
    desk = Desk(lambda _: asyncio.to_thread(agent.invoke, question))
    async with open_bus() as bus, bus.running(desk.agent):
        assert "ainvoke" in (await held(bus, "failed")).reason
    assert len(model.asked) == 1


async def test_a_tool_that_needs_approval_never_runs_outside_a_handler(model, shop):
    model.script = refunding
    with pytest.raises(UsageError, match="needs approval"):
        await build("langchain-chat", model.url, tools=shop.tools, approve=("refund",))("A17")
    assert shop.done == []


async def test_a_replay_gives_its_reader_the_streams_events(model, open_bus):
    agent = agent_on(model)

    async def run(ticket):
        events = [event async for event in agent.astream_events({"messages": [("user", ticket)]})]
        chunks = [e["data"]["chunk"] for e in events if e["event"] == "on_chat_model_stream"]
        return "".join(chunk.text for chunk in chunks)

    desk = Desk(run, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    assert (desk.answers, len(model.asked)) == (["Hello there."] * 2, 1)


async def test_an_answer_that_fails_validation_is_counted(model, open_bus):
    model.script = lambda _: Reply('{"refund": "perhaps"}')
    agent = agent_on(model, response_format=ProviderStrategy(Verdict))
    desk = Desk(lambda ticket: agent.ainvoke({"messages": [("user", ticket)]}))
    async with open_bus() as bus, bus.running(desk.agent):
        incident = await held(bus, "failed")
        assert (await bus.session(incident.session)).tokens == len(model.asked) * TOKENS > 0


async def test_a_bound_model_is_priced_and_replays_with_its_tags(model, open_bus):
    bound = Spec(model.url, "chat").langchain_model().with_config(tags=["final"], run_name="N")
    agent, heard = create_agent(bound, [], middleware=[Durable()]), []

    async def handle(ticket):
        async for event in agent.astream_events({"messages": [("user", ticket)]}):
            if event["event"] == "on_chat_model_end":
                heard.append((event["name"], "final" in event["tags"]))
        return "ok"

    # A cost budget refuses a model whose price is unknown.
    async with open_bus(loops={"max_cost": 5}) as bus, bus.running(Desk(handle, failures=1).agent):
        assert (await settle(bus))[0] == "ok"
    assert heard == [("N", True)] * 2 and len(model.asked) == 1
