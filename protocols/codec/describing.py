"""Find out what a value loses as JSON, by decoding it again, and write that down as type notes."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from itertools import starmap
from typing import Any, TypeVar, Union
from zoneinfo import ZoneInfo

import msgspec

from .canonical import canonical
from .content import JSON
from .evident import is_evident
from .json_reading import read_node
from .json_writing import refusal, write_json
from .notes import EMPTY, Note, name_of
from .records import (
    class_of,
    field_names,
    fields,
    fields_of,
    is_model,
    is_pydantic,
    is_record,
    item_type,
    json_place,
    members,
    parts,
)
from .restoring import STANDARD, Scope, build_as, find_class, json_key

Path = list[object]

_PLAIN = frozenset({str, int, float, bool, type(None)})
_FAILED = object()


class Describer:
    """Describes one value. `node` is always the parsed JSON of the part at hand."""

    def __init__(self) -> None:
        self.added_fields = False
        """Fields were added to the parsed JSON, so it must be encoded again."""

    def describe(self, value: Any, node: Any, annotation: Any, scope: Scope, path: Path) -> Note:
        if annotation is Any:
            if type(value) in _PLAIN:
                return EMPTY
        elif is_evident([value], annotation):
            return EMPTY
        elif is_same(value, _attempt(read_node, annotation, node)):
            return details(value)
        cls, name = type(value), name_of(type(value))
        found = [(cls, cls)]  # a publisher does not know the handler's annotation
        if not scope.is_exact and _is_flat(value) and _reads_back_flat(value, node):
            return Note(cls=name, unset=_unset(value))
        if scope.is_exact:
            allowed = _attempt(find_class, annotation, name, scope, otherwise=[])
            # The handler may fill a type variable with this class, as in `Page[Item]`.
            if not allowed and (scope.stored or not isinstance(annotation, TypeVar)):
                return details(value)
            found = allowed or found
        member, cls = found[0]

        def rebuilt(note: Note) -> Any:
            return _attempt(build_as, annotation, member, cls, node, note, scope)

        if is_record(cls):
            if is_pydantic(scope.holder) or scope.stored:
                self._add_subclass_fields(value, node, annotation, path)
            return self._record(value, node, member, rebuilt, scope, path)
        if isinstance(value, set | frozenset) and _holds_records(value):
            listed = _attempt(_in_json_order, value, node, otherwise=[])
            return Note(cls=name, items=self._container(listed, node, [member], scope, path).items)
        if isinstance(value, set | frozenset):  # a handler's annotation says if it wants a set
            return Note(cls=name, keys=_common_class(value)) if scope.is_exact else EMPTY
        if not isinstance(value, dict | list | tuple | deque):
            utf8 = isinstance(value, bytes | bytearray) and str(node).encode() == value
            note = Note(cls=name, zone=details(value).zone, utf8=utf8)
            return note if is_same(value, rebuilt(note)) else details(value)
        note = self._container(value, node, [member for member, _ in found], scope, path)
        if cls not in STANDARD.values() and rebuilt(note) is _FAILED:
            note.cls = name_of(type(node))  # a subclass that cannot be built from its items
        is_plain = annotation is Any and cls in (dict, list) and note == Note(cls=name)
        return EMPTY if is_plain else note

    def _container(
        self, value: Any, node: Any, choices: list[Any], scope: Scope, path: Path
    ) -> Note:
        """`choices` are the members of the annotation that allow the container's class."""

        def describe(place: Any, part: Any) -> Note:
            kinds = [_attempt(item_type, member, place, otherwise=Any) for member in choices]
            kind = kinds[0] if len(kinds) == 1 else Union[tuple(kinds)]  # noqa: UP007
            return self.describe(part, node[place], kind, scope, [*path, place])

        note = Note(cls=name_of(type(value)))
        if isinstance(value, dict):
            note.keys = _common_class(value)
            if isinstance(value, defaultdict) and value.default_factory in STANDARD.values():
                note.factory = name_of(value.default_factory)  # type: ignore[arg-type]
            by_key = {json_key(key): part for key, part in value.items()}
            if len(by_key) < len(value):
                raise refusal(path, "has keys that are the same as text, such as 1 and '1'")
            if isinstance(node, dict) and by_key.keys() == node.keys():
                note.items = _listed(describe(key, by_key[key]) for key in sorted(node))
        elif isinstance(node, list) and len(node) == len(value):
            first = type(next(iter(value), None))
            if not scope.is_exact and is_record(first) and is_evident(value, first):
                note.items = [Note(cls=name_of(first))] * len(value)
            else:
                note.items = _listed(starmap(describe, enumerate(value)))
        return note

    def _record(
        self,
        value: Any,
        node: Any,
        member: Any,
        rebuilt: Callable[[Note], Any],
        scope: Scope,
        path: Path,
    ) -> Note:
        cls, name = class_of(member), name_of(type(value))
        whole = msgspec.structs.replace(details(value), cls=name)
        as_whole = rebuilt(whole)
        if is_same(value, as_whole):
            return whole
        split = Note(cls=name, by_field=True, unset=whole.unset)
        for field, part, child, kind in _attempt(_paired, value, node, member, otherwise=()):
            each = self.describe(part, child, kind, scope.inside(cls, name), [*path, field])
            if each != EMPTY:
                split.fields[field] = each
        as_split = rebuilt(split)
        if scope.stored and is_model(cls) and not is_same(value, as_split):
            # SDKs build their responses without validation, so these may not pass it.
            unvalidated = msgspec.structs.replace(split, unvalidated=True)
            if is_same(value, rebuilt(unvalidated)):
                return unvalidated
        # A record that its own class cannot decode is left for the receiver to refuse.
        results = [
            (n, got) for n, got in ((split, as_split), (whole, as_whole)) if got is not _FAILED
        ]
        changes = [next(differences(value, got, path, coerce=True), None) for _, got in results]
        if None in changes:
            return results[changes.index(None)][0]
        if changes and not scope.is_exact:
            raise refusal(
                changes[0] or path,
                f"would arrive changed, since {cls.__name__} does not read back what it writes; "
                "fix its validator or serializer, or send a dict",
            )
        return whole

    def _add_subclass_fields(self, value: Any, node: Any, annotation: Any, path: Path) -> None:
        """Pydantic writes only the fields of the declared class, so add those of a subclass."""
        bases = [cls for cls in map(class_of, members(annotation)) if is_record(cls)]
        bases = [base for base in bases if isinstance(value, base)]
        if not (bases and isinstance(node, dict)) or type(value) in bases:
            return
        declared = {
            key for base in bases for field in fields(base) for key in (field.key, field.name)
        }
        what = str(refusal(path, "")).strip()
        for key, child in msgspec.json.decode(write_json(value, what)).items():
            if key not in node and key not in declared:
                node[key], self.added_fields = child, True


def details(value: Any) -> Note:
    """Note only the time zones and the unset fields, which no decoder restores."""
    if type(value) in _PLAIN:
        return EMPTY
    if isinstance(value, datetime | time):
        zone = value.tzinfo
        return Note(zone=zone.key or "") if isinstance(zone, ZoneInfo) else EMPTY
    if isinstance(value, list | tuple | deque):
        return Note(items=_listed(map(details, value)))
    if isinstance(value, dict):
        return Note(items=_listed(details(value[key]) for key in sorted(value, key=json_key)))
    note = Note()
    if not isinstance(value, set | frozenset):
        for name, part in parts(value) or ():
            if type(part) not in _PLAIN and (each := details(part)) != EMPTY:
                note.fields[name] = each
    note.unset = _unset(value)
    return note


def _unset(value: Any) -> list[str]:
    if not is_model(type(value)):
        return []
    given = value.model_fields_set
    return [name for name in field_names(value.__class__) or () if name not in given]


def _is_flat(value: Any) -> bool:
    """Whether `value` is a record of only text, numbers and None, as most payloads are."""
    return is_record(type(value)) and _PLAIN.issuperset(map(type, _values(value)))


def _reads_back_flat(value: Any, node: Any) -> bool:
    """A quicker `is_same`, for a flat record and its own JSON."""
    got = _attempt(read_node, type(value), node)
    if type(got) is not type(value) or not _is_flat(got) or _values(got) != _values(value):
        return False
    return not is_model(type(value)) or value.model_fields_set <= got.model_fields_set


def _values(record: Any) -> Sequence[Any]:
    if isinstance(record, msgspec.Struct):
        return msgspec.structs.astuple(record)
    return [part for _, part in parts(record) or ()]


def is_same(sent: Any, got: Any) -> bool:
    return next(differences(sent, got, []), None) is None


def differences(
    sent: Any, got: Any, path: Path, *, coerce: bool = False, hidden: bool = False
) -> Iterator[Path]:
    """Yield the places where `got` differs from `sent`, in class or in value.

    With `coerce`, a part may take the type that its field declares, as a tuple becomes a list.
    With `hidden`, a model's private attributes and excluded fields count too.
    """
    if sent is got:
        return
    kind = type(sent)
    if kind is not type(got) and not _is_same_kind(sent, got):
        if not coerce or sent is None or got is None:
            yield path
        return
    if isinstance(sent, set | frozenset):
        is_compared = not coerce or _holds_records(sent)
        if is_compared and (sent != got or set(map(type, sent)) != set(map(type, got))):
            yield path
    elif (held := parts(list(sent) if kind is deque else sent)) is not None:
        mine, theirs = dict(held), dict(parts(list(got) if kind is deque else got) or ())
        if hidden and is_model(kind):
            mine, theirs = (dict(each) | (each.__pydantic_private__ or {}) for each in (sent, got))
        elif (
            not coerce
            and is_model(kind)
            and sent.model_fields_set & mine.keys() - got.model_fields_set
        ):
            yield path  # a field was not read, and its default hides that
        if coerce and isinstance(sent, dict):
            mine, theirs = ({json_key(k): v for k, v in each.items()} for each in (mine, theirs))
        if mine.keys() != theirs.keys() or set(map(type, mine)) != set(map(type, theirs)):
            yield path
            return
        if kind is defaultdict and not coerce and sent.default_factory is not got.default_factory:
            yield path
        for key, part in mine.items():
            other = theirs[key]
            if not (type(part) in _PLAIN and type(part) is type(other) and part == other):
                yield from differences(part, other, [*path, key], coerce=coerce, hidden=hidden)
    elif not _is_equal(sent, got):
        yield path


def _is_same_kind(sent: Any, got: Any) -> bool:
    if is_model(type(sent)) and is_model(type(got)):  # Page[Item] is a subclass of Page
        origins = (
            each.__pydantic_generic_metadata__["origin"] or type(each) for each in (sent, got)
        )
        return len(set(origins)) == 1
    return type(sent) is int and type(got) is float


def _is_equal(sent: Any, got: Any) -> bool:
    if isinstance(sent, datetime | time):  # `==` is false across zones in a repeated hour
        return bool(sent.isoformat() == got.isoformat() or sent == got)
    if isinstance(sent, msgspec.Raw) or (
        sent.__class__.__eq__ is object.__eq__ and not isinstance(sent, Enum)
    ):
        return True  # these cannot be compared
    with suppress(Exception):  # an array's `==` has no truth value
        if sent == got:
            return True
    return repr(sent) == repr(got)


def _paired(value: Any, node: Any, member: Any) -> list[tuple[str, Any, Any, Any]]:
    """Return each field's name, value, JSON and annotation."""
    cls = class_of(member)
    node = {"root": node} if getattr(cls, "__pydantic_root_model__", False) else node
    found = [
        (field.name, getattr(value, field.name), node[place], field.annotation)
        for field in fields_of(member)
        if (place := json_place(cls, field, node)) is not None
    ]
    extra = getattr(value, "__pydantic_extra__", None) or {}
    return found + [(key, part, node[key], Any) for key, part in extra.items() if key in node]


def _holds_records(items: Any) -> bool:
    return any(is_record(type(item)) for item in items)


def _in_json_order(items: Any, node: Any) -> list[Any]:
    """List a set's members in the order in which its JSON has them."""
    by_json = {canonical(write_json(item, "member"), JSON): item for item in items}
    return [by_json[canonical(msgspec.json.encode(child), JSON)] for child in node]


def _common_class(keys: Any) -> str:
    classes = set(map(type, keys))
    return name_of(classes.pop()) if len(classes) == 1 and classes != {str} else ""


def _listed(notes: Iterator[Note]) -> list[Note | None]:
    listed = [None if note == EMPTY else note for note in notes]
    return listed if any(listed) else []


def _attempt(function: Callable[..., Any], *args: Any, otherwise: Any = _FAILED) -> Any:
    """A class's own validators may raise anything."""
    try:
        return function(*args)
    except Exception:
        return otherwise
