"""Fiamme as a durable execution engine for Pydantic AI."""

import asyncio
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pydantic_ai as ai
from pydantic import TypeAdapter
from pydantic_ai import durable_exec as engine
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

from .core import wire
from .core.chat import Answer, Request, Said, ToolCall, Usage
from .core.delegation import outside_tool
from .core.models import Exchange, Models, emit_text
from .core.prices import PriceList
from .core.scope import in_handler, scope
from .core.tools import DENIED, UNRECORDED, Tools, approved

__all__ = ["Durable"]

_DID_NOTHING = (ai.ModelRetry, ai.ApprovalRequired, ai.CallDeferred)
_RESPONSE = TypeAdapter(ai.ModelResponse)
_Operation = engine.DurableOperation[Any, Any, Any]


class Durable(engine.BaseDurabilityCapability[Any]):
    """Inside a handler, makes each model call a step and each tool call an effect.

    `name` and `models` are those of Pydantic AI's other engines.
    """

    engine_spec = engine.DurabilityEngineSpec(
        engine_name="Fiamme",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=engine.JSON_CODEC,
        wrapped_toolset_kinds=frozenset({"function", "dynamic"}),
    )

    def __init__(
        self,
        *,
        limit: str | None = None,
        prices: PriceList | None = None,
        read_only: Iterable[str] = (),
        idempotent: Iterable[str] = (),
        name: str | None = None,
        models: dict[str, Model] | None = None,
    ) -> None:
        super().__init__(name=name, models=models, event_stream_handler=_emit_text)
        self._calls, self._tools = Models(limit, prices), Tools(read_only, idempotent)

    @property
    def in_durable_context(self) -> bool:
        return in_handler()

    def for_agent(self, agent: ai.agent.AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        """Pydantic AI would refuse an agent with no name, and a toolset with no id."""
        bound = copy(self)
        bound.name = self.name or agent.name or "agent"
        leaves: list[AbstractToolset[Any]] = []
        for toolset in agent.toolsets:
            toolset.apply(leaves.append)
        if any(isinstance(leaf, FunctionToolset) and leaf.id is None for leaf in leaves):
            spec = replace(self.engine_spec, wrapped_toolset_kinds=frozenset({"dynamic"}))
            vars(bound)["engine_spec"] = spec
        return super(Durable, bound).for_agent(agent)

    def get_durable_operation_backend(self) -> engine.DurableOperationBackend[Any]:
        return _Backend(self.name, self._calls, self._tools)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        toolset = super().get_wrapper_toolset(toolset) or toolset
        if not in_handler():
            return toolset
        # This does not visit the toolsets that Pydantic AI has just made durable.
        return toolset.visit_and_replace(lambda leaf: _Recorded(leaf, self._tools))

    def get_default_run_id(self) -> str | None:
        if not in_handler():
            return None
        ctx, _, names = scope()
        with names.using(names.of_other(f"run of {self.name}")) as name:
            return ctx.effect_key(name)

    async def handle_deferred_tool_calls(
        self, ctx: ai.RunContext[Any], *, requests: ai.DeferredToolRequests
    ) -> ai.DeferredToolResults | None:
        if not (in_handler() and requests.approvals):
            return None
        calls = [_tool_call(part) for part in requests.approvals]
        answers = await asyncio.gather(*map(approved, calls))
        return requests.build_results(
            approvals={
                call.id: yes or ai.ToolDenied(DENIED)
                for call, yes in zip(calls, answers, strict=True)
            }
        )

    # The event handler serves `_emit_text` alone. These two keep it from making every run stream.
    @property
    def has_wrap_run_event_stream(self) -> bool:
        return False

    def wrap_run_event_stream(
        self, ctx: ai.RunContext[Any], *, stream: AsyncIterable[ai.AgentStreamEvent]
    ) -> AsyncIterable[ai.AgentStreamEvent]:
        return stream


async def _emit_text(_: ai.RunContext[Any], events: AsyncIterable[ai.AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case ai.PartStartEvent(part=ai.TextPart(content=text)):
                emit_text(text)
            case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
                emit_text(text)


@dataclass
class _Recorded(WrapperToolset[Any]):
    """For MCP servers, toolsets with no id, and those given to a single run."""

    tools: Tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: ai.RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async def run() -> Any:
            try:
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)
            except ai.ModelRetry as retry:
                _refuse_timeout(self.tools, name, retry.message)
                raise

        return await self.tools.call(_running_call(ctx, name), run, _DID_NOTHING)


@dataclass
class _Backend(engine.DurableOperationBackend[Any]):
    agent: str
    calls: Models
    tools: Tools

    def bind(self, operation: _Operation) -> engine.BoundDurableOperation[Any, Any, Any]:
        return _Bound(operation, partial(self._run, operation))

    def config_for_tool(self, operation: _Operation, *, tool: object, tool_name: str) -> Any:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    async def _run(self, operation: _Operation, params: Any) -> Any:
        async def body(params: Any = params) -> Any:
            with engine.durable_unit_scope():
                return operation.result_codec.dump(await operation.handler(params))

        run = getattr(params, "ctx", None) or getattr(params, "run_context", None)
        match operation.operation_id:
            case engine.ModelRequestId(model_name=model):

                def send(reminder: str | None) -> Awaitable[Any]:
                    return body(replace(params, messages=_pinned(params.messages, reminder)))

                exchange = Exchange(_request(model, params, run), send, _answer, Any)
                stored = await self.calls.call_for_agent(exchange)
            case engine.ModelCompactMessagesId(model_name=model):
                request = _request(model, params.request_context, run)
                stored = await self.calls.call(Exchange(request, lambda _: body(), _answer, Any))
            case engine.ToolsetCallToolId():

                async def run_tool() -> Any:
                    result = await body()
                    if isinstance(result, dict) and result.get("kind") == "model_retry":
                        _refuse_timeout(self.tools, params.name, result["message"])
                    return result

                stored = await self.tools.call(_running_call(params.ctx, params.name), run_tool)
                if not (isinstance(stored, dict) and "kind" in stored):
                    stored = {"kind": "tool_return", "result": stored or UNRECORDED}
            case other:
                name = engine.JournalOperationNamer(self.agent).operation_name(other)
                if run:
                    name += f" {run.tool_call_id or ''} {(run.run_id or '')[:8]}"
                ctx, _, names = scope()
                async with outside_tool():
                    with names.using(names.of_other(name)) as name:
                        stored = await ctx.step(name, body, returns=Any)
        return operation.result_codec.load(stored)


class _Bound(engine.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: _Operation, run: Callable[[Any], Awaitable[Any]]) -> None:
        self._operation, self._run = operation, run

    @property
    def operation(self) -> _Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        return await self._run(params)


def _refuse_timeout(tools: Tools, name: str, retry: str) -> None:
    """Pydantic AI asks the model to try again after a tool's timeout, though it may have acted."""
    if re.fullmatch(r"Timed out after \S+ seconds\.", retry) and not tools.may_repeat(name):
        raise TimeoutError(retry)


def _running_call(run: ai.RunContext[Any], name: str) -> ToolCall:
    """The call as the model sent it. The tool's own arguments have been validated into objects."""
    for message in reversed(run.messages):
        for part in message.parts:
            if isinstance(part, ai.ToolCallPart) and part.tool_call_id == run.tool_call_id:
                return _tool_call(part)
    return ToolCall.of(run.tool_call_id, run.tool_name or name, None)


def _tool_call(part: ai.ToolCallPart) -> ToolCall:
    return ToolCall.of(part.tool_call_id, part.tool_name, part.args or "")


def _pinned(messages: list[ai.ModelMessage], reminder: str | None) -> list[ai.ModelMessage]:
    if not (reminder and isinstance(last := messages[-1], ai.ModelRequest)):
        return messages
    return [*messages[:-1], replace(last, parts=[*last.parts, ai.UserPromptPart(reminder)])]


def _request(
    model: str, params: engine.ModelRequestParams | ModelRequestContext, run: Any
) -> Request:
    messages = [said for message in params.messages for said in _said(message)]
    if instructions := getattr(params.messages[-1], "instructions", None):
        messages.insert(0, Said("system", instructions))
    settings = {**(run.model.settings or {}), **(params.model_settings or {})}
    tools = [
        (tool.name, tool.description, tool.parameters_json_schema)
        for tool in params.model_request_parameters.function_tools
    ]
    return Request(model, messages, settings.get("max_tokens"), tools, run.model.base_url)


def _said(message: ai.ModelMessage) -> Iterator[Said]:
    if isinstance(message, ai.ModelResponse):
        yield Said("model", message.text or "", list(map(_tool_call, message.tool_calls)))
        return
    for part in message.parts:
        if isinstance(part, ai.SystemPromptPart):
            yield Said("system", part.content)
        elif isinstance(part, ai.UserPromptPart):
            items = [part.content] if isinstance(part.content, str) else part.content
            yield Said("user", "".join(map(_text, items)))
        elif isinstance(part, ai.ToolReturnPart):
            yield Said("tool", part.model_response_str(), call_id=part.tool_call_id)
        elif isinstance(part, ai.RetryPromptPart):
            yield Said("tool", part.model_response(), call_id=part.tool_call_id)


def _text(item: object) -> str:
    if isinstance(item, ai.BinaryContent):
        return wire.digest_of(item.data)
    return wire.text_of(getattr(item, "url", None) or getattr(item, "content", item))


def _answer(stored: Any) -> Answer:
    """A streamed request's result may hold its response beside other things."""
    response = _RESPONSE.validate_python(stored.get("response", stored))
    used = response.usage
    usage = Usage(
        used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
    )
    return Answer(next(_said(response)), usage, response.model_name, response.provider_response_id)
