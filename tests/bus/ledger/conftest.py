import psycopg
import pytest

from tests.agents.conftest import lite, rig  # noqa: F401
from tests.agents.crashes.conftest import database, open_site, postgres_site, site  # noqa: F401
from tests.release.conftest import release  # noqa: F401


@pytest.fixture
def application(database):  # noqa: F811
    """The user's own connection to the ledger's database."""
    with psycopg.connect(database, autocommit=True) as connection:
        yield connection
