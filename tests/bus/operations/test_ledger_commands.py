"""Moving an agent, going on after a loss, and retiring."""

import contextlib
import sqlite3
from datetime import UTC, datetime

import pytest

import fiamme
from fiamme import Agent, Bus, Reject
from fiamme.bus.ledger.queries import migrations
from fiamme.bus.operations import history
from fiamme.client import core_of
from fiamme.protocols.errors import SettingsError, UsageError
from tests.support import eventually

from .commands import doctor, ledger_command

pytestmark = pytest.mark.usefixtures("project")


class Shop:
    """Charges in a step, ships in a keyed effect, and refuses some orders until it is mended."""

    def __init__(self, name="shop"):
        self.charged, self.shipped, self.done, self.mended = [], [], [], False
        self.agent = Agent(name)

        @self.agent.on(f"{name}.order")
        async def order(task: dict, ctx):
            await ctx.step("charge", lambda: self.charged.append(task["n"]))
            if task.get("bad") and not self.mended:
                raise Reject("not yet")
            await ctx.effect("ship", lambda: self.shipped.append(task["n"]), key=str(task["n"]))
            if task.get("remind"):
                ctx.publish("reminders", task, delay="1h")
            self.done.append(task["n"])

    async def serve(self, *tasks, ledger=None):
        async with Bus(ledger=ledger) as bus:
            for task in tasks:
                await bus.publish(f"{self.agent.name}.order", task, dedup=False)
            await bus.serve(self.agent, until_idle=True)

    async def resume(self, ledger=None):
        self.mended = True
        async with Bus(ledger=ledger) as bus:
            [incident] = [i for i in await bus.incidents() if i.agent == self.agent.name]
            await bus.resume(incident.id)
        await self.serve(ledger=ledger)


async def rows(ledger, sql):
    async with Bus(ledger=ledger) as bus:
        return await (await core_of(bus).admin()).ledger.read(
            lambda tx: tx.database.run_sql(sql, {})
        )


async def test_history_goes_with_the_agent_into_a_used_ledger(ledger, monkeypatch):
    monkeypatch.setattr(history, "CHUNK", 2)
    shop, resident = Shop(), Shop("resident")
    await resident.serve({"n": 1}, {"n": 2, "bad": True}, ledger=ledger)
    await shop.serve({"n": 1}, {"n": 2, "remind": True}, {"n": 3, "bad": True}, {"n": 4})
    assert fiamme.once("nightly", lambda: "first") == "first"
    async with Bus() as bus:
        await bus.cancel((await bus.publish("elsewhere", {})).session)
        with contextlib.closing(sqlite3.connect("old.db")) as connection, connection:
            await bus.stage(connection, "shop.order", {"n": 5})
    write = "INSERT INTO fiamme.{} VALUES ('shop', 'x', 12.5)"
    async with Bus() as bus:
        for table in ("horizons", "schedules"):
            sql = write.format(table)
            await (await core_of(bus).admin()).ledger.write(
                lambda tx, s=sql: tx.database.run_sql(s, {})
            )

    said = await ledger_command("move", "--to", ledger)

    assert "moved shop" in said and "3 finished, 1 unfinished, 2 unsent" in said
    with pytest.raises(SettingsError, match="fiamme ledger --help"):
        await shop.serve()
    assert await rows(None, "SELECT 1 FROM fiamme.work UNION SELECT 1 FROM fiamme.outbox") == []
    await ledger_command("recover", "shop", "--ledger", ledger, "--yes")  # all comes again
    await shop.resume(ledger)
    await resident.resume(ledger)
    await shop.serve({"n": 1}, ledger=ledger)
    assert sorted(shop.done) == [1, 1, 2, 3, 4, 5]
    assert sorted(shop.charged) == [1, 1, 2, 3, 4, 5], "3 was charged before it was held"
    assert sorted(shop.shipped) == [1, 2, 3, 4, 5]
    assert sorted(resident.charged) == sorted(resident.done) == [1, 2]
    assert fiamme.once("nightly", lambda: "second", ledger=ledger) == "first"
    assert await rows(ledger, "SELECT subject FROM fiamme.outbox") == [("reminders",)]
    assert await rows(ledger, "SELECT state FROM fiamme.verdicts") == [("cancelled",)]
    for table in ("horizons", "schedules"):
        assert await rows(ledger, f"SELECT * FROM fiamme.{table}") == [("shop", "x", 12.5)]


@pytest.mark.parametrize("stage", ["copying", "clearing"])
async def test_an_interrupted_move_is_finished_by_running_it_again(stage, monkeypatch):
    shop = Shop()
    await shop.serve({"n": 1, "remind": True}, {"n": 2, "bad": True})
    insert = history._insert

    def failing(table, *arguments):
        if table.name == {"copying": "sessions", "clearing": "outbox"}[stage]:
            raise UsageError("interrupted")
        insert(table, *arguments)

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="interrupted"):
        patch.setattr(history, "_insert", failing)
        await ledger_command("move", "--to", "new.db")
    if stage == "copying":
        assert "unfinished" in (await doctor())[1]["agents"]
        for either in ("old.db", "new.db"):
            with pytest.raises(SettingsError, match="move is unfinished"):
                await shop.serve(ledger=either)

    await ledger_command("move", "--to", "new.db")

    await shop.resume("new.db")
    assert sorted(shop.charged) == sorted(shop.done) == [1, 2]
    counts = "SELECT (SELECT count(*) FROM fiamme.inbox), (SELECT count(*) FROM fiamme.outbox)"
    assert await rows("new.db", counts) == [(2, 1)]


async def test_one_agent_moves_and_comes_back_while_another_runs(ledger):
    shop, stays = Shop(), Shop("stays")
    shop.agent._schema = "CREATE TABLE IF NOT EXISTS orders (n int)"
    await shop.serve({"n": 1}, {"n": 2, "bad": True})
    async with Bus() as bus, bus.running(stays.agent):
        for refused in (["stays"], []):
            with pytest.raises(UsageError, match="stays is running"):
                await ledger_command("move", *refused, "--to", ledger)
        with pytest.raises(UsageError, match="stays is running"):
            await ledger_command("recover", "stays", "--yes")
        assert "NOT copied" in await ledger_command("move", "shop", "--to", ledger)
        await shop.serve({"n": 3}, ledger=ledger)
        await ledger_command("move", "shop", "--ledger", ledger, "--to", "old.db")
        await bus.publish("stays.order", {"n": 9})
        await eventually(lambda: stays.done == [9])
    await shop.resume()
    assert sorted(shop.charged) == sorted(shop.shipped) == [1, 2, 3]
    assert await rows(None, "SELECT count(*) FROM fiamme.inbox") == [(4,)]


async def test_a_replica_that_is_still_starting_stops_the_move():
    async def lifespan():
        with pytest.raises(UsageError, match="shop is running"):
            await ledger_command("move", "--to", "new.db")
        yield

    shop = Shop()
    shop.agent._lifespan = lifespan
    await shop.serve({"n": 1})
    assert shop.done == [1]


def test_no_table_is_left_out_of_a_move_by_oversight():
    tables = {line.split("fiamme.")[1].split()[0] for line in _creations()}
    copied = {table.name for table in history._HISTORY} | {"incidents", "verdicts"}
    unsent = {"outbox", "staged", "staged_v2"}
    of_running_steps = {"permits", "estimates", "limit_uses", "limit_turns"}
    of_the_ledger = {"counter", "commits", "admissions", "clocks"}
    assert tables - copied == unsent | of_running_steps | of_the_ledger


def _creations():
    return [line for line in "\n".join(migrations()).splitlines() if "CREATE TABLE" in line]


@pytest.mark.parametrize(("since", "again"), [("all", [1, 2]), ("time", [2]), ("none", [])])
async def test_going_on_without_the_ledger(since, again):
    shop = Shop()
    await shop.serve({"n": 1})
    between = datetime.now(UTC).isoformat()
    await shop.serve({"n": 2, "bad": True})
    async with Bus() as bus:
        await bus.publish("shop.order", {"n": 3})
    command = ["recover", "shop", "--ledger", "new.db", "--since", since.replace("time", between)]

    with pytest.raises(UsageError, match="add --yes") as refusal:
        await ledger_command(*command)
    assert f"up to {len(again)} message(s)" in refusal.value.__notes__[0]
    with pytest.raises(SettingsError):
        await shop.serve(ledger="new.db")
    await ledger_command(*command, "--yes")

    shop.mended, shop.done = True, []
    await shop.serve(ledger="new.db")
    assert sorted(shop.done) == [*again, 3]


async def test_a_restored_backup_repeats_only_what_came_after_it():
    shop = Shop()
    await shop.serve({"n": 1})
    with contextlib.closing(sqlite3.connect("old.db")) as live:
        live.execute("VACUUM INTO 'backup.db'")
    await shop.serve({"n": 2}, {"n": 3, "bad": True})
    with pytest.raises(UsageError, match="a copy of it"):
        await ledger_command("move", "--to", "backup.db")

    await ledger_command("recover", "shop", "--ledger", "backup.db", "--yes")

    shop.mended = True
    await shop.serve(ledger="backup.db")
    assert sorted(shop.done) == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["move", "--to", "new.db"], "no ledger here"),
        (["recover", "nobody"], "knows no agent"),
        (["recover", "shop", "--since", "tuesday"], "is not understood"),
        (["recover", "shop", "--since", "2999-01-01"], "in the future"),
    ],
)
async def test_mistakes_are_named(arguments, reason):
    with pytest.raises(UsageError, match=reason):
        await ledger_command(*arguments)
