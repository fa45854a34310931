"""What Pydantic's own JSON would get silently wrong in a message, and what errors would leak."""

from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from fiamme import UsageError
from fiamme.protocols.codec.payloads import decoder_for, encode_payload
from fiamme.protocols.errors import InvalidPayload


class Tagged(pydantic.BaseModel):
    order: list[str]
    groups: list[dict[str, set[str]]]


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


def test_a_models_sets_are_sorted_and_its_lists_are_not():
    tags = set("qwertyuiopasdfghjkl")
    body, _ = encode_payload(Tagged(order=["b", "a"], groups=[{"tags": tags}]))
    assert body == encode_payload({"groups": [{"tags": sorted(tags)}], "order": ["b", "a"]})[0]


def test_a_secret_is_refused_rather_than_masked():
    with pytest.raises(UsageError, match=r"password.* is a secret"):
        encode_payload([Login(password="hunter2")])
    assert encode_payload({"shown": "*" * 10})[0] == b'{"shown":"**********"}'


class Card(msgspec.Struct):
    type: Literal["visa"]


class Coded(msgspec.Struct):
    type: Literal[1]


class Cash(msgspec.Struct, tag=True): ...


class Cheque(msgspec.Struct, tag=True): ...


class Cat(pydantic.BaseModel):
    type: Literal["cat"]


class Dog(pydantic.BaseModel):
    type: Literal["dog"]


@pytest.mark.parametrize(
    "value", ["4111", 4111, "4111\n' - at `$.4111`", "4111" * 1000], ids=range(4)
)
@pytest.mark.parametrize(
    "kind",
    [
        Card,
        Coded,
        Cash,
        Cash | Cheque,
        Card | Coded,
        Cat,
        Annotated[Cat | Dog, pydantic.Field(discriminator="type")],
    ],
)
def test_an_error_names_the_place_and_not_the_value(kind, value):
    with pytest.raises(InvalidPayload, match=r"type`|tag should be one of") as caught:
        decoder_for(kind)(*encode_payload({"type": value}))
    assert "4111" not in str(caught.value)
