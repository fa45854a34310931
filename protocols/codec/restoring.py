"""Decode JSON as an annotation, and apply its type notes.

The notes of a message come from its sender, so they only choose among the classes that the
annotation allows. They never cause an import, and never skip validation.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from importlib import import_module
from inspect import isabstract
from types import GenericAlias
from typing import Any, NamedTuple, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from .assembly import ReadPart, assemble
from .json_reading import json_reader, read_node
from .notes import Note, name_of
from .records import (
    class_of,
    is_model,
    is_pydantic,
    is_record,
    is_text_class,
    item_type,
    members,
    parts,
)

_CONTAINERS = (list, tuple, set, frozenset, deque, dict, defaultdict, OrderedDict, Counter)
_SCALARS = (str, int, float, bool, bytes, bytearray, datetime, date, time, timedelta, Decimal, UUID)
STANDARD: dict[str, Any] = {name_of(cls): cls for cls in (*_CONTAINERS, *_SCALARS)}


class Scope(NamedTuple):
    """Where a value sits, which decides what its note may do."""

    stored: bool = False
    """The note is from the ledger, so it is trusted."""
    holder: Any = None
    """The class of the enclosing record. The sender used that class too."""
    sender_module: str = ""
    """The sender's name for the holder's module, which may be `__main__`."""

    @property
    def is_exact(self) -> bool:
        """Whether both sides use one annotation. A publisher does not know the handler's."""
        return self.stored or self.holder is not None

    def inside(self, cls: type, name: str) -> "Scope":
        return Scope(self.stored, cls, name.partition(":")[0])


def restore(annotation: Any, data: bytes, note: Note | None, scope: Scope) -> Any:
    if note is None:
        return json_reader(annotation)(data)
    if _is_declared_list(annotation, note):
        return json_reader(annotation)(data)
    if not note.cls or _is_declared_record(annotation, note):
        value = json_reader(annotation)(data)
    else:
        value = build(annotation, msgspec.json.decode(data), note, scope)
    return _with_details(value, note)


def build(annotation: Any, node: Any, note: Note, scope: Scope) -> Any:
    """Decode `node` as the class in its note, if `annotation` allows that class."""
    if _is_declared_record(annotation, note):
        return read_part(annotation, node, scope)
    choices = find_class(annotation, note.cls, scope) if note.cls else []
    if not choices:
        return read_part(annotation, node, scope)
    if len(choices) > 1:  # such as list[A] | list[B]
        choices.sort(key=lambda choice: -_fit(choice[0], node, note, scope))
    for member, cls in choices[:-1]:
        with suppress(ValueError):
            return build_as(annotation, member, cls, node, note, scope)
    return build_as(annotation, *choices[-1], node, note, scope)


def _is_declared_record(annotation: Any, note: Note) -> bool:
    """The usual case, in which the note changes nothing about decoding."""
    return is_record(annotation) and not note.by_field and note.cls == name_of(annotation)


def _is_declared_list(annotation: Any, note: Note) -> bool:
    """The same for a list, whose notes only name the record class that `annotation` declares."""
    if not note.items or get_origin(annotation) is not list or note.cls != "builtins:list":
        return False
    first = note.items[0]
    if first is None or first != Note(cls=first.cls):
        return False
    is_declared = _is_declared_record(item_type(annotation, 0), first)
    return is_declared and note.items.count(first) == len(note.items)


def build_as(annotation: Any, member: Any, cls: Any, node: Any, note: Note, scope: Scope) -> Any:
    if is_record(cls):
        if not note.by_field:
            return read_node(member, node)
        scope = scope.inside(cls, note.cls)
    elif not issubclass(cls, _CONTAINERS):
        if note.utf8 and cls in (bytes, bytearray):
            return cls(msgspec.convert(node, str).encode())
        if issubclass(cls, str | int | float) and cls not in _SCALARS and not issubclass(cls, Enum):
            return cls(node)
        # Reading a lone member as its annotation keeps limits such as `max_length`.
        return read_node(annotation if members(annotation) == [cls] else cls, node)
    if note.keys:
        member = _with_key_class(member, cls, note.keys, scope)
    special: dict[Any, ReadPart] = {
        place: partial(build, note=each, scope=scope)
        for place, each in _inner(note, node)
        if each.cls
    }
    read = partial(read_part, scope=scope)
    validated = not (note.unvalidated and scope.stored)
    value = assemble(annotation, member, cls, node, read, special, validated=validated)
    if cls is defaultdict:
        value.default_factory = STANDARD.get(note.factory)
    return value


def read_part(annotation: Any, node: Any, scope: Scope) -> Any:
    try:
        return read_node(annotation, node)
    except ValueError:
        if is_pydantic(scope.holder):  # its validators may know this form, or else will refuse it
            return node
        raise


def find_class(annotation: Any, name: str, scope: Scope) -> list[tuple[Any, Any]]:
    """Return each member of `annotation` that allows the named class, paired with that class."""
    declared = members(annotation)
    if cls := STANDARD.get(name):
        allowing = [member for member in declared if _allows(member, cls, scope.is_exact)]
        if not allowing and cls is tuple:
            return find_class(annotation, name_of(list), scope)
        return [(cls if member is Any else member, cls) for member in allowing]
    found = [(member, class_of(member)) for member in declared if is_named(class_of(member), name)]
    if not found:
        bases = [cls for cls in map(class_of, declared) if scope.is_exact or is_record(cls)]
        loaded = _loaded(name, scope) if scope.is_exact else None
        if loaded and any(base is Any or _is_subclass(loaded, base) for base in bases):
            return [(loaded, loaded)]
        if scope.stored and loaded is None and Any in bases:
            raise ValueError(f"its class {name} is not found")
        subclasses = (cls for base in filter(is_record, bases) for cls in _subclasses(base))
        found = [(cls, cls) for cls in subclasses if is_named(cls, name)]
    return sorted(found, key=lambda pair: name_of(pair[1]) != name)[:1]


def is_named(cls: Any, name: str) -> bool:
    """Ignore the module, whose name depends on how a program was started, and type arguments."""
    wanted = name.partition(":")[2].partition("[")[0]
    return isinstance(cls, type) and cls.__qualname__.partition("[")[0] == wanted


def _allows(member: Any, cls: type, is_exact: bool) -> bool:
    base = class_of(member)
    if base is Any:
        return is_exact
    may_differ = is_exact or cls in _CONTAINERS or isabstract(base)
    return base is cls or (may_differ and _is_subclass(cls, base))


def _is_subclass(cls: type, base: Any) -> bool:
    try:
        return issubclass(cls, base)
    except TypeError:  # `base` is a Literal or a Protocol, say
        return False


def _loaded(name: str, scope: Scope) -> Any:
    """Find a class by its name alone. A message may name only those of the holder's package."""
    module, _, qualname = name.partition("[")[0].partition(":")
    found: Any = None
    if scope.stored and "<locals>" in qualname:
        found = next((each for each in _subclasses(object) if name_of(each) == name), None)
    else:
        if scope.holder and module == scope.sender_module:
            module = scope.holder.__module__
        with suppress(ImportError):
            found = import_module(module) if scope.stored else sys.modules.get(module)
        for step in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(step)
    if is_text_class(found):
        return found
    built_on = (Enum, *_CONTAINERS, str, int, float) if scope.stored else (Enum, tuple)
    if not (is_record(found) or _is_subclass(found, built_on)):
        return None
    package = found.__module__.partition(".")[0]
    allowed = scope.stored or issubclass(found, Enum)
    return found if allowed or package == scope.holder.__module__.partition(".")[0] else None


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for cls in reversed(direct):  # the newest definition first
        yield cls
        yield from _subclasses(cls)


def _inner(note: Note, node: Any) -> list[tuple[Any, Note]]:
    """Pair the notes of the parts with their field names, keys or indexes."""
    places = sorted(node) if note.items and isinstance(node, dict) else range(len(note.items))
    pairs = [*note.fields.items(), *zip(places, note.items, strict=False)]
    return [(place, each) for place, each in pairs if each]


def _fit(member: Any, node: Any, note: Note, scope: Scope) -> int:
    """Count the noted classes inside a container that its annotation allows."""
    key_type = next(iter(get_args(member)), Any)
    count = len(find_class(key_type, note.keys, scope)) if note.keys else 0
    for place, each in _inner(note, node) if note.items else ():
        with suppress(LookupError, TypeError):
            found = find_class(item_type(member, place), each.cls, scope) if each.cls else []
            count += max((1 + _fit(kind, node[place], each, scope) for kind, _ in found), default=0)
    return count


def _with_key_class(member: Any, cls: Any, name: str, scope: Scope) -> Any:
    key, *others = get_args(member) or (Any, Any)
    if not (found := find_class(key, name, scope)):
        return member
    return GenericAlias(dict if issubclass(cls, dict) else set, (found[0][0], *others))


def _with_details(value: Any, note: Note) -> Any:
    """Restore time zones and unset fields, which the decoders cannot be told about."""
    if note.zone and isinstance(value, datetime | time):
        return _in_zone(value, note.zone)
    if not (note.unset or note.fields or note.items):
        return value
    if note.items and isinstance(value, list | tuple | deque) and len(value) == len(note.items):
        pairs = zip(value, note.items, strict=True)
        items = [_with_details(item, each) if each else item for item, each in pairs]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    elif isinstance(value, dict) and len(value) == len(note.items):
        for key, each in zip(sorted(value, key=json_key), note.items, strict=True):
            if each:
                value[key] = _with_details(value[key], each)
    elif is_record(type(value)) and (not note.cls or is_named(type(value), note.cls)):
        for name, part in parts(value) or ():
            if name in note.fields and (new := _with_details(part, note.fields[name])) is not part:
                _set_field(value, name, new)
        if is_model(type(value)):
            value.__pydantic_fields_set__.difference_update(note.unset)
    return value


def json_key(key: object) -> str:
    """Return a dict's key as JSON spells it."""
    if type(key) is str:
        return key
    with suppress(TypeError, ValueError):
        return str(next(iter(msgspec.to_builtins({key: None}, str_keys=True))))
    return str(key)


def _set_field(record: Any, name: str, value: object) -> None:
    if name in (getattr(record, "__pydantic_extra__", None) or ()):
        record.__pydantic_extra__[name] = value
    elif isinstance(record, msgspec.Struct):
        msgspec.structs.force_setattr(record, name, value)
    else:
        object.__setattr__(record, name, value)


def _in_zone(value: datetime | time, name: str) -> datetime | time:
    """Keep the UTC offset if this machine lacks the zone, or gives it another offset then."""
    with suppress(KeyError, ValueError, OSError):
        for fold in (0, 1):
            zoned = value.replace(tzinfo=ZoneInfo(name), fold=fold)
            if zoned.utcoffset() == value.utcoffset():
                return zoned
    return value
