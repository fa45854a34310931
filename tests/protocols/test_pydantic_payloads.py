"""What Pydantic's own JSON would get silently wrong in a message."""

import pydantic
import pytest

from fiamme import UsageError
from fiamme.protocols.payloads import encode_payload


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
