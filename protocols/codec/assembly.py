"""Build a container or a record from parsed JSON, one part at a time.

This is the slow path, for the values that msgspec or Pydantic would not decode in one call. The
result is still checked against its annotation, and a record's own validators run.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Set
from inspect import isabstract
from typing import Annotated, Any, get_args, get_origin

import msgspec

from .records import (
    class_of,
    fields_of,
    is_model,
    is_pydantic,
    is_record,
    is_struct,
    is_typed_dict,
    item_type,
    json_place,
    members,
)

ReadPart = Callable[[Any, Any], Any]
"""Decodes one part, given its annotation and its JSON."""

_QUOTES_A_VALUE = re.compile(
    r"(Invalid (?:enum )?value) .*?( - at (?:`key` in )?`\$[^`]*`)?", re.DOTALL
)
_PLACE = re.compile(r"(.*?)(?: - at `\$([^`]*)`)?", re.DOTALL)


def assemble(
    annotation: Any,
    member: Any,
    cls: Any,
    node: Any,
    read: ReadPart,
    special: Mapping[Any, ReadPart] = {},
    *,
    validated: bool = True,
) -> Any:
    """Decode `node` as `cls`, which `member` of the union `annotation` stands for.

    `read` decodes each part, except those whose field name, key or index is in `special`.
    """

    def part(place: Any, kind: Any, child: Any) -> Any:
        try:
            return special.get(place, read)(kind, child)
        except ValueError as error:
            problem, inner = _PLACE.fullmatch(complaint(error)).groups("")  # type: ignore[union-attr]
            step = f".{place}" if is_record(cls) or is_typed_dict(member) else "[...]"
            step = f"[{place}]" if isinstance(place, int) else step
            raise ValueError(f"{problem} - at `${step}{inner}`") from None

    if is_pydantic(cls):
        return _pydantic_record(member, node, part, special, validated)
    if is_record(cls):
        return _record(member, node, part)
    if issubclass(cls, Mapping):
        given = msgspec.convert(node, _constrained(dict, annotation))
        if is_typed_dict(member):
            _require(member.__required_keys__, given)
            given = {key: given[key] for key in given if key in member.__annotations__}
        key_type = next(iter(get_args(member)), Any) if not is_typed_dict(member) else Any
        keys = read(dict[key_type, None], dict.fromkeys(given))  # type: ignore[valid-type]
        values = [part(key, item_type(member, key), child) for key, child in given.items()]
        built = dict(zip(keys, values, strict=True))
        return built if isabstract(cls) or cls is dict else _filled(cls(), built)
    given = msgspec.convert(node, _constrained(list, annotation))
    arguments = getattr(member, "_fields", None) or get_args(member)
    if issubclass(class_of(member), tuple) and arguments and ... not in arguments:
        msgspec.convert(given, tuple[(Any,) * len(arguments)])  # type: ignore[misc]
    items = [part(index, item_type(member, index), child) for index, child in enumerate(given)]
    if isabstract(cls):
        return set(items) if issubclass(cls, Set) else items
    return cls(*items) if hasattr(cls, "_fields") else cls(items)


def validate(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call a Pydantic validator. Its errors have many lines and quote the input, so reword them."""
    from pydantic import ValidationError

    try:
        return function(*args, **options)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
        problem = first["msg"]
        if first["type"] == "union_tag_invalid":  # this message quotes the input too
            problem = f"Input tag should be one of {first['ctx']['expected_tags']}"
        raise ValueError(problem + (f" - at `${place}`" if place else "")) from None


def complaint(error: ValueError) -> str:
    """Describe a decoding error without the value that msgspec quotes, since it is logged."""
    found = isinstance(error, msgspec.ValidationError) and _QUOTES_A_VALUE.fullmatch(str(error))
    return found[1] + (found[2] or "") if found else str(error)


def _constrained(container: Any, annotation: Any) -> Any:
    """Copy limits such as `max_length` from `annotation` to the plain container."""
    marks = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    limits = [mark for mark in marks if isinstance(mark, msgspec.Meta)]
    return Annotated[container, *limits] if limits else container


def _filled(mapping: Any, items: dict[Any, Any]) -> Any:
    for key, value in items.items():  # a Counter's `update` would add the values up
        mapping[key] = value
    return mapping


def _require(names: Any, given: Any) -> None:
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"Object missing required field `{min(missing)}`")


def _record(member: Any, node: Any, part: Callable[[Any, Any, Any], Any]) -> Any:
    cls = class_of(member)
    config = cls.__struct_config__ if is_struct(cls) else None
    node = msgspec.convert(node, list if config and config.array_like else dict)
    values, used = {}, set()
    if config and config.tag is not None:
        place = 0 if config.array_like else config.tag_field
        used.add(place)
        if (node[0] if config.array_like else node.get(place, config.tag)) != config.tag:
            raise ValueError(f"Invalid value - at `$.{place}`")
    for field in fields_of(member):
        if (place := json_place(cls, field, node)) is not None:
            used.add(place)
            values[field.name] = part(field.name, field.annotation, node[place])
    places = range(len(node)) if isinstance(node, list) else node
    if config and config.forbid_unknown_fields and not used.issuperset(places):
        raise ValueError("Object contains an unknown field")
    declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    late = {f.name: values.pop(f.name) for f in declared if not f.init and f.name in values}
    try:
        record = cls(**values)
    except TypeError as error:  # a required field is missing
        raise ValueError(str(error)) from None
    for name, value in late.items():
        object.__setattr__(record, name, value)
    return record


def _pydantic_record(
    cls: Any,
    node: Any,
    part: Callable[[Any, Any, Any], Any],
    special: Mapping[Any, ReadPart],
    validated: bool,
) -> Any:
    """Pass the fields by name, since the alias that a model writes may not be one that it reads."""
    is_root = getattr(cls, "__pydantic_root_model__", False)
    node = {"root": node} if is_root else msgspec.convert(node, dict)
    cls = class_of(cls)
    details = cls.model_fields if is_model(cls) else cls.__pydantic_fields__
    values, rest, missing = {}, dict(node), False
    for field in fields_of(cls):
        if (key := json_place(cls, field, node)) is None:
            missing = True
            continue
        rest.pop(key, None)
        values[field.name] = child = node[key]
        # A type such as Base64Bytes expects its JSON form, and not the decoded value.
        has_own_form = details[field.name].metadata and isinstance(child, str) and validated
        if field.name in special or not has_own_form or len(members(field.annotation)) > 1:
            values[field.name] = part(field.name, field.annotation, child)
    values = {key: part(key, Any, child) for key, child in rest.items()} | values
    if not validated:
        from pydantic import BaseModel

        model = BaseModel.model_construct.__func__(cls)  # type: ignore[attr-defined]
        for name, value in values.items():
            if name in details or model.__pydantic_extra__ is not None:
                (model.__dict__ if name in details else model.__pydantic_extra__)[name] = value
                model.__pydantic_fields_set__.add(name)
        return model
    return validate(
        cls.__pydantic_validator__.validate_python,
        values["root"] if is_root else values,
        strict=False,
        by_name=True,
        by_alias=missing,  # the sender's class may have other aliases
    )
