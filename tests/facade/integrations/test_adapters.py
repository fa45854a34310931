"""One suite for every adapter, on the real libraries."""

import asyncio
import socket
import threading
import time
import uuid
import zlib
from datetime import datetime, timedelta

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer

import fiamme
from fiamme import UsageError
from tests.support.waiting import eventually

from .desk import Desk, held, refunding, settle
from .drivers import ADAPTERS, API_KEY, EVERY_API, FRAMEWORKS, HEADER, build
from .model_server import INPUT_TOKENS, OUTPUT_TOKENS, TOKENS, Reply

pytestmark = pytest.mark.once_only
each_api = pytest.mark.parametrize("adapter", EVERY_API)
each_adapter = pytest.mark.parametrize("adapter", ADAPTERS)
each_framework = pytest.mark.parametrize("adapter", FRAMEWORKS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

DOLLAR_A_CALL = {"own": {"input": 500, "output": 5000}}


@each_api
@streamed_or_not
async def test_a_replay_asks_nothing_and_counts_nothing_again(
    adapter, stream, model, shop, open_bus, tmp_path
):
    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=shop.tools, stream=stream), failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        answer, session = await settle(bus)
        receipt = await bus.publish("tickets", "A17", key="1")
        chunks = [chunk.data async for chunk in bus.stream(receipt.session) if not chunk.reset]
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))

    assert desk.answers == [answer, answer] and "refunded A17" in answer
    assert "".join(chunks) == answer
    assert [bool(asked.body.get("stream")) for asked in model.asked] == [stream, stream]
    assert len(shop.done) == (2 if adapter.startswith("http") else 1)
    dollars = (1, 5) if adapter.endswith("messages") else (2.5, 10)  # the published prices
    cost = (INPUT_TOKENS * dollars[0] + OUTPUT_TOKENS * dollars[1]) / 1e6
    assert (session.tokens, session.cost) == (2 * TOKENS, pytest.approx(2 * cost))
    assert b"refunded A17" in stored
    assert API_KEY.encode() not in stored and HEADER.encode() not in stored


@each_adapter
@pytest.mark.parametrize("clock", ["%Y-%m-%dT%H:%M:%S", "%d/%m %H:%M"])
async def test_runs_side_by_side_with_a_429_and_a_clock_replay_the_same(
    adapter, clock, model, shop, open_bus, monkeypatch
):
    """The replay starts the runs in the other order, and an hour later."""
    monkeypatch.setattr("fiamme.integrations.core.numbering.GRACE_SECONDS", 0.05)
    refusals = iter([Reply(status=429)])
    model.script = lambda asked: next(refusals, None) or refunding(asked)
    run = build(adapter, model.url, tools=shop.tools)

    async def both(_):
        attempt = fiamme.current().attempt
        now = (datetime(2026, 1, 1) + timedelta(hours=attempt)).strftime(clock)
        orders = ["teapot", "kettle"][:: 1 if attempt == 1 else -1]
        answers = await asyncio.gather(*(run(f"{order} broke. It is {now}.") for order in orders))
        return dict(zip(orders, answers, strict=True))

    desk = Desk(both, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        answers, session = await settle(bus)
    assert desk.answers == [answers, answers]
    assert all(f"refunded {order}" in answer for order, answer in answers.items())
    assert (len(model.asked), session.tokens) == (5, 4 * TOKENS)
    assert len(shop.done) == (4 if adapter.startswith("http") else 2)


@each_adapter
async def test_a_429_pauses_the_limit(adapter, model, open_bus):
    """The SDK does not retry here, so only the limit can delay the handler's next attempt."""
    times = []

    def script(_):
        times.append(time.monotonic())
        return Reply(status=429, retry_after="0.5") if len(times) == 1 else Reply("Hello.")

    model.script = script
    desk = Desk(build(adapter, model.url, options={"limit": "vendor"}, retries=0))
    async with open_bus(limits={"vendor": {"tokens": "9000/s"}}) as bus, bus.running(desk.agent):
        await settle(bus)
    assert times[1] - times[0] >= 0.5


@each_adapter
async def test_a_replay_survives_a_prompt_that_changed_in_words(adapter, model, shop, open_bus):
    model.script, days = refunding, iter(["Friday", "Saturday"])
    run = build(adapter, model.url, tools=shop.tools)
    desk = Desk(lambda ticket: run(f"{ticket} broke on {next(days)}"), failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        answer, _ = await settle(bus)
    assert (desk.answers, len(model.asked)) == ([answer, answer], 2)


@each_api
async def test_a_stream_is_live(adapter, model, open_bus):
    reader_has_a_word = threading.Event()
    model.script = lambda _: Reply("Good morning.", pause=reader_has_a_word)
    desk, chunks = Desk(build(adapter, model.url, stream=True)), []
    async with open_bus() as bus, bus.running(desk.agent):
        async for chunk in bus.stream((await bus.publish("tickets", "Hello")).session):
            chunks.append(chunk.data)
            reader_has_a_word.set()
    assert chunks == ["Good ", "morning."]


@pytest.mark.parametrize("adapter", ["http-chat", "http-messages", "openai_agents-responses"])
async def test_a_stream_that_breaks_off_is_not_stored(adapter, model, open_bus):
    model.script = lambda _: Reply("Good morning.", breaks_off=len(model.asked) == 1)
    desk = Desk(build(adapter, model.url, stream=True))
    async with open_bus() as bus, bus.running(desk.agent):
        answer, _ = await settle(bus)
    assert (answer, len(model.asked)) == ("Good morning.", 2)


@each_adapter
@streamed_or_not
async def test_max_cost_stops_a_run_before_the_call_that_would_pass_it(
    adapter, stream, model, shop, open_bus
):
    def script(asked):
        turn = len(asked.results)
        return Reply("All done.") if turn == 3 else Reply(calls=[("refund", {"order": f"A{turn}"})])

    model.script = script
    spec = {"model_name": "own", "options": {"prices": DOLLAR_A_CALL}, "stream": stream}
    desk = Desk(build(adapter, model.url, tools=shop.tools, **spec))
    async with open_bus(loops={"max_cost": 2.9}) as bus, bus.running(desk.agent):
        incident = await held(bus, "budget")
        assert len(model.asked) == 2
        assert (await bus.session(incident.session)).cost == pytest.approx(2)
        await bus.resume(incident.id)
        assert (await settle(bus))[0] == "All done."
    assert len(model.asked) == 4


@each_adapter
async def test_an_unknown_price_is_refused_only_under_a_cost_budget(adapter, model, open_bus):
    desk = Desk(build(adapter, model.url, model_name="own"))
    async with open_bus() as bus, bus.running(desk.agent):
        assert await bus.request("tickets", "Hello") == "Hello there."
        incident = await held(bus, "failed", budget={"cost": 5})
    assert "'own' has no known price" in incident.reason and "prices=" in incident.reason
    assert len(model.asked) == 1


@each_adapter
@streamed_or_not
async def test_a_model_that_repeats_itself_is_warned_and_then_held(
    adapter, stream, model, shop, open_bus
):
    warned = []

    async def look_up(order: str) -> str:
        warned.append(fiamme.current().stalled)
        return await shop.look_up(order)

    model.script = lambda _: Reply(calls=[("look_up", {"order": "A17"})])
    desk = Desk(build(adapter, model.url, tools=[look_up], stream=stream))
    async with open_bus() as bus, bus.running(desk.agent):
        incident = await held(bus, "loop", intent="Find the parcel")
        first = len(model.asked)
        assert 3 < first < 10 and (warned[0], warned[-1]) == (False, True)
        assert 'look_up({"order": "A17"})' in {m["preview"] for m in incident.evidence["repeated"]}

        await bus.resume(incident.id)
        await held(bus, "loop", intent="Find the parcel")
    assert first - 1 <= len(model.asked) - first <= first + 1
    reminders = [asked.reminders for asked in model.asked[:first]]
    if adapter in FRAMEWORKS:
        assert reminders[0] == [] and len(reminders[-1]) == 1
        assert "Find the parcel" in reminders[-1][0]
    else:
        assert not any(reminders)


@pytest.mark.exhaustive
@each_adapter
async def test_a_hundred_different_calls_are_left_alone(adapter, model, shop, open_bus):
    def script(asked):
        turn = len(asked.results)
        return Reply("Done.") if turn == 100 else Reply(calls=[("look_up", {"order": f"A{turn}"})])

    model.script = script
    options = {"read_only": ["look_up"]} if adapter in FRAMEWORKS else {}
    desk = Desk(build(adapter, model.url, tools=shop.tools, options=options))
    async with open_bus() as bus, bus.running(desk.agent):
        assert (await settle(bus, intent="Find every parcel"))[0] == "Done."
    assert len(shop.done) == 100 and not any(asked.reminders for asked in model.asked)


@each_adapter
async def test_calls_that_differ_only_in_an_id_are_left_alone(adapter, model, open_bus):
    async def close(ticket: str) -> str:
        return "ok"

    def script(asked):
        call = "close", {"ticket": str(uuid.uuid4())}
        return Reply("Done.") if len(asked.results) == 12 else Reply(calls=[call])

    model.script = script
    desk = Desk(build(adapter, model.url, tools=[close]))
    async with open_bus() as bus, bus.running(desk.agent):
        assert (await settle(bus))[0] == "Done."


@each_framework
@pytest.mark.parametrize("read_only", [[], ["refund"]])
async def test_a_tool_can_ask_for_a_retry(adapter, read_only, model, open_bus):
    async def refund(order: str) -> str:
        if not fiamme.current().retries:
            raise fiamme.Retry(0.01)
        return f"refunded at attempt {fiamme.current().attempt}"

    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=[refund], options={"read_only": read_only}))
    async with open_bus() as bus, bus.running(desk.agent):
        assert "refunded at attempt 1" in (await settle(bus))[0]
    assert len(model.asked) == 2


@each_framework
async def test_a_tool_that_raises_is_held_with_advice_that_applies(adapter, model, open_bus):
    async def refund(order: str) -> str:
        raise ConnectionError

    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=[refund]))
    async with open_bus() as bus, bus.running(desk.agent):
        assert "list it in read_only= or idempotent=" in (await held(bus, "in_doubt")).reason


@pytest.mark.parametrize("adapter", ["pydantic_ai-messages", "langchain-chat"])
@pytest.mark.parametrize("how", ["plain", "idempotent", "in a sub-agent"])
async def test_one_tools_failure_does_not_cut_another_short(adapter, how, model, shop, open_bus):
    started, failed = asyncio.Event(), asyncio.Event()

    async def pay(order):
        started.set()
        await failed.wait()
        await asyncio.sleep(0.2)  # the framework cancels it meanwhile
        return await shop.refund(order)

    async def refund(order: str) -> str:
        if how == "idempotent":
            return await fiamme.current().effect("refund", pay, order, key=order)
        return await pay(order)

    async def delegate(order: str) -> str:
        return await build(adapter, model.url, tools=[refund])("delegated")

    async def look_up(order: str) -> str:
        await started.wait()
        if not failed.is_set():
            failed.set()
            raise ConnectionError
        return "found"

    def script(asked):
        first = "delegate" if how == "in a sub-agent" else "refund"
        tools = ["refund"] if asked.prompt == "delegated" else [first, "look_up"]
        calls = [(tool, {"order": "A17"}) for tool in tools]
        return Reply("Done.") if asked.results else Reply(calls=calls)

    model.script = script
    options = {"read_only": ["look_up"], "idempotent": ["refund"] if how == "idempotent" else []}
    desk = Desk(build(adapter, model.url, tools=[refund, look_up, delegate], options=options))
    async with open_bus() as bus, bus.running(desk.agent):
        assert (await settle(bus))[0] == "Done."
    assert shop.done == ["refund A17"]


async def test_a_timeout_that_came_before_a_tools_failure_takes_no_second_branch(model, open_bus):
    started, timeouts, acts = asyncio.Event(), [], []

    async def refund(order: str) -> str:
        started.set()
        await asyncio.sleep(0.2)  # the framework cancels it meanwhile
        timeouts[0].reschedule(0)
        await asyncio.sleep(0.05)
        return "refunded"

    async def look_up(order: str) -> str:
        await started.wait()
        raise ConnectionError

    async def answer(ticket):
        try:
            async with asyncio.timeout(None) as timeout:
                timeouts.append(timeout)
                await run(ticket)
        except (TimeoutError, ConnectionError) as error:
            name = type(error).__name__
            await fiamme.current().effect(f"report {name}", acts.append, name)
        return "reported"

    model.script = lambda _: Reply(calls=[("refund", {"order": "1"}), ("look_up", {"order": "1"})])
    options = {"read_only": ["look_up"]}
    run = build("pydantic_ai-messages", model.url, tools=[refund, look_up], options=options)
    async with open_bus() as bus, bus.running(Desk(answer, failures=1).agent):
        assert "report TimeoutError" in (await held(bus, "diverged")).reason
    assert acts == ["TimeoutError"]


async def test_a_read_only_tool_is_cancelled_when_another_fails(model, open_bus):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def search(order: str) -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def look_up(order: str) -> str:
        await started.wait()
        raise ConnectionError

    async def answer(ticket):
        with pytest.raises(ConnectionError):
            await run(ticket)
        return "cancelled" if cancelled.is_set() else "still running"

    model.script = lambda _: Reply(calls=[("search", {"order": "1"}), ("look_up", {"order": "1"})])
    options = {"read_only": ["search", "look_up"]}
    run = build("pydantic_ai-messages", model.url, tools=[search, look_up], options=options)
    async with open_bus() as bus, bus.running(Desk(answer).agent):
        assert (await settle(bus))[0] == "cancelled"


@each_adapter
async def test_the_same_question_many_times_is_no_loop(adapter, model, open_bus):
    run = build(adapter, model.url)
    desk = Desk(lambda ticket: asyncio.gather(*(run(ticket) for _ in range(12))), failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        answers, _ = await settle(bus)
    assert len(answers) == len(model.asked) == 12


@each_framework
async def test_drift_brings_a_pin(adapter, model, shop, open_bus):
    def embed(texts):
        topics = [0 if "tomato" in text else 1 + zlib.crc32(text.encode()) % 63 for text in texts]
        return [[float(axis == topic) for axis in range(64)] for topic in topics]

    def script(asked):
        if asked.reminders:
            return Reply("Back to the tomatoes.")
        topic = f"the football results of week {len(asked.results)}, with several further thoughts"
        return Reply(calls=[("look_up", {"order": topic})])

    model.script = script
    desk = Desk(build(adapter, model.url, tools=shop.tools))
    async with open_bus(embed=embed) as bus, bus.running(desk.agent):
        answer, _ = await settle(bus, "About tomatoes", intent="Write a guide to growing tomatoes")
    assert answer == "Back to the tomatoes." and len(model.asked) > 2
    assert "growing tomatoes" in model.asked[-1].reminders[0]


@each_framework
@pytest.mark.parametrize(("yes", "stream"), [(True, False), (False, True)])
async def test_an_approval_parks_the_run_which_goes_on_after_a_deploy(
    adapter, yes, stream, model, shop, open_bus
):
    def script(asked):
        calls = [("look_up", {"order": "A17"}), ("refund", {"order": "A17"})]
        return Reply("; ".join(sorted(asked.results))) if asked.results else Reply(calls=calls)

    def desk(version):
        run = build(adapter, model.url, tools=shop.tools, approve=("refund",), stream=stream)
        return Desk(lambda ticket: run(f"{ticket}, says version {version}"), version=version)

    model.script = script
    async with open_bus() as bus:
        await bus.publish("tickets", "A17", key="1")
        await bus.serve(desk("1").agent, until_idle=True)
        [wait] = await bus.waits()
        assert (wait.name, wait.ask) == (
            "approval",
            {"tool": "refund", "arguments": {"order": "A17"}},
        )
        assert shop.done == ["look up A17"]

        await bus.signal(wait.name, wait.key, yes)
        async with bus.running(desk("2").agent):
            answer, _ = await settle(bus)
    assert ("refunded A17" if yes else "refused") in answer
    assert (shop.done, len(model.asked)) == (["look up A17", "refund A17"][: 1 + yes], 2)


@pytest.fixture
async def mcp_url(shop):
    tools = MCPServer("shop", log_level="ERROR")
    tools.add_tool(shop.refund)
    server = uvicorn.Server(uvicorn.Config(tools.streamable_http_app(), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        await eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        await asyncio.to_thread(thread.join)


@each_framework
async def test_a_tool_of_an_mcp_server_runs_once(adapter, mcp_url, model, shop, open_bus):
    model.script = refunding
    desk = Desk(build(adapter, model.url, mcp=mcp_url), failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        answer, _ = await settle(bus)
    assert desk.answers == [answer, answer] and "refunded A17" in answer
    assert (shop.done, len(model.asked)) == (["refund A17"], 2)


@each_framework
async def test_a_tool_that_raises_is_in_doubt(adapter, model, shop, open_bus):
    async def refund(order: str) -> str:
        await shop.refund(order)
        raise TimeoutError("no reply from the bank")

    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=[refund]))
    async with open_bus() as bus, bus.running(desk.agent):
        incident = await held(bus, "in_doubt")
        assert "no reply from the bank" in incident.reason and len(model.asked) == 1
        await bus.resume(incident.id, happened=True)
        assert (await settle(bus))[0].startswith("Done")
    assert (len(shop.done), len(model.asked)) == (1, 2)


@each_framework
async def test_invalid_arguments_go_back_to_the_model(adapter, model, shop, open_bus):
    replies = [Reply(calls=[("refund", arguments)]) for arguments in ({}, {"order": "A17"})]
    model.script = lambda asked: [*replies, Reply("Done.")][len(asked.results)]
    desk = Desk(build(adapter, model.url, tools=shop.tools), failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    assert (desk.answers, shop.done, len(model.asked)) == (["Done."] * 2, ["refund A17"], 3)


@each_framework
async def test_a_provider_may_use_one_call_id_for_every_call(adapter, model, shop, open_bus):
    if adapter.startswith("openai_agents"):
        adapter = "openai_agents-chat"

    def script(asked):
        call = "refund", {"order": asked.prompt}
        return Reply(asked.results[0]) if asked.results else Reply(calls=[call], call_id="call_0")

    model.script, run = script, build(adapter, model.url, tools=shop.tools)

    async def three(_):
        orders = ["A1", "A2"][:: 1 if fiamme.current().attempt == 1 else -1]
        answers = dict(zip(orders, await asyncio.gather(*map(run, orders)), strict=True))
        return answers | {"again": await run("A1")}

    desk = Desk(three, failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    assert desk.answers == [{"A1": "refunded A1", "A2": "refunded A2", "again": "refunded A1"}] * 2
    assert (sorted(shop.done), len(model.asked)) == (["refund A1", "refund A1", "refund A2"], 6)


@each_framework
async def test_a_sub_agent_can_wait_and_fail_without_leaving_its_tool_in_doubt(
    adapter, model, shop, open_bus
):
    outages = iter([Reply(status=400)])

    def script(asked):
        if asked.prompt == "Help!":
            call = "delegate", {"task": "A17"}
            return Reply(f"They say: {asked.results[0]}") if asked.results else Reply(calls=[call])
        return (asked.results and next(outages, None)) or refunding(asked)

    clerk = build(adapter, model.url, tools=shop.tools, approve=("refund",))

    async def delegate(task: str) -> str:
        return await clerk(task)

    model.script = script
    boss = build(adapter, model.url, tools=[delegate])
    async with open_bus() as bus, bus.running(Desk(boss).agent):
        await bus.publish("tickets", "Help!", key="1")
        [wait] = await eventually(bus.waits)
        await bus.signal(wait.name, wait.key, True)
        answer, session = await settle(bus, "Help!")
    assert answer.startswith("They say: Done: refunded A17")
    assert (shop.done, len(model.asked), session.tokens) == (["refund A17"], 5, 4 * TOKENS)


@each_adapter
@streamed_or_not
async def test_outside_a_handler_nothing_changes(adapter, stream, model, shop):
    model.script = refunding
    run = build(adapter, model.url, tools=shop.tools, stream=stream)
    assert await run("A17") != await run("A17")
    assert (len(shop.done), len(model.asked)) == (2, 4)


@each_framework
@pytest.mark.parametrize(
    "options", [{"read_only": "look_up"}, {"idempotent": [print]}, {"prices": {"own": 3}}]
)
def test_a_bad_option_is_named(adapter, options, model):
    with pytest.raises(UsageError, match=f"{next(iter(options))}= takes"):
        build(adapter, model.url, options=options)
