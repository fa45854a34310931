"""Storing an exception that a handler caught, so that a replay can take the same branch."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import msgspec

from fiamme.agents.errors import Reject, Retry
from fiamme.protocols.text import printable

from .order import Place

LARGEST_VALUE = 16 * 1024
MOST_CAUSES = 5


class StandIn:
    """In place of an exception's attribute that was not stored, such as an HTTP response."""

    def __init__(self, numbers: dict[str, int]) -> None:
        vars(self).update(numbers)


class Failure(msgspec.Struct):
    module: str
    name: str
    args: list[Any]
    attributes: dict[str, Any]
    act: tuple[str, str]
    """The first act that the handler began after catching it."""
    times: int
    """How often the operation had failed by then."""
    cancelled_after: float | None = None
    """Set if the handler cancelled the operation, as `asyncio.timeout` does."""
    whole: bool = False
    """`rebuild` gives an exception with the same text and attributes."""
    delayed: bool = False
    """It was slow to reach the handler, so a timeout may have come first."""
    stand_ins: dict[str, dict[str, int]] = {}
    """The whole numbers of its other attributes, such as a status. Text might hold a secret."""
    cause: "Failure | None" = None
    places: list[Place] = []
    """Of each time, unless the operation was inside another."""
    earlier: list["Failure"] = []
    """The other ways in which it had failed, each up to its `times`."""

    @classmethod
    def of(
        cls, error: BaseException, act: tuple[str, str], times: int, causes: int = MOST_CAUSES
    ) -> "Failure":
        kind, args = type(error), list(error.args)
        if isinstance(error, OSError) and error.filename:
            args.append(error.filename)
        attributes = {name: value for name, value in vars(error).items() if _is_plain(value)}
        plain_args = args if _is_plain(args) else [printable(repr(error))]
        failure = cls(kind.__module__, kind.__qualname__, plain_args, attributes, act, times)
        for name in vars(error).keys() - attributes.keys():
            if numbers := _numbers_of(vars(error)[name]):
                failure.stand_ins[name] = numbers
        if error.__cause__ and causes:
            failure.cause = cls.of(error.__cause__, act, times, causes - 1)
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if has_slots or (error.__cause__ and not (failure.cause and failure.cause.whole)):
            return failure
        with contextlib.suppress(Exception):
            copy = failure.rebuild()
            failure.whole = (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))
        return failure

    def of_try(self, failed_before: int) -> "Failure":
        return next((each for each in self.earlier if failed_before < each.times), self)

    def rebuild(self) -> BaseException | None:
        """Imports nothing and calls no `__init__`. None if that cannot make the exception."""
        for kind in _subclasses(BaseException):
            if (kind.__module__, kind.__qualname__) == (self.module, self.name):
                with contextlib.suppress(Exception):
                    error = kind.__new__(kind, *self.args)
                    error.args = error.args or tuple(self.args)
                    stand_ins = {name: StandIn(found) for name, found in self.stand_ins.items()}
                    vars(error).update(stand_ins | self.attributes)
                    error.__cause__ = self.cause.rebuild() if self.cause else None
                    return error
        return None


def raises_again(final: BaseException, caught: BaseException) -> bool:
    """Whether the handler chose to end with `final` because of `caught`."""
    if final is caught:
        return True
    if isinstance(final, BaseExceptionGroup):
        return any(raises_again(member, caught) for member in final.exceptions)
    if final.__cause__:
        return raises_again(final.__cause__, caught)
    # An error from deeper in the `except` block is a mishap, not the handler's choice.
    frames = [frame for frame, _ in traceback.walk_tb(final.__traceback__)]
    context = final.__context__
    if context is None or not frames:
        return False
    catching = (frame for frame, _ in traceback.walk_tb(context.__traceback__))
    chosen = isinstance(final, Retry | Reject) or frames[-1] in catching
    return chosen and raises_again(context, caught)


def _numbers_of(value: object) -> dict[str, int]:
    found = inspect.getmembers_static(value, lambda n: isinstance(n, int) and abs(n) < 2**63)
    return {name: int(n) for name, n in found if not name.startswith("_")}


def _is_plain(value: object) -> bool:
    try:
        data = msgspec.json.encode(value)
        return len(data) <= LARGEST_VALUE and repr(msgspec.json.decode(data)) == repr(value)
    except Exception:
        return False


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    """The newest first, since a reloaded module leaves its old classes behind."""
    for subclass in reversed(kind.__subclasses__()):
        yield from _subclasses(subclass)
    yield kind
