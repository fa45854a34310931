"""Trim a chat to a budget of tokens."""

import inspect
import math
import re
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any, overload

from fiamme.protocols.errors import UsageError

from .chat import contents, exchanges, is_pin, is_system

Count = Callable[[str], int]
Summarize = Callable[[list[Any]], str]
AsyncSummarize = Callable[[list[Any]], Awaitable[str]]

MEDIA_TOKENS = 1000
SUMMARY_MARK = "[Summary of earlier turns]\n"
_FRAMING_TOKENS = 4
_PROSE = re.compile(r"[A-Za-z\s]+", re.ASCII)


def estimate_tokens(text: str) -> int:
    """Estimate one message's tokens without a tokeniser. The estimate tends to be high."""
    rest = _PROSE.sub("", text)
    symbols = len(rest.encode("ascii", "ignore"))
    other_bytes = len(rest.encode(errors="replace")) - symbols
    prose = len(text) - len(rest)
    return _FRAMING_TOKENS + math.ceil(prose / 4 + symbols * 0.75 + other_bytes * 0.4)


@overload
def fit(
    messages: Iterable[Any],
    max_tokens: int,
    *,
    count: Count | None = None,
    summarize: Summarize | None = None,
) -> list[Any]: ...
@overload
def fit(
    messages: Iterable[Any],
    max_tokens: int,
    *,
    count: Count | None = None,
    summarize: AsyncSummarize,
) -> Awaitable[list[Any]]: ...
def fit(
    messages: Iterable[Any],
    max_tokens: int,
    *,
    count: Count | None = None,
    summarize: Summarize | AsyncSummarize | None = None,
) -> list[Any] | Awaitable[list[Any]]:
    """Keep the system prompt, the pin, and as many of the newest turns as `max_tokens` allows.

    `summarize` gets the dropped messages and returns the text that replaces them. If it is
    async, await the result.
    """
    cut = _Cut(list(messages), max_tokens, count or estimate_tokens, summarize is not None)
    if summarize is None:
        return cut.kept
    if inspect.iscoroutinefunction(summarize):
        return _summarized(cut, lambda: summarize(cut.dropped))
    if not cut.has_room_for_summary:
        return _AwaitableList(cut.kept)
    summary = summarize(cut.dropped)
    if inspect.isawaitable(summary):
        return _summarized(cut, lambda: summary)
    return cut.with_summary(summary)


async def _summarized(cut: "_Cut", summarize: Callable[[], Awaitable[str]]) -> list[Any]:
    return cut.with_summary(await summarize()) if cut.has_room_for_summary else cut.kept


class _AwaitableList(list[Any]):
    """A list that can also be awaited.

    `fit` returns it when `summarize` was not called, and so may or may not be async.
    """

    def __await__(self) -> Generator[None, None, list[Any]]:
        yield from ()
        return list(self)


class _Cut:
    """Which messages stay, and how many tokens that leaves for a summary of the others."""

    def __init__(self, messages: list[Any], budget: int, count: Count, summary: bool) -> None:
        self._count = count
        runs = exchanges(messages)
        cost = {run: sum(self._tokens(messages[index]) for index in run) for run in runs}
        keep = _essential(messages, runs)
        needed = sum(cost[run] for run in keep)
        if needed > budget:
            raise UsageError(
                f"the system prompt, the pin and the newest turn take {needed} tokens, "
                f"and max_tokens is {budget}: raise it, or shorten them"
            )
        self._room = budget - needed
        reserved = 0
        if summary and sum(cost.values()) > budget:
            reserved = max(self._room // 4, 2 * count(SUMMARY_MARK))
        for run in reversed([run for run in runs if run not in keep]):
            if cost[run] > self._room - reserved:
                break
            keep.add(run)
            self._room -= cost[run]
        self.kept = [messages[index] for run in runs if run in keep for index in run]
        self.dropped = [messages[index] for run in runs if run not in keep for index in run]
        self._gap = next((run.start for run in runs if run not in keep), 0)

    @property
    def has_room_for_summary(self) -> bool:
        return bool(self.dropped) and self._count(SUMMARY_MARK) < self._room

    def with_summary(self, summary: object) -> list[Any]:
        if not isinstance(summary, str):
            raise UsageError(f"summarize returned {type(summary).__name__}: it must return text")
        text = SUMMARY_MARK + summary
        if self._count(text) > self._room:
            ends = range(1, len(text))
            text = text[: bisect_right(ends, self._room, key=lambda end: self._count(text[:end]))]
        if len(text) <= len(SUMMARY_MARK) or self._count(text) > self._room:
            return self.kept
        message = {"role": "user", "content": text}
        return [*self.kept[: self._gap], message, *self.kept[self._gap :]]

    def _tokens(self, message: object) -> int:
        pieces = list(contents(message))
        return self._count("\n".join(filter(None, pieces))) + MEDIA_TOKENS * pieces.count(None)


def _essential(messages: list[Any], runs: list[range]) -> set[range]:
    """The system messages that open the list, the last pin, and the newest turn."""
    pins = [run for run in runs if any(is_pin(messages[index]) for index in run)]
    turns = [
        run
        for run in runs
        if not all(is_pin(messages[index]) or is_system(messages[index]) for index in run)
    ]
    opening = turns[0].start if turns else len(messages)
    prompt = [run for run in runs if run.start < opening and is_system(messages[run.start])]
    return {*prompt, *pins[-1:], *turns[-1:]}
