import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from fiamme.protocols.codec.canonical import canonical, check_json
from fiamme.protocols.codec.content import BINARY, JSON, TEXT
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.errors import UsageError
from tests.protocols.seeded import seeded

finite = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | finite | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


def of(value):
    return canonical(*encode_payload(value))


@pytest.mark.parametrize(
    ("body", "form"),
    [
        ('{ "b": [1.0, 1e0, 10E-1],\r\n "a": null }', '{"a":null,"b":[1,1,1]}'),
        ("[-0, -0.0, 0e5, 25e-3, 1.50, 100.0, 1e2]", "[0,0,0,0.025,1.5,100,100]"),
        ("[1e23, 100000000000000000000001]", f"[{10**23},{10**23 + 1}]"),
        ("0.10000000000000000000000000000000001", "0.10000000000000000000000000000000001"),
        (r'["\u00e9\/\u000A\u001F\ud83d\ude00\u007f"]', '["é/\\n\\u001f😀\x7f"]'),
        ('{"😀":1,"\uffff":2,"a":3,"a":4}', '{"a":4,"\uffff":2,"😀":1}'),
    ],
)
def test_the_rule(body, form):
    for content_type in (JSON, None, "Application/LD+JSON; charset=utf-8"):
        assert canonical(body.encode(), content_type) == b"\xff" + form.encode()


@seeded
@given(values)
def test_spelling_does_not_matter(value):
    assert canonical(json.dumps(value, indent=2, sort_keys=True).encode(), JSON) == of(value)


@seeded
@given(values)
def test_nothing_is_lost_so_different_values_differ(value):
    exact = json.loads(json.dumps([value]), parse_float=Decimal)
    assert json.loads(of([value])[1:], parse_float=Decimal) == exact


def test_a_struct_agrees_with_the_equal_dict():
    class Order(Struct):
        size: float
        name: str

    assert of(Order(2.0, "x")) == of({"name": "x", "size": 2})


def test_text_agrees_with_a_json_string_and_with_no_other_json():
    assert of("hi") == canonical(b'"h\\u0069"', JSON) == b"hi"
    assert len({of("1"), of(1), of(True), of("true"), of("[]"), of([])}) == 6


def test_other_bodies_are_their_own_form():
    assert canonical(b"{ }", TEXT) == canonical(b"{ }", BINARY) == b"{ }"
    deep = b"[" * 101 + b"]" * 101
    for body in (b"", b"{ ", b"NaN", b'"\xff"', b'"\\ud800"', b"1e999999999", deep, b"[" * 100_000):
        assert canonical(body, JSON) == body


def test_only_real_nesting_counts_towards_the_limit():
    check_json(b"[" * 100 + b"]" * 100)
    check_json(json.dumps(["\\", '"' + "[" * 200, *[[]] * 200]).encode())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{\n  "a": 1,\n  b: 2}', "line 3, column 3: .*keys must be strings"),
        (b'{"NaN": NaN}', "column 9: .*has no NaN"),
        (b"[-Infinity]", "column 3: .*invalid character"),
        (b'"caf\xe9"', "column 5: this is not UTF-8"),
        (b'["\\ud800"]', "surrogate"),
        (b"[1e999]", "out of range"),
        (b"9" * 5000, "out of range"),
        (b"[" * 200, "100 levels"),
        (b"", "line 1, column 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_is_placed(text, message):
    with pytest.raises(UsageError, match=message):
        check_json(text)
