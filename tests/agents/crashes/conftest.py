from contextlib import AsyncExitStack

import pytest

from tests.chaos.site import Site


@pytest.fixture
async def open_site(tmp_path, namespace):
    """Opens a site on a broker, with SQLite unless a ledger is given. Other names are settings."""
    async with AsyncExitStack() as stack:

        async def open(url, ledger=None, **settings):
            config = {"namespace": namespace, "worker": {"settle": "100ms"}} | settings
            site = Site(tmp_path, url, ledger or str(tmp_path / "ledger.db"), config)
            return await stack.enter_async_context(site)

        yield open


@pytest.fixture
async def site(nats, ledger, open_site):
    """On each kind of ledger in turn."""
    return await open_site(nats.url, ledger)


@pytest.fixture
async def sqlite_site(nats, open_site):
    return await open_site(nats.url)


@pytest.fixture
def database(postgres):
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture
async def postgres_site(nats, database, open_site):
    return await open_site(nats.url, database)
