"""A PostgreSQL ledger under an ordinary role."""

import subprocess
import sys
from urllib.parse import urlsplit

import psycopg
import pytest

from fiamme import Agent, Bus, FiammeError
from tests.support import Proxy, eventually


async def test_a_role_that_cannot_make_the_schema_is_told_so(nats, postgres, namespace):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {namespace} LOGIN")
    parts = urlsplit(url)
    limited = f"postgresql://{namespace}@{parts.hostname}:{parts.port}{parts.path}"
    doctor = [sys.executable, "-m", "fiamme", "doctor", "--ledger", limited]
    result = subprocess.run(doctor, capture_output=True, text=True)
    assert result.returncode == 1 and "may not create the schema" in result.stdout
    async with Bus(nats.url, ledger=limited, config={"namespace": namespace}) as bus:
        with pytest.raises(FiammeError, match=r"permission denied.*use a role that owns"):
            await bus.incidents()


async def test_an_outage_during_a_fetch_costs_no_attempt(nats, postgres, namespace, caplog):
    url, agent, rows = postgres.new_database(), Agent("reader"), []
    port = urlsplit(url).port
    proxy = Proxy(port)

    @agent.on("read", attempts=1)
    async def read(_, ctx):
        proxy.cut()
        rows.extend(await ctx.db.fetch("SELECT 1 AS one"))

    ledger = url.replace(f":{port}", f":{proxy.port}")
    config = {"namespace": namespace, "worker": {"lease": "1s"}}
    try:
        async with Bus(nats.url, ledger=ledger, config=config) as bus, bus.running(agent):
            await bus.publish("read")
            await eventually(lambda: "work waits until it clears" in caplog.text)
            proxy.heal()
            assert await eventually(lambda: rows) == [{"one": 1}]
    finally:
        proxy.close()
