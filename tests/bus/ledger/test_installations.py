"""PostgreSQL as people really run it. On each, agents work and the doctor sees what it is."""

import threading
from contextlib import contextmanager

import psycopg
import pytest

from fiamme import Agent, Bus
from fiamme.bus.ledger import pipeline
from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.operations import postgres_checks
from fiamme.protocols.errors import LedgerError
from tests.bus.operations.commands import doctor_text
from tests.support import PostgresServer, Proxy, free_port
from tests.support.pooler import find_pgbouncer, pgbouncer

SETTINGS = {"subjects": {"orders": {"hold_above": "1000/s"}}}


@pytest.fixture
def shop(nats, namespace):
    """Uses most of the ledger's tables, and gives the doctor's report."""

    async def run(url, keys=("a", "b")):
        agent, charged = Agent("clerk", schema="CREATE TABLE IF NOT EXISTS sales (n int)"), []

        @agent.on("orders", serial=lambda key: key)
        async def sell(key: str, ctx):
            await ctx.step(key, list)
            if ctx.attempt == 1:
                raise ValueError(key)
            await ctx.effect("charge", charged.append, key, key=key)
            ctx.db.stage("INSERT INTO sales VALUES (:n)", {"n": 1})
            return await ctx.db.fetch("SELECT 0.1::float8 + 0.2 AS sum")

        config = {"namespace": namespace, "worker": {"first_retry": "10ms"}, **SETTINGS}
        async with Bus(nats.url, ledger=url, config=config) as bus:
            async with bus.running(agent):
                for key in (*keys, *keys):
                    assert await bus.request("orders", key, key=key) == [{"sum": 0.1 + 0.2}]
            assert (charged, await bus.incidents()) == (list(keys), [])
        return " ".join((await doctor_text("--url", nats.url, "--ledger", url)).split())

    return run


def alter(connection, change):
    connection.execute(f"ALTER DATABASE {connection.info.dbname} {change}")


async def test_budgets_hold_where_floats_are_rounded(nats, namespace, database, application, shop):
    alter(application, "SET extra_float_digits = 0")
    agent, calls = Agent("talker"), []

    @agent.on("talk")
    async def talk(turn: list[int], ctx):
        calls.append(turn[0])
        ctx.spend(cost=1.0)
        if turn[1] < 10:
            ctx.publish("talk", [turn[0], turn[1] + 1], progress=True)

    config = {"namespace": f"{namespace}b", "loops": {"max_cost": 3}}
    async with Bus(nats.url, ledger=database, config=config) as bus:
        for who in range(5):
            await bus.publish("talk", [who, 1])
        await bus.serve(agent, until_idle=True)

    assert sorted(calls) == sorted([*range(5)] * 3)
    assert "extra_float_digits is 0" in await shop(database)


async def test_other_defaults_for_transactions_do_not_matter(database, application, shop):
    alter(application, "SET default_transaction_isolation = serializable")
    alter(application, "SET bytea_output = escape")
    alter(application, "SET search_path = public")
    alter(application, "SET standard_conforming_strings = off")

    assert "pooler" not in await shop(database)


@pytest.mark.skipif(not find_pgbouncer(), reason="PgBouncer is not installed")
async def test_a_transaction_pooler_is_left_as_it_was_found(postgres, database, shop):
    def session(url):
        with psycopg.connect(url, autocommit=True) as connection:
            sql = """SELECT name, setting FROM pg_settings WHERE name !~ 'application_name|plpgsql'
                UNION ALL SELECT locktype, mode FROM pg_locks
                WHERE locktype = 'advisory' AND pid = pg_backend_pid()
                UNION ALL SELECT name, statement FROM pg_prepared_statements"""
            return dict(connection.execute(sql).fetchall())

    with pgbouncer(postgres.port, pool_size=1) as port:
        url = database.replace(str(postgres.port), str(port), 1)
        before = session(url)

        assert "a pooler lies between" in await shop(url)
        assert session(url) == before


async def test_a_publication_for_all_tables(database, application, shop):
    application.execute("CREATE PUBLICATION everything FOR ALL TABLES")

    assert "the publication everything replicates" in await shop(database)
    keyless = """SELECT relname FROM pg_class c
        WHERE relkind = 'r' AND relnamespace::regnamespace::text LIKE 'fiamme%' AND NOT EXISTS (
            SELECT 1 FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
    assert application.execute(keyless).fetchall() == []


async def test_a_logical_replica_takes_over_without_the_sequences(database, application, shop):
    await shop(database)
    sequences = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'S'"
    for (name,) in application.execute(sequences).fetchall():
        application.execute(f"ALTER SEQUENCE {name} RESTART")

    await shop(database, keys=("c", "d"))


@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1251", "EUC_JP", "SQL_ASCII"])
async def test_any_text_is_kept_in_any_encoding(postgres, shop, encoding):
    url = postgres.new_database(f"ENCODING {encoding} TEMPLATE template0")
    texts = ("5 €", "5 ₹", "é ж 日 😀 ¥ ～")  # noqa: RUF001

    report = await shop(url, keys=texts)

    assert (f"encoding is {encoding}" in report) == (encoding != "SQL_ASCII")
    with SyncLedger(url, "other") as ledger:
        for text in (*texts, "\x7f20ac;"):
            ledger.write(lambda tx, text=text: tx.run("write_meta", name=text, value=text))
            assert ledger.read(lambda tx, text=text: tx.value("read_meta", name=text)) == text
    postgres.drop_database(url)


async def test_the_writable_one_of_several_hosts_is_used(postgres, database, shop, tmp_path):
    with PostgresServer(tmp_path / "standby", fsync=False) as standby:
        with psycopg.connect(standby.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {database.rpartition('/')[2]}")
            connection.execute("ALTER ROLE fiamme SET default_transaction_read_only = on")
        url = database.replace("@", f"@127.0.0.1:{free_port()},127.0.0.1:{standby.port},")

        assert f"3 hosts, 127.0.0.1:{postgres.port} is in use" in await shop(url)
        assert "is read-only" in await doctor_text("--ledger", standby.url)


async def test_a_role_with_one_connection(postgres, database, application, shop):
    role = f"one_{application.info.dbname}"
    application.execute(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 1")
    alter(application, f"OWNER TO {role}")

    await shop(database.replace("fiamme@", f"{role}@"))


@contextmanager
def asleep(postgres, url, seconds):
    with Proxy(postgres.port) as proxy:
        proxy.blackhole()
        waking = threading.Timer(seconds, proxy.heal)
        waking.start()
        yield url.replace(str(postgres.port), str(proxy.port), 1)
        waking.cancel()


async def test_a_slow_wake_up_gets_the_time_that_the_url_allows(postgres, database, monkeypatch):
    monkeypatch.setattr(pipeline, "WAKE_SECONDS", 2)
    monkeypatch.setattr(postgres_checks, "SLOW_CONNECT_SECONDS", 1)

    with asleep(postgres, database, 60) as url, pytest.raises(LedgerError, match="timeout"):
        SyncLedger(url, "fiamme").__enter__()
    with asleep(postgres, database, 3) as url:
        report = await doctor_text("--ledger", f"{url}?connect_timeout=30")

    assert "connecting to PostgreSQL took" in report and "none yet" in report
