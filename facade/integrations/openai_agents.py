"""An adapter for the OpenAI Agents SDK, which wraps an agent's model, tools and hand-offs."""

import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import agents
import jsonschema  # type: ignore[import-untyped]
from agents import tool as sdk_tools
from agents.items import TResponseStreamEvent
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from fiamme.agents.errors import Retry
from fiamme.protocols.errors import UsageError

from .core import wire
from .core.chat import Answer, Request, ToolCall, Usage
from .core.live import Live
from .core.models import Exchange, Models, emit_text
from .core.prices import PriceList
from .core.scope import in_handler
from .core.tools import DENIED, Tools, approved

__all__ = ["durable"]

A = TypeVar("A", bound=agents.Agent[Any])

_UNRECORDED_TOOLS = (
    agents.ApplyPatchTool,
    agents.ComputerTool,
    agents.CustomTool,
    agents.LocalShellTool,
    agents.ShellTool,
)


def durable(
    agent: A,
    *,
    limit: str | None = None,
    prices: PriceList | None = None,
    read_only: Iterable[str] = (),
    idempotent: Iterable[str] = (),
    provider: agents.ModelProvider | None = None,
) -> A:
    """A copy of the agent. Inside a handler, its model calls are steps and its tools effects.

    The same goes for each agent that it hands off to. `provider` looks up models given by name.
    """
    return _Team(Models(limit, prices), Tools(read_only, idempotent), provider).member(agent)


class _Team:
    """The copies of an agent and of those that it hands off to, which may hand back."""

    def __init__(self, calls: Models, tools: Tools, provider: agents.ModelProvider | None) -> None:
        self.calls, self.tools, self._provider = calls, tools, provider
        self._members: dict[int, tuple[Any, Any]] = {}

    @cached_property
    def provider(self) -> agents.ModelProvider:
        return self._provider or agents.MultiProvider()

    def member(self, agent: A) -> A:
        if isinstance(agent, _Member):
            return agent
        if id(agent) not in self._members:
            kind = type(type(agent).__name__, (_Member, type(agent)), {"_team": self})
            member: Any = object.__new__(kind)
            vars(member).update(vars(agent))
            self._members[id(agent)] = agent, member
        found: A = self._members[id(agent)][1]
        return found

    def handoff(self, target: Any) -> Any:
        if not isinstance(target, agents.Handoff):
            return self.member(target)

        async def hand_off(*arguments: Any) -> Any:
            return self.member(await target.on_invoke_handoff(*arguments))

        wrapped = copy(target)
        wrapped.on_invoke_handoff = hand_off
        return wrapped


def _inside_handler(name: str, wrap: Callable[[Any, Any], Any]) -> property:
    """A field of an agent that reads as it was set outside a handler, and wrapped inside one."""

    def get(agent: Any) -> Any:
        return wrap(agent, vars(agent)[name]) if in_handler() else vars(agent)[name]

    return property(get, lambda agent, value: vars(agent).update({name: value}))


class _Member:
    _team: _Team
    model = _inside_handler(
        "model",
        lambda self, model: model if isinstance(model, _Model) else _Model(self._team, model),
    )
    # The SDK drops a named model's default settings once that is wrapped, but keeps a copy of them.
    model_settings = _inside_handler("model_settings", lambda _, settings: replace(settings))
    handoffs = _inside_handler("handoffs", lambda self, each: list(map(self._team.handoff, each)))

    async def get_all_tools(self, run_context: agents.RunContextWrapper[Any]) -> list[agents.Tool]:
        tools: list[agents.Tool] = await super().get_all_tools(run_context)  # type: ignore[misc]
        return [_recorded(tool, self._team.tools) for tool in tools] if in_handler() else tools


class _Model(agents.Model):
    def __init__(self, team: _Team, model: agents.Model | str | None) -> None:
        self._calls = team.calls
        self._wrapped = model if isinstance(model, agents.Model) else team.provider.get_model(model)

    def get_retry_advice(self, request: Any) -> Any:
        return self._wrapped.get_retry_advice(request)

    async def close(self) -> None:
        await self._wrapped.close()

    async def get_response(self, *positional: Any, **named: Any) -> agents.ModelResponse:
        given = _arguments(positional, named)

        def send(reminder: str | None) -> Awaitable[agents.ModelResponse]:
            return self._wrapped.get_response(**_pinned(given, reminder))

        exchange = Exchange(self._request(given), send, _answer, agents.ModelResponse)
        return await self._calls.call_for_agent(exchange)

    async def stream_response(
        self, *positional: Any, **named: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        given = _arguments(positional, named)
        if given["model_settings"].include_usage is None:  # or a chat's stream reports no tokens
            given["model_settings"] = replace(given["model_settings"], include_usage=True)

        async def send(show: Callable[[Any], None], reminder: str | None) -> list[Any]:
            events, has_ended = [], False
            async for event in self._wrapped.stream_response(**_pinned(given, reminder)):
                events.append(event)
                has_ended = has_ended or event.type == "response.completed"
                if event.type == "response.output_text.delta":
                    emit_text(event.delta)
                if not has_ended:
                    show(event)
            if not has_ended:
                raise agents.ModelBehaviorError("the stream ended before the model had finished")
            return events

        def record(show: Callable[[Any], None]) -> Any:
            send_live, stored = partial(send, show), list[TResponseStreamEvent]
            exchange = Exchange(self._request(given), send_live, _streamed_answer, stored)
            return self._calls.call_for_agent(exchange)

        live = Live(record)
        try:
            async for event in live:
                yield event
        finally:
            await live.close()

    def _request(self, given: dict[str, Any]) -> Request:
        functions = [tool for tool in given["tools"] if isinstance(tool, agents.FunctionTool)]
        body = {
            "model": getattr(self._wrapped, "model", None) or type(self._wrapped).__name__,
            "instructions": given["system_instructions"],
            "input": to_jsonable_python(given["input"], serialize_unknown=True),
            "max_tokens": given["model_settings"].max_tokens,
            "tools": [(tool.name, tool.description, tool.params_json_schema) for tool in functions],
            "previous_response_id": given.get("previous_response_id"),
        }
        return wire.read_request(body)


def _arguments(positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(agents.Model.get_response).parameters)[1:]
    return dict(zip(names, positional, strict=False)) | named


def _pinned(given: dict[str, Any], reminder: str | None) -> dict[str, Any]:
    if not reminder:
        return given
    items = agents.ItemHelpers.input_to_new_input_list(given["input"])
    return given | {"input": [*items, {"role": "user", "content": reminder}]}


def _answer(response: agents.ModelResponse) -> Answer:
    said = wire.read_answer({"output": [item.to_dict(warnings=False) for item in response.output]})
    used = response.usage
    usage = Usage(used.input_tokens, used.output_tokens, used.input_tokens_details.cached_tokens)
    return Answer(said.said, usage, id=response.response_id)


def _streamed_answer(events: list[Any]) -> Answer:
    last = next(event for event in events if event.type == "response.completed")
    return wire.read_answer(last.response.to_dict(warnings=False))


class _Retry(Retry, agents.AgentsException):
    """The SDK lets only its own exceptions out of a tool unchanged."""


def _recorded(tool: agents.Tool, tools: Tools) -> agents.Tool:
    if isinstance(tool, _UNRECORDED_TOOLS) and not tools.may_repeat(tool.name):
        raise UsageError(
            f"the {type(tool).__name__} {tool.name!r} cannot be recorded, so a retry would run it "
            "again; make it a function tool, or name it in idempotent= if that is harmless"
        )
    if not isinstance(tool, agents.FunctionTool):
        return tool
    inner, outer = copy(tool), copy(tool)
    formats_errors = sdk_tools.resolve_function_tool_failure_error_function(tool)
    hides_errors = formats_errors is agents.default_tool_error_function
    if raises := hides_errors and not tools.may_repeat(tool.name):
        # The model would be told to try again, although the tool may have acted.
        sdk_tools.set_function_tool_failure_error_function(inner, None)
    elif formats_errors:

        def unless_retry(context: agents.RunContextWrapper[Any], error: Exception) -> Any:
            if isinstance(error, Retry):
                raise error
            return formats_errors(context, error)

        sdk_tools.set_function_tool_failure_error_function(inner, unless_retry)

    async def run(context: ToolContext[Any], arguments: str) -> Any:
        try:
            return await inner.on_invoke_tool(context, arguments)
        except agents.ModelBehaviorError as error:  # the arguments were invalid
            if not raises:
                raise
            return agents.default_tool_error_function(context, error)
        except Retry as retry:
            raise _Retry(retry.after, limit=retry.limit) from retry

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        if context.run_config and context.run_config.model is not None:
            raise UsageError(
                "RunConfig(model=...) replaces the model that durable() has wrapped, so a retry "
                "would repeat this run; set the model on the agent"
            )
        call = ToolCall.of(context.tool_call_id, tool.name, arguments)
        return await tools.call(
            call, partial(run, context, arguments), (agents.ModelBehaviorError,)
        )

    outer.on_invoke_tool = invoke
    if tool.needs_approval is not False:
        ask = agents.ToolInputGuardrail[Any](partial(_ask_for_approval, tool), "approval")
        outer.needs_approval = False
        outer.tool_input_guardrails = [ask, *(tool.tool_input_guardrails or ())]
    return outer


async def _ask_for_approval(
    tool: agents.FunctionTool, data: agents.ToolInputGuardrailData
) -> agents.ToolGuardrailFunctionOutput:
    call = ToolCall.of(data.context.tool_call_id, tool.name, data.context.tool_arguments)
    if await _needs_approval(tool, data.context, call) and not await approved(call):
        return agents.ToolGuardrailFunctionOutput.reject_content(DENIED)
    return agents.ToolGuardrailFunctionOutput.allow()


async def _needs_approval(tool: agents.FunctionTool, run: ToolContext[Any], call: ToolCall) -> bool:
    """As in the SDK, a rule does not judge arguments that validation might still change."""
    rule = tool.needs_approval
    if callable(rule) and isinstance(call.arguments, dict):
        with contextlib.suppress(jsonschema.ValidationError):
            jsonschema.validate(call.arguments, tool.params_json_schema)
            verdict: object = rule(run, call.arguments, call.id)
            return bool(await verdict if inspect.isawaitable(verdict) else verdict)
    return True
