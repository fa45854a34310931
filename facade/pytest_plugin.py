"""The `fiamme_harness` fixture. Every pytest run loads this file, so it imports Fiamme lazily."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .testing import Harness


@pytest.fixture(scope="session")
def fiamme_harness(tmp_path_factory: pytest.TempPathFactory) -> "Iterator[Callable[..., Harness]]":
    """`async with fiamme_harness(*agents) as harness`: a `Harness` on a broker that tests share."""
    # Not async, so that it belongs to no event loop and suits any async plugin.
    from fiamme.testing.harness import SharedBroker

    broker = SharedBroker(tmp_path_factory.mktemp("fiamme"))
    yield broker.harness
    broker.close()
