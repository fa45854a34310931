"""One message's SQL fails alone, or waits alone."""

import asyncio
from itertools import permutations

import psycopg
import pytest

from fiamme import Agent, Bus
from fiamme.bus.ledger import postgres as driver
from tests.support import eventually, free_port

RESULTS = "CREATE TABLE results (n int);"
FULL_TEXT = """
    CREATE TABLE notes (id INTEGER PRIMARY KEY, body);
    CREATE VIRTUAL TABLE idx USING fts5(body, content=notes, content_rowid=id);
    INSERT INTO notes VALUES (1, 'written before the index');
    CREATE TABLE kids (parent int REFERENCES notes DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE one (n int UNIQUE);
"""
ON_SQLITE = [
    "DELETE FROM idx WHERE rowid = 1",
    "INSERT INTO kids VALUES (7)",
    "INSERT OR ROLLBACK INTO one VALUES (1), (1)",
    "INSERT INTO one VALUES (zeroblob(2000000000))",
    "INSERT INTO nowhere VALUES (1)",
]
FAILING = """
    CREATE FUNCTION fail(code text) RETURNS void LANGUAGE plpgsql AS
        $$ BEGIN RAISE 'no' USING ERRCODE = code; END $$;
    CREATE TABLE parents (id int PRIMARY KEY);
    CREATE TABLE kids (parent int REFERENCES parents DEFERRABLE INITIALLY DEFERRED);
    CREATE EXTENSION postgres_fdw;
    CREATE SERVER closed FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}');
    CREATE USER MAPPING FOR CURRENT_USER SERVER closed;
    CREATE FOREIGN TABLE audit (n int) SERVER closed;
    CREATE SERVER open FOREIGN DATA WRAPPER postgres_fdw
        OPTIONS (host '127.0.0.1', port '{}', dbname '{}');
    CREATE USER MAPPING FOR CURRENT_USER SERVER open;
    CREATE FOREIGN TABLE far_kids (parent int) SERVER open OPTIONS (table_name 'kids');
"""
CODES = ["08006", "53100", "53400", "57P01", "58030", "25006", "40001", "40P01", "55P03", "XX001"]
ON_POSTGRES = [
    *(f"SELECT fail('{code}')" for code in CODES),
    "INSERT INTO audit VALUES (1)",
    "INSERT INTO kids VALUES (7)",
    "INSERT INTO far_kids VALUES (7)",  # fails only at the commit
    "SELECT set_config('transaction_read_only', 'on', true)",
    "SELECT pg_terminate_backend(pg_backend_pid())",
    "COPY results FROM STDIN",
    "COPY results TO STDOUT",
]


async def test_a_statement_fails_alone_whatever_its_error(rig, caplog):
    schema, statements = FULL_TEXT, ON_SQLITE
    if rig.ledger.startswith("postgres"):
        where = psycopg.conninfo.conninfo_to_dict(rig.ledger)
        schema = FAILING.format(free_port(), where["port"], where["dbname"])
        statements = ON_POSTGRES
    bus, agent = await rig.bus(), Agent("a", schema=RESULTS + schema)
    together = asyncio.Barrier(2 * len(statements))

    @agent.on("in", attempts=1, concurrency=together.parties)
    async def handle(n: int, ctx):
        await together.wait()
        ctx.db.stage("INSERT INTO results VALUES (:n)", {"n": n})
        if n % 2:
            ctx.db.stage(statements[n // 2])

    await bus.publish_many("in", range(together.parties))
    await bus.serve(agent, until_idle=True)

    committed = await rig.rows(bus, "SELECT n FROM results ORDER BY n")
    assert committed == [(n,) for n in range(0, together.parties, 2)]
    assert sum(incident.held for incident in await bus.incidents()) == len(statements)
    assert "work waits" not in caplog.text


@pytest.fixture
async def bus(nats, namespace, database):
    async with Bus(nats.url, ledger=database, config={"namespace": namespace}) as bus:
        yield bus


async def test_a_query_fails_alone_whatever_its_error(bus):
    agent = Agent("a", schema=FAILING.split("CREATE TABLE")[0])

    @agent.on("in")
    async def handle(code: str, ctx):
        with pytest.raises(psycopg.Error) as raised:
            await ctx.db.fetch("SELECT fail(:code)", {"code": code})
        return raised.value.sqlstate

    async with bus.running(agent):
        for code in set(CODES) - {"25006"}:
            assert await bus.request("in", code) == code


async def test_one_messages_setting_reaches_no_other_statement(bus, application):
    application.execute("CREATE TABLE audit (n int, who text)")
    agent, together = Agent("a"), asyncio.Barrier(6)

    @agent.on("in")
    async def handle(n: int, ctx):
        await together.wait()
        if n % 2 == 0:
            ctx.db.stage("SELECT set_config('app.user', :user, true)", {"user": f"user {n}"})
        who = "nullif(current_setting('app.user', true), '')"
        ctx.db.stage(f"INSERT INTO audit VALUES (:n, {who})", {"n": n})
        if n == 4:
            ctx.db.stage("SELECT set_config('role', 'pg_monitor', true)")

    await bus.publish_many("in", range(6))
    await bus.serve(agent, until_idle=True)
    rows = dict(application.execute("SELECT n, who FROM audit").fetchall())
    assert rows == {n: None if n % 2 else f"user {n}" for n in range(6)}


def updater(name):
    agent = Agent(name)

    @agent.on(name, attempts=1)
    async def update(ids: list[int], ctx):
        for id in ids:
            ctx.db.stage("UPDATE accounts SET n = n + 1 WHERE id = :id", {"id": id}, expect_rows=1)

    return agent


@pytest.fixture
def accounts(application):
    application.execute("CREATE TABLE accounts AS SELECT generate_series(1, 9) AS id, 0 AS n")
    return lambda: dict(application.execute("SELECT id, n FROM accounts WHERE n > 0").fetchall())


def waiting(application):
    sql = "SELECT count(DISTINCT pid) FROM pg_locks WHERE NOT granted AND pid IN (SELECT pid FROM "
    application.execute("SELECT pg_stat_clear_snapshot()")
    sql += "pg_stat_activity WHERE datname = current_database())"
    return application.execute(sql).fetchone()[0]


async def test_a_locked_row_delays_only_its_message(bus, application, accounts, monkeypatch):
    monkeypatch.setattr(driver, "LOCK_WAIT_SECONDS", 60)
    monkeypatch.setattr(driver, "STATEMENT_SECONDS", 60)

    async with bus.running(updater("a"), updater("b")):
        with application.transaction():
            application.execute("SELECT 1 FROM accounts WHERE id = 1 FOR UPDATE")
            await bus.publish_many("a", [[1], [2], [3]])
            await eventually(lambda: waiting(application))
            await bus.request("a", [4])
            await bus.publish_many("a", [[1]] * 12, dedup=False)
            await eventually(lambda: waiting(application) > 1)
            await bus.request("b", [5])
            await eventually(lambda: accounts() == {2: 1, 3: 1, 4: 1, 5: 1})
        await eventually(lambda: accounts().get(1) == 13)

    assert await bus.incidents() == []


async def test_replicas_that_keep_deadlocking_take_turns(bus, application, accounts):
    """Without turns, these transfers wait for each other until they time out."""
    application.execute(
        f"ALTER DATABASE {application.info.dbname} SET deadlock_timeout = '100ms';"
        "CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS"
        "    $$ BEGIN PERFORM pg_sleep(0.002); RETURN NEW; END $$;"
        "CREATE TRIGGER slowly AFTER UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION slowly()"
    )
    transfers = [list(pair) for pair in permutations((1, 2, 3), 2)] * 10

    async with bus.running(*map(updater, "abc")):
        for name in "abc":
            await bus.publish_many(name, transfers, dedup=False)
        await eventually(lambda: accounts() == {1: 120, 2: 120, 3: 120})

    assert await bus.incidents() == []


async def test_a_deadlock_between_two_messages_costs_no_attempt(bus, application, accounts):
    alter = f"ALTER DATABASE {application.info.dbname} SET deadlock_timeout = '50ms'"
    application.execute(alter)

    async with bus.running(updater("a"), updater("b")):
        with application.transaction():
            application.execute("SELECT 1 FROM accounts WHERE id IN (3, 4) FOR UPDATE")
            await bus.publish("a", [1, 3, 2])
            await bus.publish("b", [2, 4, 1])
            await eventually(lambda: waiting(application) == 2)
        await eventually(lambda: accounts() == {1: 2, 2: 2, 3: 1, 4: 1})

    assert await bus.incidents() == []
