"""The quick path gives what the careful one gives, also for values that only look plain."""

import dataclasses
import enum
from collections import OrderedDict
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import cycle, product
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from fiamme import FiammeError
from fiamme.protocols.codec import describing, payloads, restoring, results
from fiamme.protocols.codec.evident import is_evident_record


class Colour(enum.StrEnum):
    RED = "red"


class Line(msgspec.Struct):
    n: int


class GiftLine(Line):
    pass


@dataclasses.dataclass
class Doubling:
    n: int

    def __post_init__(self):
        self.n *= 2


ANNOTATIONS = [
    *(Any, str, int, float, int | float | None, str | date, Literal["red", 1], Colour, Decimal),
    *(UUID, date, datetime | None, Line, Line | None, Line | dict, Doubling, dict, list),
    *(list[Line], list[Line | None], dict[str, Line], dict[str, Any], dict[int, str], list[str]),
    Annotated[int, msgspec.Meta(gt=5)],
]
VALUES = [
    *(None, True, 1, 2**70, 1.0, "red", Colour.RED, Decimal("1.50"), UUID(int=1), date(2026, 1, 1)),
    *(datetime(2026, 1, 1, tzinfo=zone) for zone in (None, UTC, ZoneInfo("Europe/Rome"))),
    *(Line(1), GiftLine(1), Line("1"), Doubling(1), [], ["red", Colour.RED], ("red",), {1: "a"}),
    *([Line(1), Line(2)], [Line(1), GiftLine(2)], [Line(1), None], {"n": 1}, OrderedDict(n=1)),
    *({"a": Line(1)}, {"a": GiftLine(1)}, {"a": [(1,)]}, {Colour.RED: 1}),
]


def journeys(make_class):
    """What becomes of each value, as a payload and as a result: alone, in a field and in a list."""
    for annotation, value in product(ANNOTATIONS, VALUES):
        cls = make_class(annotation)
        for sent, kind in ((value, annotation), (cls(value), cls), ([cls(value)] * 2, list[cls])):
            for send in (as_payload, as_result):
                try:
                    yield annotation, value, repr(send(sent, kind))
                except FiammeError as error:
                    yield annotation, value, type(error)


def as_payload(value, annotation):
    sent = payloads.encode_payload(value)
    return sent, payloads.decoder_for(annotation)(*sent)


def as_result(value, annotation):
    return results.decode_result(results.encode_result(value, annotation), annotation)


def test_the_quick_path_changes_no_outcome(monkeypatch):
    makers = cycle([msgspec.defstruct, dataclasses.make_dataclass])
    classes = {each: next(makers)("Holder", [("part", each)]) for each in ANNOTATIONS}
    quick = list(journeys(classes.get))
    assert is_evident_record(classes[list[Line]]([Line(1)]))

    for module, name in [
        (describing, "is_evident"),
        (results, "is_evident"),
        (payloads, "is_evident_record"),
        (restoring, "_is_declared_list"),
    ]:
        monkeypatch.setattr(module, name, lambda *_: False)

    careful = journeys(classes.get)
    assert [pair for pair in zip(quick, careful, strict=True) if pair[0] != pair[1]] == []
