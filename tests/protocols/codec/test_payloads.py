import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal

import pytest
from msgspec import Struct
from pydantic import BaseModel, Field

from fiamme.protocols.codec.content import BINARY, JSON, TEXT
from fiamme.protocols.codec.payloads import decoder_for, encode_payload
from fiamme.protocols.codec.results import decode_result, encode_result
from fiamme.protocols.errors import InvalidPayload, UsageError

NAN = float("nan")


class Article(Struct):
    title: str
    score: float = 0.0


@dataclass
class Ping:
    note: str = ""


@dataclass
class Pong:
    count: float


class Author(BaseModel):
    full_name: str = Field(alias="fullName")
    home: Path = Path("home")
    extra: Any = None


class Review(BaseModel):
    stars: int


class Signed(Struct):
    by: list[Author]


class Opaque:
    pass


class HoldsOpaque(Struct):
    things: list[Opaque]


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def cycle():
    value = {"next": []}
    value["next"].append(value)
    return value


ADA = Author(fullName="Ada")
TYPED = [
    (Article("é"), Article),
    (Pong(1.5), Pong),
    (ADA, Author),
    (Signed([ADA]), Signed),
    ({"a": [ADA]}, dict[str, list[Author]]),
    (Review(stars=3), Author | Review),
    (Review(stars=3), Article | Author | Review),
    (Pong(2), Ping | Pong),
    (Ping("x"), Ping | Pong),
    (None, Article | None),
    (None, None),
    ("5", int | str),
    (5, int | str),
    ("null", str | None),
    ("go", Literal["go"]),
    ('"quoted"', str),
    (b"\xff\x00", bytes),
    ((1, date(2026, 12, 25)), tuple[int, date]),
    ({1: 2**100}, dict[int, int]),
    ({"a": [None, 1.5]}, dict),
    (nested(100), list),
]


@pytest.mark.parametrize(("value", "annotation"), TYPED)
def test_values_come_back_from_a_body_and_from_storage(value, annotation):
    assert decoder_for(annotation)(*encode_payload(value)) == value
    assert decode_result(encode_result(value, annotation), annotation) == value


def test_bodies():
    assert encode_payload("é") == ("é".encode(), TEXT)
    assert encode_payload(bytearray(b"x")) == (b"x", BINARY)
    assert encode_payload({"z": ["a"], "a": None}) == (b'{"z":["a"],"a":null}', JSON)


def test_a_set_is_written_in_the_same_order_by_every_process():
    letters = list("abcdefghijklmnop")
    assert encode_payload({"tags": set(letters)}) == encode_payload({"tags": letters})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (NAN, "payload is NaN"),
        ({"a": [1, Article("x", float("inf"))]}, "payload.a[1].score is infinite"),
        ((Pong(NAN),), "payload[0].count is NaN"),
        (Author(fullName="x", extra={"a b": NAN}), "payload.extra['a b'] is NaN"),
        ("ab\ud800", "surrogate at character 2"),
        ({"a": "\ud800"}, "payload.a has a lone surrogate"),
        (Author(fullName="\ud800"), "surrogate"),
        (Author(fullName="x", extra=Opaque()), "Opaque"),
        ({"a": [Opaque()]}, "payload.a[0] is of type Opaque"),
        ({"a": {(1, 2): 3}}, "payload.a has the key (1, 2)"),
        (cycle(), "payload.next[0] contains itself"),
        (nested(101), "100 levels"),
        (nested(5000), "100 levels"),
    ],
    ids=lambda value: "",
)
def test_what_json_cannot_hold_is_refused_with_its_place(value, message):
    with pytest.raises(UsageError) as raised:
        encode_payload(value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("annotation", "body", "content_type", "value"),
    [
        (str, b'"hi"', "application/json; charset=utf-8", "hi"),
        (str, b'{"a": 1}', JSON, '{"a": 1}'),
        (bytes, b'"hi"', JSON, b'"hi"'),
        (Article, b'{"title": "x"}', TEXT, Article("x")),
        (Article, b'{"title": "x"}', None, Article("x")),
        (Any, b"[1]", None, [1]),
        (object, b"[1]", "text/plain; charset=utf-8", "[1]"),
        (Parameter.empty, b"[1]", BINARY, b"[1]"),
        (Any, b"hello", None, "hello"),
        (Any, b"\xff", None, b"\xff"),
    ],
)
def test_bodies_from_other_clients(annotation, body, content_type, value):
    assert decoder_for(annotation)(body, content_type) == value


@pytest.mark.parametrize(
    ("annotation", "body", "message"),
    [
        (Article, b'{"title": 1}', "$.title"),
        (Article, b"{}", "`title`"),
        (Author, b'{"fullName": 1}', "$.fullName"),
        (Signed, b'{"by": [{}]}', "$.by[0]"),
        (Ping | Pong, b'{"note": 1}', "`count`"),
        (Article, b'{"title": "\xff"}', "UTF-8"),
        (str, b"\xff", "UTF-8"),
        (Article, b'{"other": ' + b"[" * 100_000, "100 levels"),
        (Any, b"[" * 100_000, "100 levels"),
    ],
    ids=lambda value: "",
)
def test_a_bad_body_is_one_line_that_names_the_field(annotation, body, message):
    with pytest.raises(InvalidPayload) as raised:
        decoder_for(annotation)(body, JSON)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("annotation", [Opaque, HoldsOpaque, Callable, "Article", 3, [int]])
def test_an_annotation_that_cannot_be_decoded_is_refused_at_once(annotation):
    with pytest.raises(UsageError, match="cannot be decoded"):
        decoder_for(annotation)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [((1, 2), Any), (Article("x"), Any), ({1: 2}, Any), (b"x", Any), ("x", int), (ADA, dict)],
)
def test_a_result_that_would_change_in_storage_is_refused(value, annotation):
    with pytest.raises(UsageError, match="returns="):
        encode_result(value, annotation)


def test_pydantic_is_not_imported_for_other_types():
    code = (
        "import sys; from fiamme.protocols.codec.payloads import *;"
        "decoder_for(list[int | None])(*encode_payload([None])); print('pydantic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
