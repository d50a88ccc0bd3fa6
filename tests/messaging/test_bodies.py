"""What a sender gives as a body arrives as it was, or is refused."""

import copy
import dataclasses
import datetime
import decimal
import json
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SecretStr, computed_field
from pydantic.alias_generators import to_camel

from onceward import InvalidMessage, UnreadableMessage
from onceward.messaging import TOMBSTONE, Message, send
from onceward.messaging.message import compose, decode
from tests.support.bus import on


class Aliased(BaseModel):
    order_id: str = Field("none", alias="orderId")


class EitherName(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    order_id: str


class WrittenOtherwise(BaseModel):
    order_id: str = Field(serialization_alias="orderId")


class Outer(BaseModel):
    lines: list[Aliased]
    cents: decimal.Decimal = decimal.Decimal("1.10")
    on: datetime.date = datetime.date(2020, 1, 2)
    _cache: object = PrivateAttr(default_factory=object)


class Computed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    cents: int

    @computed_field
    def euros(self) -> float:
        return self.cents / 100


class Login(BaseModel):
    password: SecretStr


class Excluding(BaseModel):
    note: str = Field(exclude=True)


class Untyped(BaseModel):
    extra: dict[str, Any]


class Holding(BaseModel):
    login: Login


class Deleted(Aliased):
    pass


class Event(BaseModel):
    what: Aliased | Deleted


@dataclasses.dataclass
class Envelope:
    content: object


def sent(body):
    return json.loads(compose("t", body, None, None, None).body)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Aliased(orderId="O-1"), {"orderId": "O-1"}),
        (Aliased(), {"orderId": "none"}),
        (EitherName(order_id="O-1"), {"order_id": "O-1"}),
        (WrittenOtherwise(order_id="O-1"), {"order_id": "O-1"}),
        (
            Outer(lines=[Aliased(orderId="O-1")]),
            {"lines": [{"orderId": "O-1"}], "cents": "1.10", "on": "2020-01-02"},
        ),
        (Computed(cents=5), {"cents": 5}),
        (RootModel[list[int]]([1]), [1]),
    ],
)
def test_a_model_is_sent_in_the_form_that_its_class_reads(model, expected):
    assert sent(model) == expected
    assert sent({"in": [Envelope(model)]}) == {"in": [{"content": expected}]}
    assert type(model).model_validate(expected).model_dump() == model.model_dump()


@pytest.mark.parametrize(
    ("model", "field"),
    [
        (Login(password="hunter2"), "password"),
        (Holding(login=Login(password="hunter2")), "login"),
        (Event(what=Deleted(orderId="hunter2")), "what"),
        (Untyped(extra={"hunter2": Aliased()}), "extra"),
        (Excluding(note="hunter2"), "note"),
        (Untyped(extra={"hunter2": datetime.date(2020, 1, 2)}), "extra"),
    ],
)
def test_a_model_that_would_arrive_changed_is_refused_without_its_values(model, field):
    for body in (model, [model], Envelope(model)):
        with pytest.raises(InvalidMessage, match=f"would arrive with another {field},") as refusal:
            sent(body)
        assert "hunter2" not in str(refusal.value)


@on("sqlite", "redis", "rabbitmq")
def test_a_tombstone_is_told_from_an_empty_body_also_in_a_dead_letter(bus, command):
    with bus.engine.begin() as db:
        for id_, body in (("gone", TOMBSTONE), ("empty", b""), ("null", None)):
            send(db, bus.topic, body, id=id_, partition_key=id_)
    bus.publish()
    seen = []
    bus.consumer(lambda db, message: message.json()).drain()
    assert [row.error.split(":")[1] for row in bus.dead_letters if row.message_id == "gone"] == [
        " it is a tombstone, with no body"
    ]
    command("dead-letters", "retry", "--all", "--store", bus.store)
    bus.consumer(lambda db, message: seen.append(message)).drain()
    assert {m.id: (m.is_tombstone, m.body, m.headers) for m in seen} == {
        "gone": (True, b"", {}),
        "empty": (False, b"", {}),
    }


def test_a_copy_of_a_tombstone_is_one_and_has_no_json():
    message = copy.deepcopy(Message("t", "1", TOMBSTONE))
    assert message.is_tombstone
    with pytest.raises(UnreadableMessage, match="is_tombstone"):
        message.json()


@pytest.mark.parametrize("text", ["", "x", "1:2:3", "9" * 19, "\N{ARABIC-INDIC DIGIT ONE}"])
def test_a_header_of_ours_that_is_malformed_is_left_out(text):
    headers = {"onceward-origin": text, "onceward-place": text, "onceward-tombstone": text}
    assert decode("t", "1", b"1", None, headers) == (Message("t", "1", b"1"), None)
