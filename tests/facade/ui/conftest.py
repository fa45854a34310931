import contextlib
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import pytest_asyncio

from fiamme import Bus
from fiamme.ui.server import dashboard
from tests.support import eventually

from .browser import chromium, open_page
from .newsroom import Newsroom

TRACE_URL = "http://127.0.0.1/traces/{trace_id}"


@pytest.fixture
def open_site(nats, namespace, tmp_path):
    """Runs the newsroom and its dashboard: `async with open_site(*more_agents) as site`."""

    @contextlib.asynccontextmanager
    async def open_site(*agents, ledger=None, url=None, **settings):
        config = {
            "namespace": namespace,
            "worker": {"first_retry": "10ms"},
            "telemetry": {"trace_url": TRACE_URL},
            **settings,
        }
        room = Newsroom()
        async with (
            Bus(url or nats.url, ledger=ledger or tmp_path / "ledger.db", config=config) as bus,
            bus.running(*room.agents, *agents),
            dashboard(bus) as address,
            client_of(address) as client,
        ):
            try:
                yield Site(bus=bus, room=room, address=address, client=client)
            finally:
                room.may_finish.set()

    return open_site


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browse():
    """`async with browse(site, fragment) as page`. The tests share one Chromium."""
    async with chromium() as browser:
        yield partial(open_page, browser)


def client_of(address):
    base, token = address.split("?token=")
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.AsyncClient(base_url=base, headers=headers, trust_env=False, verify=False)


class Site(SimpleNamespace):
    async def get(self, path, **query):
        return (await self.client.get(f"api/{path}", params=query)).raise_for_status().json()

    async def incident(self, kind):
        async def found():
            return next((each for each in await self.bus.incidents() if each.kind == kind), None)

        return await eventually(found)

    async def until(self, session, state):
        async def reached():
            answer = await self.client.get(f"api/sessions/{session}")
            return answer.is_success and answer.json()["report"]["state"] == state

        await eventually(reached)
