"""Middleware for LangChain's `create_agent`."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableBinding, RunnableConfig
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from fiamme.protocols.errors import UsageError

from .core import wire
from .core.chat import Answer, Request, Said, ToolCall, Usage, as_text
from .core.models import Exchange, Models, emit_text
from .core.prices import PriceList
from .core.scope import in_handler
from .core.tools import DENIED, UNRECORDED, Tools, approved, tool_names

__all__ = ["Durable"]

T = TypeVar("T")
_SEEN_BY_READERS = "tags", "metadata", "disable_streaming"


class Durable(AgentMiddleware[Any, Any, Any]):
    """Inside a handler, makes each model call a step and each tool call an effect.

    List it last. `approve` names the tools that wait for a person's yes.
    """

    def __init__(
        self,
        *,
        limit: str | None = None,
        prices: PriceList | None = None,
        read_only: Iterable[str] = (),
        idempotent: Iterable[str] = (),
        approve: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self._calls, self._tools = Models(limit, prices), Tools(read_only, idempotent)
        self._approve = tool_names("approve", approve)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        if not in_handler():
            return await handler(request)

        is_replayed = True

        async def send(reminder: str | None) -> ModelResponse[Any]:
            nonlocal is_replayed
            sent, is_replayed = request, False
            if reminder:
                sent = sent.override(messages=[*request.messages, HumanMessage(reminder)])
            sent = sent.override(model=_with_stream_usage(request.model))
            token = _listener.set(_Listener())
            try:
                return await handler(sent)
            finally:
                _listener.reset(token)

        exchange = Exchange(_request(request), send, _answer, ModelResponse, _invalid_answer)
        response = await self._calls.call_for_agent(exchange)
        if is_replayed:
            model, _, config = _unbound(request.model)
            same = {name: getattr(model, name) for name in _SEEN_BY_READERS if hasattr(model, name)}
            same["name"] = model.get_name()
            stored = _StoredAnswer(message=_message(response), **same).with_config(config)
            await stored.ainvoke(request.messages)
        return response

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        call = _tool_call(request.tool_call)
        if not in_handler():
            self._refuse_without_approval(call)
            return await handler(request)
        if call.name in self._approve and not await approved(call):
            return ToolMessage(DENIED, tool_call_id=call.id, name=call.name, status="error")
        result = await self._tools.call(call, lambda: handler(request), (GraphInterrupt,))
        if isinstance(result, ToolMessage | Command | list):
            return result
        text = UNRECORDED if result is None else as_text(result)
        return ToolMessage(text, tool_call_id=call.id, name=call.name)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., T]) -> T:
        _refuse_blocking_run()
        return handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., T]) -> T:
        _refuse_blocking_run()
        self._refuse_without_approval(_tool_call(request.tool_call))
        return handler(request)

    def _refuse_without_approval(self, call: ToolCall) -> None:
        if call.name in self._approve:
            raise UsageError(f"the tool {call.name!r} needs approval, which only a handler can get")


def _refuse_blocking_run() -> None:
    if in_handler():
        raise UsageError("inside a handler, run the agent with `await agent.ainvoke` or `astream`")


class _StoredAnswer(BaseChatModel):
    """Readers of a stream hear only a model's own events, so a replay needs a model too."""

    message: AIMessage

    @property
    def _llm_type(self) -> str:
        return "fiamme-replay"

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=AIMessage(**self._fields()))])

    def _stream(self, *_: Any, **__: Any) -> Iterator[ChatGenerationChunk]:
        yield ChatGenerationChunk(message=AIMessageChunk(**self._fields(), chunk_position="last"))

    def _fields(self) -> dict[str, Any]:
        """Without the tokens, which were counted before."""
        return self.message.model_dump(include={"id", "content", "tool_calls"})


class _Listener(BaseCallbackHandler):
    run_inline = True

    def on_llm_new_token(self, token: Any, **_: Any) -> None:
        emit_text(token if isinstance(token, str) else "".join(map(_new_text, token)))


_listener: ContextVar[_Listener | None] = ContextVar("fiamme_listener", default=None)
register_configure_hook(_listener, inheritable=True)


def _new_text(block: Any) -> str:
    return str(block.get("text", "")) if isinstance(block, dict) else str(block)


def _tool_call(call: Any) -> ToolCall:
    return ToolCall.of(call["id"], call["name"], call["args"])


def _unbound(model: Any) -> tuple[Any, dict[str, Any], RunnableConfig]:
    """The model behind `bind` and `with_config`, and what they gave it."""
    if isinstance(model, RunnableBinding):
        return model.bound, dict(model.kwargs), model.config
    return model, {}, {}


def _with_stream_usage(model: Any) -> Any:
    """Otherwise a stream reports no tokens."""
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": _with_stream_usage(model.bound)})
    is_unset = getattr(model, "stream_usage", False) is None
    return model.model_copy(update={"stream_usage": True}) if is_unset else model


def _request(request: ModelRequest[Any]) -> Request:
    chat, settings, _ = _unbound(request.model)
    settings |= request.model_settings

    def setting(*names: str) -> Any:
        found = (settings.get(name) or getattr(chat, name, None) for name in names)
        return next(filter(None, found), None)

    messages = [_said(each) for each in (request.system_message, *request.messages) if each]
    model = setting("model_name", "model", "model_id", "deployment_name")
    tools = [
        tool if isinstance(tool, dict) else (tool.name, tool.description, tool.args)
        for tool in request.tools
    ]
    limit, url = setting("max_tokens", "max_output_tokens"), setting("openai_api_base", "base_url")
    name = model if isinstance(model, str) else type(chat).__name__
    return Request(name, messages, limit, tools, url and str(url))


def _said(message: BaseMessage) -> Said:
    if isinstance(message, AIMessage):
        calls = [*message.tool_calls, *message.invalid_tool_calls]
        return Said("model", str(message.text), list(map(_tool_call, calls)))
    text = wire.text_of(message.content)
    if isinstance(message, ToolMessage):
        return Said("tool", text, call_id=message.tool_call_id)
    return Said("system" if isinstance(message, SystemMessage) else "user", text)


def _message(response: ModelResponse[Any]) -> AIMessage:
    return next((each for each in response.result if isinstance(each, AIMessage)), AIMessage(""))


def _invalid_answer(error: Exception) -> Answer | None:
    message = getattr(error, "ai_message", None)  # as in StructuredOutputValidationError
    return _answer(ModelResponse([message])) if isinstance(message, AIMessage) else None


def _answer(response: ModelResponse[Any]) -> Answer:
    message, usage = _message(response), Usage()
    if used := message.usage_metadata:
        cache = used.get("input_token_details") or {}
        read, written = cache.get("cache_read") or 0, cache.get("cache_creation") or 0
        usage = Usage(used["input_tokens"], used["output_tokens"], read, written)
    return Answer(_said(message), usage, message.response_metadata.get("model_name"))
