"""What type notes leave alone, what they may not do, and which values are refused."""

import dataclasses
import json
import sys
from datetime import datetime
from typing import Annotated, Any
from uuid import uuid4

import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr, TypeAdapter

from fiamme.protocols.codec.content import JSON, NOTES
from fiamme.protocols.codec.payloads import decoder_for, encode_payload
from fiamme.protocols.codec.results import (
    decode_effect_result,
    decode_result,
    encode_effect_result,
    encode_result,
)
from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.wire import headers, identity

from .test_round_trips import MEETING, TOOL, Cat, Chat, Dog, Line, Page, as_payload, as_result


class Change(BaseModel):
    name: str | None = None
    dry_run: bool = Field(False, serialization_alias="dryRun")


class Doubled(BaseModel):
    amount: Annotated[int, pydantic.AfterValidator(lambda amount: amount * 2)]


class Login(Line):
    password: SecretStr


class Session(BaseModel):
    _token: str = ""


class Event(BaseModel):
    data: Any
    size: int = Field(1, gt=0)


def test_bodies_and_fingerprints_are_those_of_the_release():
    body, content_type = encode_payload(Change(dry_run=True))
    assert body == b'{"name":null,"dryRun":true}'
    noted, plain = (identity.task("a", body, kind, 1e9) for kind in (content_type, JSON))
    assert noted.dedup_key == plain.dedup_key
    fields = headers.split(headers.render(noted))
    assert fields["ce-datacontenttype"] == JSON
    assert json.loads(fields["fiamme-types"])["unset"] == ["name"]


def test_a_subclasses_fields_are_part_of_identity():
    body, _ = encode_payload(Chat(lines=[TOOL]))
    assert json.loads(body)["lines"][0]["tool"] == "search"


def test_a_handler_with_another_type_gets_what_the_body_says():
    other = pydantic.create_model("Change", preview=(bool, Field(False, alias="dryRun")))
    assert as_payload(Change(dry_run=True), other).preview is True
    assert as_payload([Dog("Rex")], list) == as_payload([Dog("Rex")], Any) == [{"name": "Rex"}]
    assert as_payload({"at": MEETING}, dict) == {"at": "2027-03-27T09:00:00+01:00"}
    assert as_payload(Dog("Rex"), Cat) == Cat("Rex")


def test_the_handler_may_fill_in_a_generic_class_of_another_package():
    stranger = pydantic.create_model("Stranger", __base__=Change, __module__="elsewhere")
    assert as_payload(Page(items=[stranger(dry_run=True)]), Page[stranger]).items[0].dry_run


def test_a_value_that_does_not_fit_its_own_class_is_still_sent():
    assert as_payload(Dog(5), dict) == {"name": 5}
    with pytest.raises(InvalidPayload, match=r"\$\.name"):
        as_payload(Dog(5), Dog)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([Doubled(amount=1)], r"payload\[0\]\.amount would arrive changed"),
        (Chat(lines=[Login(text="", password="x")]), r"lines\[0\]\.password is a secret"),
    ],
)
def test_a_payload_that_would_change_is_refused_by_field(value, message):
    with pytest.raises(UsageError, match=message):
        encode_payload(value)


@pytest.mark.parametrize("annotation", [Login, Line, TypeAdapter(Login), TypeAdapter(Line)])
def test_a_secret_in_a_result_is_refused(annotation):
    with pytest.raises(UsageError, match=r"result\.password is a secret"):
        encode_result(Login(text="", password="x"), annotation)


def test_a_result_that_would_lose_private_state_is_refused():
    session = Session()
    session._token = "x"
    with pytest.raises(UsageError, match=r"result\._token"):
        encode_result(session, Session)


def test_a_stored_model_is_not_validated_into_another_value():
    assert as_result(Doubled(amount=1), Doubled).amount == 2


def test_results_that_the_release_stored_decode():
    assert decode_result(b'{"name":"Sam","dry_run":true}', Change).dry_run is True
    assert decode_effect_result(b'{"id":7}', Dog) == {"id": 7}


@pytest.mark.parametrize("annotation", [Any, None, int, Cat, object()])
def test_an_effects_result_is_kept_whatever_its_annotation(annotation):
    stored, instead = encode_effect_result((Dog("Rex"), MEETING), annotation)
    assert instead is None
    assert decode_effect_result(stored, annotation) == (Dog("Rex"), MEETING)


def test_a_large_payload_needs_a_small_header():
    pets = {uuid4().hex: Dog("Rex") for _ in range(5000)}
    assert len(encode_payload(pets)[1]) < 2000
    assert as_payload(pets, dict[str, Cat | Dog]) == pets


def noted(annotation, body, note):
    return decoder_for(annotation)(json.dumps(body).encode(), JSON + NOTES + json.dumps(note))


def test_notes_do_not_skip_validation():
    note = {"class": "app:Event", "by_field": True, "unvalidated": True}
    with pytest.raises(InvalidPayload, match=r"\$\.size"):
        noted(Event, {"data": 1, "size": 0}, note)


@pytest.mark.parametrize("name", ["this:Anything", "pstats:FunctionProfile", "builtins:open"])
def test_notes_name_no_class_of_another_package_and_import_nothing(name):
    import pstats

    data = {field.name: 1 for field in dataclasses.fields(pstats.FunctionProfile)}
    note = {"class": "app:Event", "by_field": True, "fields": {"data": {"class": name}}}
    assert noted(Event, {"data": data}, note).data == data
    assert "this" not in sys.modules


@pytest.mark.parametrize("notes", ["{", "{}", '{"class":1}', "eJw=", '{"zone":"../x"}', "!"])
def test_malformed_notes_are_ignored(notes):
    body = msgspec.json.encode(MEETING)
    assert decoder_for(datetime)(body, JSON + NOTES + notes) == MEETING


@dataclasses.dataclass
class Bowl:
    litres: float


@dataclasses.dataclass
class Home:
    things: list[Cat | Bowl]


def test_a_nested_union_from_another_client_is_decoded_by_its_fields():
    decode = decoder_for(Home)
    assert decode(b'{"things":[{"litres":1},{"name":"Tom"}]}', JSON) == Home([Bowl(1), Cat("Tom")])
    with pytest.raises(InvalidPayload, match=r"\$\.things\[0\]"):
        decode(b'{"things":[{"litres":"x"}]}', JSON)


def test_keys_that_json_would_merge_are_refused():
    with pytest.raises(UsageError, match="the same as text"):
        encode_payload({"counts": {1: "a", "1": "b"}})


def test_an_effects_result_that_its_class_would_change_comes_back_plain():
    @dataclasses.dataclass
    class Receipt:
        cents: int

        def __post_init__(self):
            self.cents *= 100

    stored, instead = encode_effect_result(Receipt(3), Receipt)
    assert instead and decode_effect_result(stored, Receipt) == {"cents": 300}
