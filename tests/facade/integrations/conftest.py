import pytest

from fiamme import Bus

from .model_server import ModelServer


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def open_bus(nats, namespace, tmp_path):
    def make(embed=None, **settings):
        worker = {"first_retry": "10ms", "settle": "10ms"}
        config = {"namespace": namespace, "worker": worker, **settings}
        return Bus(nats.url, ledger=tmp_path / "ledger.db", config=config, embed=embed)

    return make


class Shop:
    """Tools, and what they did."""

    def __init__(self):
        self.done = []

    async def refund(self, order: str) -> str:
        self.done.append(f"refund {order}")
        return f"refunded {order}"

    async def look_up(self, order: str) -> str:
        self.done.append(f"look up {order}")
        return f"{order} is on its way"

    @property
    def tools(self):
        return [self.refund, self.look_up]


@pytest.fixture
def shop():
    return Shop()
