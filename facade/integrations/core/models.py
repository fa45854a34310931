"""A model call as a step: reserved, counted, emitted, and shown to the loop-breaker."""

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.context.budgets import tenant_budget
from fiamme.agents.context.context import Context
from fiamme.agents.context.permit import pause_limits
from fiamme.agents.errors import Retry
from fiamme.protocols.flow import find_limit

from .chat import Answer, Request, Usage, estimate_tokens
from .delegation import outside_tool
from .numbering import ModelCall
from .prices import PriceList, Prices
from .scope import in_handler, scope
from .spans import Spans

T = TypeVar("T")

ASSUMED_OUTPUT = 1000
"""The tokens reserved for an answer whose request sets no limit."""
LONGEST_PAUSE = 600.0


@dataclass
class _Sending:
    ctx: Context
    has_emitted: bool = False


_sending: ContextVar[_Sending | None] = ContextVar("fiamme_model_call", default=None)


@dataclass(frozen=True)
class Exchange(Generic[T]):
    """One model call in a framework's own terms. `T` is its response, which the step stores."""

    request: Request
    send: Callable[[str | None], Awaitable[T]]
    """Takes a reminder of the intent, to add as the newest message."""
    read: Callable[[T], Answer]
    returns: object
    answer_in: Callable[[Exception], Answer | None] = lambda error: None
    """Finds an answer that was paid for in an error, such as one that failed validation."""


def should_record() -> bool:
    """False outside a handler, and for a client that an adapter's own model call goes through."""
    return in_handler() and _sending.get() is None


def emit_text(text: str) -> None:
    """Pass on a piece of a streamed answer."""
    if text and (sending := _sending.get()):
        sending.has_emitted = True
        sending.ctx.emit(text.encode(errors="replace").decode())


class Models:
    def __init__(self, limit: str | None, prices: PriceList | None) -> None:
        self._limit, self._prices = limit, Prices(prices)

    async def call_for_agent(self, exchange: Exchange[T]) -> T:
        """As `call`, and keeps the agent on its intent."""
        async with outside_tool():
            return await self.call(exchange, pins=True)

    async def call(self, exchange: Exchange[T], *, pins: bool = False) -> T:
        (ctx, _, names), request = scope(), exchange.request
        call = await names.models.begin(request)
        try:
            if not call.is_retry:
                news = request.news
                speaker = "tools" if any(said.role == "tool" for said in news) else "user"
                await ctx.turn(speaker, "\n".join(said.content for said in news), loop=call.loop)
            reminder = ctx.pin([], every=0) if pins else []
            response = await self._step(
                call, exchange, reminder[0]["content"] if reminder else None
            )
        except BaseException:
            names.models.fail(call)
            raise
        answer = exchange.read(response)
        names.models.finish(call, answer)
        await ctx.turn("model", answer.said.turn, loop=call.loop)
        if pins:
            await ctx.drift.observe(answer.said.content)
        return response

    async def _step(self, call: ModelCall, exchange: Exchange[T], reminder: str | None) -> T:
        (ctx, attempt, _), request = scope(), exchange.request
        expected, spans = _expected_usage(call, request), Spans(attempt)

        async def send(_digest: str) -> T:
            token = _sending.set(sending := _Sending(ctx))
            try:
                with spans.model_call(request) as traced:
                    try:
                        response = await exchange.send(reminder)
                    except Exception as error:
                        if paid := exchange.answer_in(error):
                            traced.answered(paid, *self._count(ctx, request, paid, expected))
                        raise
                    answer = exchange.read(response)
                    traced.answered(answer, *self._count(ctx, request, answer, expected))
                if not sending.has_emitted:
                    emit_text(answer.said.text)
            except Exception as error:
                if self._limit and getattr(error, "status_code", None) == 429:
                    pause_limits(attempt, Retry(_retry_after(error), self._limit))
                raise
            finally:
                _sending.reset(token)
            return response

        name, reserve = f"model {call.number}", self._reservation(attempt, request, expected)
        return await ctx.step(
            name, send, call.digest, returns=exchange.returns, limit=self._limit, reserve=reserve
        )

    def _reservation(self, attempt: Attempt, request: Request, expected: Usage) -> dict[str, float]:
        reserve: dict[str, float] = {"tokens": expected.total}
        limits = attempt.services.settings.limits
        if self._limit and (window := find_limit(limits, self._limit).tokens):
            reserve["tokens"] = min(expected.total, window.count)  # it is only an estimate
        if attempt.guard.limits.max_cost is not None or tenant_budget(attempt):
            cost = self._prices.cost(expected, request.url, request.model)
            if cost is None:
                raise self._prices.unknown(request.model)
            reserve["cost"] = cost
        return reserve

    def _count(
        self, ctx: Context, request: Request, answer: Answer, expected: Usage
    ) -> tuple[Usage, float | None]:
        """Runs inside the step, once for each call that was paid for."""
        usage = answer.usage
        if not usage.total:  # the provider did not say
            usage = Usage(expected.input, estimate_tokens([answer.said]))
        cost = self._prices.cost(usage, request.url, answer.model, request.model)
        ctx.spend(tokens=usage.total, cost=cost or 0.0)
        return usage, cost


def _expected_usage(call: ModelCall, request: Request) -> Usage:
    """The provider's count for the previous call is a better guide than the text's length."""
    before = call.parent.answer.usage if call.parent and call.parent.answer else Usage()
    whole = estimate_tokens(request.messages, request.tools)
    grown = before.total + estimate_tokens(request.news)
    return Usage(max(whole, grown), request.max_tokens or max(ASSUMED_OUTPUT, before.output))


def _retry_after(error: Exception) -> float:
    """The seconds that the provider asked for, from the SDK's error or one that wraps it."""
    for each in (error, error.__cause__):
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            holder: Any = getattr(each, "response", each)
            return min(max(0.0, float(holder.headers["retry-after"])), LONGEST_PAUSE)
    return 1.0
