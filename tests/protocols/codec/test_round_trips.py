"""A value that crosses the wire or the ledger is the same value on the other side."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from functools import reduce
from itertools import count
from operator import or_
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, TypeAdapter

from fiamme.protocols.codec.payloads import decoder_for, encode_payload
from fiamme.protocols.codec.results import INFERRED, decode_result, encode_result
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.notices import Answer
from tests.protocols.seeded import seeded

T = TypeVar("T")
ROME = ZoneInfo("Europe/Rome")
MEETING = datetime(2027, 3, 27, 9, tzinfo=ROME)


class Colour(StrEnum):
    RED = "red"


class Size(Enum):
    SMALL = 1


def exactly(value):
    """Everything that a program could tell two values apart by."""
    if isinstance(value, BaseModel):
        return type(value), exactly(dict(value)), value.model_fields_set
    if isinstance(value, msgspec.Struct):
        return type(value), exactly(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value):
        return type(value), exactly(vars(value))
    if isinstance(value, dict):
        pairs = {exactly(key): exactly(part) for key, part in value.items()}
        return type(value), pairs, isinstance(value, defaultdict) and value.default_factory
    if isinstance(value, list | tuple | deque):
        return type(value), tuple(map(exactly, value))
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(exactly(member)) for member in value)
    if isinstance(value, datetime | time):
        return value.isoformat(), getattr(value.tzinfo, "key", None)
    return type(value), value


def as_payload(value, annotation):
    body, content_type = encode_payload(value)
    block = headers.render(identity.task("a.b", body, content_type, 1e9))
    return decoder_for(annotation)(body, headers.read("a.b", block).content_type)


def as_answer(value, annotation):
    sent = Answer("ok", *encode_payload(value))
    answer = Answer.read(headers.split(sent.headers("id")), sent.body)
    return decoder_for(annotation)(answer.body, answer.content_type)


def as_result(value, annotation):
    return decode_result(encode_result(value, annotation), annotation)


# The property test draws a type, and then a value of it. A shape is (annotation, strategy).

moments = st.datetimes(datetime(1990, 1, 1), datetime(2040, 1, 1))
LEAVES = [
    (int, st.integers()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (bool, st.booleans()),
    (str, st.text(max_size=4) | st.sampled_from(["red", "2026-01-01", "aGk=", "1.5"])),
    (bytes, st.binary(max_size=4)),
    (type(None), st.none()),
    (Colour, st.just(Colour.RED)),
    (Size, st.just(Size.SMALL)),
    (Decimal, st.decimals(-9, 9, places=2)),
    (UUID, st.uuids()),
    (date, st.dates()),
    (datetime, st.builds(datetime.replace, moments, tzinfo=st.sampled_from([None, UTC, ROME]))),
]
ALIASES = [
    lambda name: {},
    lambda name: {"alias": name.upper()},
    lambda name: {"validation_alias": name.upper()},
    lambda name: {"serialization_alias": name.upper()},
    lambda name: {"validation_alias": AliasPath("at", name), "serialization_alias": name * 2},
    lambda name: {"validation_alias": AliasChoices(name * 2, name * 3)},
]
_numbers = count()


def new_class(kind, fields, alias, base=None):
    name = f"Record{next(_numbers)}"
    if kind == "model":
        fields = {key: (type_, Field(None, **alias(key))) for key, type_ in fields.items()}
        cls = pydantic.create_model(name, __base__=base, __module__=__name__, **fields)
    elif kind == "struct":
        cls = msgspec.defstruct(name, fields.items(), bases=base and (base,), rename="upper")
    else:
        cls = dataclasses.make_dataclass(name, fields.items(), bases=(base,) if base else ())
        cls = pydantic.dataclasses.dataclass(cls) if kind == "pydantic dataclass" else cls
    cls.__module__, globals()[name] = __name__, cls
    return cls


def instances(cls, fields):
    if issubclass(cls, BaseModel):  # any of its fields may be unset
        values = st.fixed_dictionaries({}, optional=fields)
        return values.map(lambda given: cls.model_validate(given, by_name=True, by_alias=False))
    return st.builds(cls, **fields)


@st.composite
def records(draw, depth, kinds):
    kind, alias = draw(st.sampled_from(kinds)), draw(st.sampled_from(ALIASES))
    if kind in ("model", "pydantic dataclass"):  # Pydantic cannot hold a Struct
        kinds = [each for each in kinds if each != "struct"]
    (a, of_a), (b, of_b), (c, of_c) = (draw(shapes(depth - 1, kinds)) for _ in range(3))
    if kind == "model":
        a, b, c = (each if each is Any else each | None for each in (a, b, c))
    base = new_class(kind, {"a": a, "b": b}, alias)
    subclass = new_class(kind, {"c": c}, alias, base)
    fields = {"a": of_a, "b": of_b}
    return base, instances(base, fields) | instances(subclass, fields | {"c": of_c})


@st.composite
def shapes(draw, depth, kinds):
    form = draw(st.sampled_from(["leaf", "record", "union", "list", "tuple", "dict", "any"]))
    if depth <= 0 or form == "leaf":
        return draw(st.sampled_from(LEAVES))
    if form == "record":
        return draw(records(depth, kinds))
    (a, of_a), (b, of_b) = draw(shapes(depth - 1, kinds)), draw(shapes(depth - 1, kinds))
    if form == "union" and Any not in (a, b) and a is not b:
        return reduce(or_, [a, b]), of_a | of_b
    if form == "tuple":
        return tuple[a, b], st.tuples(of_a, of_b)
    if form == "dict":
        key, keys = draw(st.sampled_from([(str, st.text(max_size=2)), (int, st.integers())]))
        return dict[key, a], st.dictionaries(keys, of_a, max_size=2)
    return (Any if form == "any" else list[a]), st.lists(of_a, max_size=2)


@settings(seeded, max_examples=150)
@given(st.data())
def test_any_value_of_any_type_comes_back_the_same(data):
    cls, values = data.draw(records(3, ["model", "struct", "dataclass", "pydantic dataclass"]))
    value = data.draw(values)
    for crossed in (as_payload(value, cls), as_answer(value, cls), as_result(value, cls)):
        assert exactly(crossed) == exactly(value)
    assert exactly(as_result(value, INFERRED)) == exactly(value)
    if isinstance(value, BaseModel):
        assert exactly(as_result(value, TypeAdapter(cls))) == exactly(value)


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    text: str
    at: datetime | None = None


class ToolLine(Line):
    tool: Path


class Chat(BaseModel):
    lines: list[Line]


class Lines(pydantic.RootModel[list[Line]]):
    pass


class Swapped(BaseModel):
    a: int = Field(serialization_alias="b")
    b: int = Field(serialization_alias="a")


class Flag(BaseModel, frozen=True):
    dry_run: bool = Field(False, serialization_alias="dryRun")


class Open(BaseModel, extra="allow"):
    image: bytes
    encoded: pydantic.Base64Bytes
    url: pydantic.HttpUrl


class Page(BaseModel, Generic[T]):
    items: list[T]
    cursor: str | None = None


class Stamped(BaseModel):
    tags: Annotated[
        list[str],
        pydantic.PlainSerializer(",".join),
        pydantic.BeforeValidator(lambda text: text.split(",")),
    ]
    note: str = ""


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


@dataclasses.dataclass
class Box(Generic[T]):
    content: list[T]


@dataclasses.dataclass
class Tree:
    children: "list[Tree | Cat]"


class Point(NamedTuple):
    pet: Cat | Dog


class Owner(TypedDict):
    pet: Cat | Dog
    since: date


class Row(msgspec.Struct, array_like=True, tag=True, frozen=True):
    at: datetime
    pet: Cat | Dog
    state: Literal["new", "old"] | Size = "new"


TOOL = ToolLine(text="", tool=Path("search"), at=MEETING)
VALUES = [
    (Chat(lines=[Line(text="a"), TOOL]), Chat),
    (TOOL, Line),
    (Lines([TOOL]), Lines),
    (Swapped(a=1, b=2), Swapped),
    (Open(image=b"\x89PNG", encoded=b"aGk=", url="http://a.test/", more=(1, MEETING)), Open),
    (Page[Line](items=[TOOL]), Page[Line]),
    (Stamped(tags="a,b"), Stamped),
    (Dog("Rex"), Cat | Dog),
    ([Dog("Rex"), Cat("Tom")], list[Cat | Dog]),
    ([Dog("Rex")], list[Cat] | list[Dog]),
    ({1: [Dog("Rex"), TOOL]}, dict[int, list[Line | Cat | Dog]]),
    (Box([Dog("Rex")]), Box[Cat | Dog]),
    (Tree([Cat("Tom"), Tree([])]), Tree),
    (Point(Dog("Rex")), Point),
    ({"pet": Dog("Rex"), "since": date(2020, 1, 1)}, Owner),
    (Row(MEETING, Dog("Rex"), Size.SMALL), Row),
    ({Flag(dry_run=True)}, set[Flag]),
    (Box([frozenset([Flag(dry_run=True)])]), Box[frozenset[Flag]]),
    (b"\xff", bytes | None),
    (MEETING, datetime),
    (datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ROME), datetime),
    ({"at": (MEETING,)}, dict[str, tuple[datetime, ...]]),
    (defaultdict(list, odd=[1]), dict[str, list[int]]),
    (Box([OrderedDict(a=Counter("aab")), {Colour.RED: {Size.SMALL}}]), Box),
]


@pytest.mark.parametrize("cross", [as_payload, as_answer, as_result])
@pytest.mark.parametrize(("value", "annotation"), VALUES, ids=range(len(VALUES)))
def test_a_value_comes_back_the_same(cross, value, annotation):
    if type(value) is defaultdict and cross is not as_result:
        value = dict(value)  # a payload that is equal to its JSON travels with no notes
    assert exactly(cross(value, annotation)) == exactly(value)


def test_a_zone_survives_a_clock_change():
    tomorrow = as_payload(Line(text="", at=MEETING), Line).at + timedelta(days=1)
    assert tomorrow.astimezone(UTC).hour == 7
