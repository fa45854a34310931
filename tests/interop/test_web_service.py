"""The FastAPI example: a task is published if, and only if, its order is committed."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from pathlib import Path

import httpx
import pytest

from tests.support import eventually

pytestmark = pytest.mark.once_only


@pytest.fixture
def shop(example, nats, namespace):
    Path("fiamme.toml").write_text(f'url = "{nats.url}"\nnamespace = "{namespace}"\n')
    app = example("web_service.py").app

    @asynccontextmanager
    async def serving():
        transport = httpx.ASGITransport(app)
        async with (
            app.router.lifespan_context(app),
            httpx.AsyncClient(transport=transport, base_url="http://shop") as client,
        ):
            yield lambda key, quantity: client.post(
                "/orders",
                json={"item": "lamp", "quantity": quantity},
                headers={"Idempotency-Key": key} if key else {},
            )

    return serving


def rows(query):
    with closing(sqlite3.connect("shop.db")) as db:
        return db.execute(query).fetchall()


async def test_requests_with_one_key_make_one_order_and_one_parcel(shop):
    async with shop() as order:
        responses = await asyncio.gather(*(order("key-1", 2) for _ in range(5)))
        changed = await order("key-1", 3)
        keyless = await order(None, 1)
        await eventually(lambda: rows("SELECT * FROM parcels"))

    [(status, session)] = {(each.status_code, each.json()["session"]) for each in responses}
    assert (status, changed.status_code, keyless.status_code) == (202, 422, 422)
    assert rows("SELECT * FROM parcels") == [(session, "lamp", 2)]
    assert rows("SELECT quantity FROM stock") == [(8,)]


async def test_a_rolled_back_order_publishes_nothing_and_leaves_its_key_free(shop):
    async with shop() as order:
        refused = await order("key-1", 11)
        accepted = await order("key-1", 10)
        await eventually(lambda: rows("SELECT * FROM parcels"))

    assert (refused.status_code, accepted.status_code) == (409, 202)
    assert rows("SELECT quantity FROM parcels") == [(10,)]
