"""Fixtures for every test: real servers, and a clean place to work."""

import gc
import os
import secrets

import pytest

from fiamme.bus.local.binary import find_server
from tests.support import NatsServer, PostgresServer
from tests.support.postgres import find_postgres

KEPT_VARIABLES = ("FIAMME_NATS_SERVER", "FIAMME_TEST_")
SLOW_TESTS = (
    "tests/agents/crashes/",
    "tests/agents/test_flow.py",
    "tests/agents/test_waiting",
    "tests/facade/cli/",
    "tests/release/",
)
"""`./dev test` leaves their repeat on PostgreSQL to CI."""


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("FIAMME_", "OTEL_")) and not name.startswith(KEPT_VARIABLES):
            monkeypatch.delenv(name)
    # No test may download a broker from its makers, whatever it hides from the search.
    monkeypatch.setenv("FIAMME_NATS_MIRROR", (tmp_path / "no-mirror").as_uri())
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def nats_binary():
    """The server under test. It is put in the environment, so a test that moves HOME finds it."""
    binary = find_server()
    os.environ["FIAMME_NATS_SERVER"] = str(binary)
    return binary


@pytest.fixture(scope="session")
def nats(nats_binary, tmp_path_factory):
    """A server that tests share. Keep to your `namespace`, and leave it running."""
    with NatsServer(tmp_path_factory.mktemp("nats"), binary=nats_binary) as server:
        yield server


@pytest.fixture
def own_nats(nats_binary, tmp_path_factory):
    """A server that this test may stop or kill."""
    with NatsServer(tmp_path_factory.mktemp("own_nats"), binary=nats_binary) as server:
        yield server


@pytest.fixture
def namespace():
    return f"t{secrets.token_hex(6)}"


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    if not find_postgres():
        pytest.skip("PostgreSQL is not installed (FIAMME_TEST_POSTGRES_BIN can name its folder)")
    # No test cuts the power, and a crash of the server alone loses nothing without fsync.
    with PostgresServer(tmp_path_factory.mktemp("postgres"), fsync=False) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def ledger(request, tmp_path):
    """Where an empty ledger can be made, as a string: a SQLite path or a PostgreSQL URL."""
    if request.param == "sqlite":
        yield str(tmp_path / "ledger.db")
    else:
        server = request.getfixturevalue("postgres")
        url = server.new_database()
        yield url
        server.drop_database(url)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "nats_binary" in item.fixturenames:
            item.add_marker(pytest.mark.broker)
        if "postgres" in item.fixturenames:
            item.add_marker(pytest.mark.postgres)
        if item.nodeid.startswith(SLOW_TESTS) and "postgres" in item.name.partition("[")[2]:
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the agent frameworks import


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def _forbid_skip(report):
    forbidden = os.environ.get("FIAMME_TEST_NO_SKIP") == "1"
    if forbidden and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"FIAMME_TEST_NO_SKIP=1 allows no skip. {report.longrepr[2]}"
    return report
