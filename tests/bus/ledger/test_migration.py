"""Upgrading a ledger while a replica of the first release works on it."""

from contextlib import closing
from pathlib import Path

import pytest

from fiamme.bus.ledger import postgres as driver
from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.ledger.migrations import connect, migrate
from fiamme.bus.ledger.queries import migrations
from fiamme.protocols.errors import LedgerError
from tests.release.versions import TODAY
from tests.support import eventually

pytestmark = pytest.mark.once_only

PROGRAM = """
import asyncio, os
from fiamme import Agent

agent = Agent("clerk", schema="CREATE TABLE IF NOT EXISTS results (agent text, n int, text text)")
INSERT = "INSERT INTO results VALUES (:agent, :n, :text)"

@agent.on("jobs", serial=lambda n: n % 7, concurrency=4)
async def work(n: int, ctx):
    await ctx.step("think", asyncio.sleep, 0.005)
    await ctx.effect("act", list, key=n)
    ctx.db.stage(INSERT, {"agent": "jobs", "n": n, "text": os.environ["VERSION"]})
    ctx.publish("done", n)

@agent.on("done", concurrency=4)
async def file(n: int, ctx):
    ctx.db.stage(INSERT, {"agent": "done", "n": n, "text": os.environ["VERSION"]})
"""


async def test_a_replica_of_the_release_works_on_beside_todays(site, release, namespace):
    Path("app.py").write_text(PROGRAM)
    Path("fiamme.toml").write_text(
        f'url = "{site.url}"\nledger = "{site.ledger}"\nnamespace = "{namespace}"'
    )
    sent = 0

    def run(version):
        command = "-m", "fiamme", "run", "app.py"
        return version.started(*command, cwd=".", env={"VERSION": version.name})

    def rows_by(version):
        try:
            return site.count(f"results WHERE text = '{version.name}'")
        except Exception:  # the table is not there yet
            return 0

    async def keep_busy_until(version, rows):
        async def has_committed():
            nonlocal sent
            if sent < 10 + rows_by(release) + rows_by(TODAY):
                sent += len(await site.bus.publish_many("jobs", range(sent, sent + 10)))
            return rows_by(version) >= rows

        await eventually(has_committed, 60)

    with run(release) as old:
        await keep_busy_until(release, 10)
        with run(TODAY) as new:
            await keep_busy_until(TODAY, 30)
            await keep_busy_until(release, rows_by(release) + 30)
            await site.settled()
            assert (old.poll(), new.poll()) == (None, None)

    assert site.results() == [(agent, n) for agent in ("done", "jobs") for n in range(sent)]
    assert await site.bus.incidents() == []
    [restart] = release.commands([["run", "app.py", "--until-idle"]], cwd=".")
    assert restart["status"] == 1 and "newer Fiamme" in " ".join(restart["stderr"].split())


def open_ledger(url):
    with closing(connect(url, "fiamme")) as database:
        migrate(database, url)


@pytest.fixture
def schema_1(database, application, monkeypatch):
    """Gives the URL of the role that owns it."""
    name, first = application.info.dbname, migrations()[:1]
    application.execute(
        f"CREATE ROLE owner_{name} LOGIN; ALTER DATABASE {name} OWNER TO owner_{name}"
    )
    with monkeypatch.context() as patch:
        patch.setattr("fiamme.bus.ledger.migrations.migrations", lambda: first)
        open_ledger(url := database.replace("fiamme@", f"owner_{name}@"))
    return url


def test_a_backup_delays_the_upgrade_with_a_clear_message(
    database, application, schema_1, monkeypatch
):
    monkeypatch.setattr(driver, "LOCK_WAIT_SECONDS", 0.05)

    with application.transaction(), pytest.raises(LedgerError, match="other sessions hold"):
        application.execute("SELECT 1 FROM fiamme_ledger.admissions")
        open_ledger(database)

    with SyncLedger(database, "fiamme") as ledger:
        assert ledger.read(lambda tx: tx.value("read_meta", name="version")) != "1"


def test_a_role_that_could_write_still_can_and_numbers_go_on(database, application, schema_1):
    role = f"writer_{application.info.dbname}"
    application.execute(
        f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA fiamme_ledger TO {role};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA fiamme_ledger TO {role};"
        "UPDATE fiamme_ledger.counter SET next = 500"
    )
    theirs = SyncLedger(database.replace("fiamme@", f"{role}@"), "fiamme")
    with pytest.raises(LedgerError, match="owns"):
        theirs.__enter__()

    with SyncLedger(database, "fiamme"), theirs:
        numbers = [*theirs.write(lambda tx: tx.allocate(2))]
        numbers += theirs.write(lambda tx: tx.allocate_range(3))
        numbers += theirs.write(lambda tx: tx.allocate(2))
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'fiamme_ledger'"
        for (table,) in application.execute(tables).fetchall():
            theirs.write(lambda tx, t=table: tx.database.run_sql(f"DELETE FROM fiamme.{t}", {}))

    owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'fiamme_ledger'"
    assert application.execute(owners).fetchall() == [(f"owner_{application.info.dbname}",)]
    assert numbers == sorted(set(numbers)) and numbers[0] >= 500
