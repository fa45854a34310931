import json

import pytest

from fiamme.protocols.wire.foreign import stamp

STRUCTURED = b"NATS/1.0\r\nContent-Type: application/cloudevents+json\r\n\r\n"
EVENT = {"specversion": "1.0", "id": "A-17", "source": "/shop", "data": {"item": "teapot"}}


@pytest.mark.parametrize(
    "name", ["time", "datacontenttype", "traceparent", "data_base64", "subject", "dataschema"]
)
def test_a_null_attribute_is_the_same_as_a_missing_one(name):
    def stamped(event):
        return stamp("orders.new", STRUCTURED, json.dumps(event).encode(), "s", 1, 10**18)

    assert stamped(EVENT | {name: None}) == stamped(EVENT)
    assert json.loads(stamped(EVENT)[2]) == EVENT["data"]
