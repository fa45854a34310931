import pytest

from fiamme.testing.harness import SharedBroker


@pytest.fixture(scope="package")
def harness(nats_binary, tmp_path_factory):
    """What the plugin's fixture gives, whether or not its entry point is installed."""
    broker = SharedBroker(tmp_path_factory.mktemp("kit"))
    yield broker.harness
    broker.close()
