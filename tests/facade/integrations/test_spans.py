"""The GenAI spans of each adapter, from the real libraries."""

import pydantic_ai
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.waiting import eventually

from .desk import Desk, refunding, settle
from .drivers import ADAPTERS, FRAMEWORKS, build
from .model_server import INPUT_TOKENS, OUTPUT_TOKENS, Reply

pytestmark = pytest.mark.once_only


class Traced(InMemorySpanExporter):
    def of(self, operation):
        spans = self.get_finished_spans()
        return [s for s in spans if s.attributes.get("gen_ai.operation.name") == operation]

    def errors(self):
        return [
            s.name for s in self.get_finished_spans() if s.status.status_code is StatusCode.ERROR
        ]

    def orphans(self):
        spans = self.get_finished_spans()
        ids = {span.context.span_id for span in spans}
        return [span.name for span in spans if span.parent and span.parent.span_id not in ids]


@pytest.fixture
def traced(monkeypatch):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter := Traced()))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


@pytest.mark.parametrize("adapter", [*ADAPTERS, "http-messages"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_each_call_has_one_span(adapter, stream, model, shop, open_bus, traced):
    """Anthropic's SDK makes model spans of its own, and OpenAI's makes none."""
    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=shop.tools, stream=stream))
    async with open_bus() as bus, bus.running(desk.agent):
        _, session = await settle(bus)

    spans, chats = traced.get_finished_spans(), traced.of("chat")
    used = [
        (s.attributes["gen_ai.usage.input_tokens"], s.attributes["gen_ai.usage.output_tokens"])
        for s in chats
    ]
    assert used == [(INPUT_TOKENS, OUTPUT_TOKENS)] * 2
    if not adapter.endswith("messages"):
        assert {(s.name, s.kind, s.attributes["gen_ai.provider.name"]) for s in chats} == {
            ("chat gpt-4o", SpanKind.CLIENT, "openai")
        }
    cost = sum(span.attributes.get("gen_ai.usage.cost", 0) for span in spans)
    assert cost == pytest.approx(session.cost) != 0
    tools = [span.name for span in traced.of("execute_tool")]
    assert tools == ([] if adapter.startswith("http") else ["execute_tool refund"])
    [agent] = traced.of("invoke_agent")
    assert agent.attributes["gen_ai.agent.name"] == "desk"
    conversations = {span.attributes.get("gen_ai.conversation.id") for span in spans} - {None}
    assert conversations == {agent.attributes["messaging.message.conversation_id"]}
    assert traced.errors() == traced.orphans() == []
    assert "A17" not in repr([dict(span.attributes) for span in spans])


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_a_replay_has_no_model_or_tool_span(adapter, model, shop, open_bus, traced):
    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=shop.tools), failures=1)
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    assert len(traced.of("chat")) == 2
    assert len(traced.of("execute_tool")) == (0 if adapter.startswith("http") else 1)


async def test_pydantic_ai_s_own_spans_are_not_doubled(model, shop, open_bus, traced, monkeypatch):
    monkeypatch.setattr(pydantic_ai.Agent, "_instrument_default", True)
    model.script = refunding
    desk = Desk(build("pydantic_ai-chat", model.url, tools=shop.tools))
    async with open_bus() as bus, bus.running(desk.agent):
        await settle(bus)
    found = [traced.of(operation) for operation in ("invoke_agent", "chat", "execute_tool")]
    makers = [[span.instrumentation_scope.name for span in spans] for spans in found]
    assert makers == [["pydantic-ai"] * count for count in (1, 2, 1)]


@pytest.mark.parametrize("adapter", FRAMEWORKS)
async def test_a_wait_for_approval_is_no_error(adapter, model, shop, open_bus, traced):
    def is_parked():
        return "parked" in [s.attributes.get("fiamme.outcome") for s in traced.get_finished_spans()]

    model.script = refunding
    desk = Desk(build(adapter, model.url, tools=shop.tools, approve=("refund",)))
    async with open_bus() as bus, bus.running(desk.agent):
        receipt = await bus.publish("tickets", "A17", key="1")
        await eventually(is_parked)
        [wait] = await bus.waits()
        await bus.signal("approval", wait.key, True)
        await bus.result(receipt.session, timeout="100s")
    assert traced.errors() == traced.orphans() == []
    assert (len(traced.of("chat")), len(traced.of("execute_tool"))) == (2, 1)


async def test_a_refused_model_call_is_an_error_with_no_tokens(model, open_bus, traced):
    refusals = iter([Reply(status=500)])
    model.script = lambda asked: next(refusals, None) or Reply("Hello.")
    async with open_bus() as bus, bus.running(Desk(build("http-chat", model.url)).agent):
        await settle(bus)
    refused, answered = traced.of("chat")
    assert refused.status.status_code is StatusCode.ERROR
    assert "gen_ai.usage.input_tokens" not in refused.attributes
    assert answered.status.status_code is StatusCode.UNSET
