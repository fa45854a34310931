"""Tell from classes alone that a value needs no type notes, which is quicker than decoding it.

A value is evident if every part has exactly the class that its annotation declares, and no code of
the user's runs when it is decoded. For any other value, `describing.py` finds out by trying.
"""

import dataclasses
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, contains
from types import NoneType
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from .records import fields, is_adapter, is_pydantic, is_struct, members

Check = Callable[[Sequence[Any]], bool]
"""Checks many values of one class at once, so that the loops over a long list run in C."""

_SCALARS: frozenset[Any] = frozenset({str, int, float, bool, NoneType})


def is_evident(values: Sequence[Any], annotation: Any) -> bool:
    """Whether each of `values` is evident as `annotation`. They must have a JSON form."""
    try:
        return _fit(annotation, values)
    except (TypeError, NameError, AttributeError):  # an annotation or a field cannot be read
        return False


def is_evident_record(value: Any) -> bool:
    """Whether `value` is a record that is evident as its own class."""
    if not (flat := _flat_form(value.__class__)):
        return False
    read, allowed = flat
    try:
        if all(map(contains, allowed, map(type, read(value)))):
            return True
    except AttributeError:
        return False
    return is_evident([value], type(value))


@lru_cache(maxsize=1024)
def _flat_form(cls: Any) -> tuple[Callable[[Any], Any], list[frozenset[Any]]] | None:
    """Return a reader of a record's fields, and the scalar classes that each field allows."""
    try:
        if not (_is_simple_record(cls) and (declared := fields(cls))):
            return None
        allowed = [_SCALARS.intersection(_checks(field.annotation)) for field in declared]
    except (TypeError, NameError):
        return None
    # The first name comes again, so that a record with one field also gives a tuple.
    return attrgetter(*(field.name for field in declared), declared[0].name), allowed


def _fit(annotation: Any, values: Sequence[Any]) -> bool:
    checks, classes = _checks(annotation), set(map(type, values))
    for cls in classes:
        if cls not in checks:
            return False
        of_class = values if len(classes) == 1 else [v for v in values if type(v) is cls]
        if (check := checks[cls]) and not check(of_class):
            return False
    return True


@lru_cache(maxsize=1024)
def _checks(annotation: Any) -> dict[type, Check | None]:
    """Return the classes that are evident under `annotation`, each with a check of its content."""
    if is_adapter(annotation):
        return {}
    choices = members(annotation)
    if choices == [Any]:
        return dict.fromkeys(_SCALARS) | _checks(list) | _checks(dict)
    if all(choice in _SCALARS for choice in choices):
        return dict.fromkeys(choices)
    member, *others = [choice for choice in choices if choice is not NoneType]
    checks = {} if others else _checks_of_member(member)
    return checks | {NoneType: None} if NoneType in choices else checks


def _checks_of_member(member: Any) -> dict[Any, Check | None]:
    origin, arguments = get_origin(member) or member, get_args(member)
    if origin is Literal:
        return dict.fromkeys(_SCALARS.intersection(map(type, arguments)))
    if origin is list:
        return {list: partial(_items_fit, *arguments or (Any,))}
    if origin is dict and arguments[:1] in ((), (str,)):
        return {dict: partial(_entries_fit, arguments[1] if arguments else Any)}
    if member is datetime:
        return {datetime: lambda values: all(v.tzinfo is None or v.tzinfo is UTC for v in values)}
    if member in (date, UUID, Decimal):
        return {member: None}
    if isinstance(member, type) and issubclass(member, Enum):
        return {member: None} if all(type(each.value) in (str, int) for each in member) else {}
    return {member: partial(_fields_fit, member)} if _is_simple_record(member) else {}


def _is_simple_record(cls: Any) -> bool:
    if not isinstance(cls, type) or is_pydantic(cls) or hasattr(cls, "__post_init__"):
        return False
    if dataclasses.is_dataclass(cls):
        return not any(field.name.startswith("_") for field in dataclasses.fields(cls))
    return is_struct(cls)


def _items_fit(annotation: Any, lists: Sequence[Any]) -> bool:
    return _fit(annotation, list(chain.from_iterable(lists)))


def _entries_fit(annotation: Any, dicts: Sequence[Any]) -> bool:
    values = list(chain.from_iterable(map(dict.values, dicts)))
    return _items_fit(str, dicts) and _fit(annotation, values)


def _fields_fit(cls: type, records: Sequence[Any]) -> bool:
    return all(_fit(f.annotation, list(map(attrgetter(f.name), records))) for f in fields(cls))
