"""A tool call as an effect or a step, and its approval as a wait."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from fiamme.agents.context.effects import Effect
from fiamme.agents.context.permit import Permit
from fiamme.agents.errors import Retry
from fiamme.bus.telemetry.tracing import is_failure, no_failures
from fiamme.protocols.codec.results import INFERRED
from fiamme.protocols.codec.signatures import result_type
from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import printable

from .chat import ToolCall
from .delegation import ToolRun, outside_tool
from .scope import scope, shortened
from .spans import Spans

DENIED = "A person refused this tool call, so it was not run."
UNRECORDED = "The tool ran, but its result was not recorded."
"""For an effect that was in doubt, and that a person has confirmed."""
_CURE = "if the tool is safe to repeat, list it in read_only= or idempotent="
Run = Callable[[], Awaitable[Any]]


class Tools:
    def __init__(self, read_only: Iterable[str], idempotent: Iterable[str]) -> None:
        self._read_only = tool_names("read_only", read_only)
        self._idempotent = tool_names("idempotent", idempotent)

    def may_repeat(self, name: str) -> bool:
        return name in self._read_only or name in self._idempotent

    async def call(
        self, call: ToolCall, run: Run, not_done_on: tuple[type[BaseException], ...] = ()
    ) -> Any:
        ctx, attempt, names = scope()
        spans, not_done_on = Spans(attempt), (*not_done_on, Retry)
        asker = names.asker_of(call)

        async def traced() -> Any:
            try:
                with spans.tool_call(call):
                    return await run()
            except Exception as error:
                if isinstance(error, Retry) or is_failure(error):
                    names.failed_askers.add(asker)
                raise

        def is_beside_failure() -> bool:
            return asker in names.failed_askers

        def must_finish() -> bool:
            """Cutting an effect short for another tool's failure would put it in doubt."""
            is_free = call.name in self._read_only or attempt.interruption
            if is_free or not tool.is_beside_failure():
                return False
            attempt.replay.has_delayed_failure = True
            return True

        async def record(name: str, function: Run) -> Any:
            async def with_arguments(_: object) -> Any:
                return await function()

            if call.name in self._read_only:
                return await ctx.step(name, with_arguments, call.arguments, returns=INFERRED)
            rules = call.name in self._idempotent, not_done_on, result_type(function, INFERRED)
            permit = Permit(attempt, None, None)
            return await Effect(
                attempt, name, None, function, (), None, *rules, permit, _CURE
            ).perform()

        async with outside_tool():
            with names.using(names.of_tool(call)) as name, no_failures(not_done_on):
                tool = ToolRun(traced, is_beside_failure, must_finish)
                return await tool.through(partial(record, name))


async def approved(call: ToolCall) -> bool:
    """Wait for a person's yes or no."""
    ctx, _, names = scope()
    async with outside_tool():
        message = ctx.effect_key(shortened(names.of_tool(call)))[:16]
        key, ask = (
            f"{message}-{printable(call.id)[:64]}",
            {"tool": call.name, "arguments": call.arguments},
        )
        return bool(await ctx.wait("approval", key, ask=ask, returns=bool))


def tool_names(option: str, given: Iterable[str]) -> frozenset[str]:
    names = [None] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f'{option}= takes a list of tool names, such as {option}=["search"]')
    return frozenset(map(str, names))
