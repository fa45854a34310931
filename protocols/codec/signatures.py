"""Find the type of a handler's payload, and of a function's result."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from types import NoneType
from typing import Any, Self, TypeVar, get_args, get_origin, get_type_hints

from fiamme.protocols.errors import UsageError

from .json_reading import json_reader
from .records import members
from .results import INFERRED

_CONTEXT_NAMES = ("ctx", "context")


def argument_count(handler: Callable[..., Any]) -> int | None:
    """Return 2 if a handler takes (payload, ctx), 1 if only the payload, and otherwise None.

    A decorator may supply some arguments itself, so the outermost signature counts first.
    """
    outer, *inner = _signatures(handler)
    counts = [count for count in (2, 1) if _accepts(outer, count)]
    for signature in inner:
        counts = [count for count in counts if _accepts(signature, count)] or counts
    if len(counts) == 2 and inner and not _accepts(inner[-1], 2):
        return 2 if any(map(_is_context, inner[-1].parameters.values())) else 1
    return next(iter(counts), None)


def payload_type(handler: Callable[..., Any], nearby: Mapping[str, Any]) -> object:
    """Return the annotation of the payload parameter. The others need not resolve."""
    outer, *_ = _signatures(handler)
    inner = inspect.signature(handler)
    candidates = list(inner.parameters.values())
    if not (_accepts(inner, 2) or _accepts(inner, 1)):
        # A decorator supplies other arguments, which may come before the payload.
        name = next(iter(outer.parameters), None)
        candidates = [each for each in candidates if not _is_context(each)]
        candidates.sort(key=lambda each: (each.name != name, not _decodes(each, handler, nearby)))
    try:
        return _resolve(candidates[0].annotation, handler, nearby) if candidates else Any
    except NameError as error:
        raise UsageError(
            f"cannot tell the payload type of {handler.__name__} ({error}); "
            "define or import the type above the handler"
        ) from None


def result_type(function: Callable[..., Any], returns: object) -> object:
    """Return `returns`, or else the part of the function's annotation that can be stored."""
    if returns is not None:
        return returns
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, type):
        return function
    try:
        written = inspect.signature(function).return_annotation
    except (TypeError, ValueError):  # a built-in with no signature
        return Any
    try:
        annotation = _resolve(written, function, _closure(function))
    except Exception:  # such as a name that is imported only for type checkers
        return INFERRED
    if get_origin(annotation) in (Awaitable, Coroutine):
        annotation = get_args(annotation)[-1]
    if isinstance(annotation, TypeVar) or annotation is Self:
        return INFERRED
    if _has_json_form(annotation):
        return annotation
    # Model SDKs annotate their calls as `Response | Stream`.
    storable = list(filter(_has_json_form, members(annotation)))
    return annotation if storable in ([], [NoneType]) else reduce(or_, storable)


def _signatures(function: Any) -> Iterator[inspect.Signature]:
    """Yield the signature of a function, and then of each one that it wraps."""
    yield inspect.signature(function, follow_wrapped=False)
    if inspect.unwrap(function) is not function:
        yield inspect.signature(function)


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _is_context(parameter: inspect.Parameter) -> bool:
    written = getattr(parameter.annotation, "__name__", parameter.annotation)
    return parameter.name in _CONTEXT_NAMES or written in ("Context", "fiamme.Context")


def _decodes(parameter: inspect.Parameter, function: object, nearby: Mapping[str, Any]) -> bool:
    with suppress(NameError):
        annotation = _resolve(parameter.annotation, function, nearby)
        return annotation is not Any and _has_json_form(annotation)
    return False


def _has_json_form(annotation: object) -> bool:
    try:
        json_reader(annotation)
    except UsageError:
        return False
    return True


def _closure(function: Any) -> dict[str, Any]:
    """Return the local names that a nested function uses, among which may be its result's class."""
    inner, names = inspect.unwrap(function), {}
    for name, cell in zip(
        getattr(getattr(inner, "__code__", None), "co_freevars", ()),
        getattr(inner, "__closure__", None) or (),
        strict=False,
    ):
        with suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    return names


def _resolve(annotation: object, function: object, nearby: Mapping[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    inner = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
    module = inspect.getmodule(inner)
    names = getattr(inner, "__globals__", vars(module) if module else {})
    return get_type_hints(holder, names, dict(nearby), include_extras=True)["value"]
