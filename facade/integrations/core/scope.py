"""What the adapters remember during one attempt."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fiamme.agents.attempt.attempt import Attempt, current_attempt
from fiamme.agents.attempt.operations import inside
from fiamme.agents.context.context import Context
from fiamme.agents.context.current import current_context
from fiamme.protocols.text import printable
from fiamme.protocols.wire.fingerprints import fingerprint

from .chat import ToolCall
from .numbering import Numbering


class Names:
    """Names for steps and effects that stay the same from attempt to attempt."""

    def __init__(self, models: Numbering) -> None:
        self.models = models
        self.failed_askers: set[int | None] = set()
        """The model calls of which a tool has raised, so that the framework cancels the others."""
        self._uses: Counter[str] = Counter()
        self._failed: set[tuple[str, int]] = set()

    def of_tool(self, call: ToolCall) -> str:
        """The model call that asked for the tool tells apart ids that a provider uses twice."""
        asker = self.asker_of(call)
        return _within_operation(_tool_name(call)) if asker is None else _tool_name(call, asker)

    def asker_of(self, call: ToolCall) -> int | None:
        fits = {
            asker.number: (
                call in asker.answer.said.calls,
                not self._uses[_tool_name(call, asker.number)],
            )
            for asker in reversed(self.models.askers(call.id))
            if asker.answer
        }
        return max(fits, key=fits.__getitem__, default=None)

    def of_other(self, name: str) -> str:
        return _within_operation(name)

    @contextmanager
    def using(self, name: str) -> Iterator[str]:
        """Numbers a name that comes again. A use that fails leaves its number to the retry."""
        use = min((n for failed, n in self._failed if failed == name), default=0)
        if use:
            self._failed.remove((name, use))
        else:
            use = self._uses[name] = self._uses[name] + 1
        try:
            yield shortened(name) + (f" #{use}" if use > 1 else "")
        except BaseException:
            self._failed.add((name, use))
            raise


class Scope(NamedTuple):
    ctx: Context
    attempt: Attempt
    names: Names


_names: WeakKeyDictionary[Attempt, Names] = WeakKeyDictionary()


def in_handler() -> bool:
    """Also true in a task that has outlived its handler, so that it cannot act unrecorded."""
    return current_context.get() is not None


def scope() -> Scope:
    ctx, attempt = current_context.get(), current_attempt.get()
    assert ctx and attempt
    if attempt not in _names:
        _names[attempt] = Names(Numbering(attempt.journal))
    return Scope(ctx, attempt, _names[attempt])


def shortened(name: str) -> str:
    """A model chooses these names, so they may be long or unprintable."""
    if len(name) <= 150 and name.isprintable():
        return name
    return f"{printable(name)[:110]} {fingerprint(name.encode(errors='replace'))}"


def _tool_name(call: ToolCall, asker: int | None = None) -> str:
    return f"{call.name} {call.id}" + ("" if asker is None else f" of model {asker}")


def _within_operation(name: str) -> str:
    """A replay skips what a stored step or effect did, so each numbers its own."""
    within = inside.get()
    return f"{name} in {within.name}" if within else name
