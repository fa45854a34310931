"""Model and tool spans by OpenTelemetry's GenAI conventions.

A framework or an SDK may make such a span itself, around the call or inside it. So ours is made
once the call is over, and only if there was no other.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind

from fiamme.agents.attempt.attempt import Attempt
from fiamme.bus.telemetry.tracing import is_failure
from fiamme.protocols.text import printable

from .chat import Answer, Request, ToolCall, Usage

_BY_HOST = {
    "azure.com": "azure.ai.openai",
    "amazonaws.com": "aws.bedrock",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "googleapis.com": "gcp.gemini",
    "openai.com": "openai",
    "anthropic.com": "anthropic",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "api.x.ai": "x_ai",
}
_BY_MODEL = {
    ("gpt-", "o1", "o3", "o4"): "openai",
    ("claude",): "anthropic",
    ("gemini",): "gcp.gemini",
}
_OPERATION, _CONVERSATION = "gen_ai.operation.name", "gen_ai.conversation.id"
_OPENINFERENCE_KIND = "openinference.span.kind"

_started: ContextVar[list[Span] | None] = ContextVar("fiamme_started_spans", default=None)
_watched: WeakSet[object] = WeakSet()


@dataclass
class Call:
    attributes: dict[str, Any] = field(default_factory=dict)
    cost: float | None = None

    def answered(self, answer: Answer, usage: Usage, cost: float | None) -> None:
        self.cost = cost
        self.attributes |= {
            "gen_ai.response.model": answer.model,
            "gen_ai.response.id": answer.id,
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
        }


class Spans:
    """Make it before the call's step or effect, while a framework's own span is current."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._outer = attempt, trace.get_current_span()

    def model_call(self, request: Request) -> AbstractContextManager[Call]:
        if not self._attempt.span:
            return nullcontext(Call())
        attributes = {
            _OPERATION: "chat",
            "gen_ai.provider.name": _provider(request),
            "gen_ai.request.model": request.model,
            "gen_ai.request.max_tokens": request.max_tokens,
        }
        return self._traced(request.model, SpanKind.CLIENT, Call(attributes), _is_model_span)

    def tool_call(self, call: ToolCall) -> AbstractContextManager[object]:
        if not self._attempt.span:
            return nullcontext()
        attributes = {
            _OPERATION: "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
        }
        return self._traced(
            call.name, SpanKind.INTERNAL, Call(attributes), lambda s: _is_tool_span(s, call.name)
        )

    @contextmanager
    def _traced(
        self, name: str, kind: SpanKind, call: Call, is_alike: Callable[[Span], bool]
    ) -> Iterator[Call]:
        tracing, step, began = (
            self._attempt.services.tracing,
            trace.get_current_span(),
            time.time_ns(),
        )
        assert tracing.tracer
        _watch_spans()
        spans, failure = [self._outer], None
        token = _started.set(spans)
        try:
            yield call
        except Exception as error:
            failure = error if is_failure(error) else None
            raise
        finally:
            _started.reset(token)
            ours = {_CONVERSATION: self._attempt.claim.envelope.session}
            cost = {"gen_ai.usage.cost": call.cost}
            if theirs := next(filter(is_alike, spans), None):
                _set(step, ours | cost)
            else:
                title = f"{call.attributes[_OPERATION]} {printable(name, 100)}"
                span = tracing.tracer.start_span(
                    title, None, kind, _clean(call.attributes | ours | cost), start_time=began
                )
                if failure:
                    tracing.failed(span, failure)
                span.end()
            if kind is SpanKind.CLIENT:
                self._mark_agent(call, theirs, step)

    def _mark_agent(self, call: Call, theirs: Span | None, step: Span) -> None:
        """The handler is the agent, unless the model's span lies in a span of its framework."""
        process = self._attempt.span
        assert process
        _set(process, {_CONVERSATION: self._attempt.claim.envelope.session})
        parent = getattr(theirs, "parent", None)
        if parent in (None, process.get_span_context(), step.get_span_context()):
            provider = call.attributes["gen_ai.provider.name"]
            _set(process, {_OPERATION: "invoke_agent", "gen_ai.provider.name": provider})


def _watch_spans() -> None:
    """From now on, the provider notes each span that starts during a call."""
    provider = trace.get_tracer_provider()
    if provider not in _watched and (add := getattr(provider, "add_span_processor", None)):
        from opentelemetry.sdk.trace import SpanProcessor  # slow, and only a traced process has it

        class Watcher(SpanProcessor):
            def on_start(self, span: Span, parent_context: object = None) -> None:
                if (spans := _started.get()) is not None:
                    spans.append(span)

        _watched.add(provider)
        add(Watcher())


def _is_model_span(span: Span) -> bool:
    attributes = getattr(span, "attributes", None) or {}
    is_genai = attributes.get(_OPERATION) in ("chat", "generate_content", "text_completion")
    return is_genai or attributes.get(_OPENINFERENCE_KIND) == "LLM"


def _is_tool_span(span: Span, tool: str) -> bool:
    """The name tells it from the span of a tool that runs this one's agent."""
    attributes = getattr(span, "attributes", None) or {}
    if attributes.get(_OPENINFERENCE_KIND) == "TOOL" and getattr(span, "name", None) == tool:
        return True
    return attributes.get("gen_ai.tool.name") == tool


def _provider(request: Request) -> str:
    host = urlsplit(request.url or "").hostname or ""
    names = [name for end, name in _BY_HOST.items() if host.endswith(end)]
    names += [name for starts, name in _BY_MODEL.items() if request.model.startswith(starts)]
    return next(iter(names), host or "unknown")


def _set(span: Span, attributes: dict[str, Any]) -> None:
    if span.is_recording():
        span.set_attributes(_clean(attributes))


def _clean(attributes: dict[str, Any]) -> dict[str, Any]:
    """A provider or a model chooses these texts, and a lone surrogate would fail an export."""
    return {
        name: printable(value, 200) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None
    }
