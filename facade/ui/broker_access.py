"""A request that needs the broker is refused quickly, and plainly, while the broker is away."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fiamme.bus.broker.broker import Broker
from fiamme.protocols.errors import BrokerError

PATIENCE_SECONDS = 4.0


@contextlib.asynccontextmanager
async def reaching(broker: Broker, consequence: str) -> AsyncIterator[None]:
    if not broker.connection.up.is_set():
        raise BrokerError(f"the broker is out of reach, so {consequence}")
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield
    except TimeoutError:
        raise BrokerError(f"the broker did not answer in time, so {consequence}") from None
