"""`bus.stage` on every library that it names."""

import inspect
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager

import aiosqlite
import asyncpg
import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from fiamme import Agent, Bus
from fiamme.protocols.errors import UsageError

SQLALCHEMY = ["Connection", "Session", "AsyncConnection", "AsyncSession"]
SQLITE = ["sqlite3", "aiosqlite", *SQLALCHEMY]
POSTGRES = ["asyncpg", "asyncpg pool", "psycopg", "psycopg async", *SQLALCHEMY]


async def settled(value):
    return await value if inspect.isawaitable(value) else value


@asynccontextmanager
async def transaction(library, database, *, commit):
    """One that has already written, so that on SQLite it holds the write lock."""
    async with AsyncExitStack() as stack:
        connection = ender = await connect(library, database, stack)
        if library.startswith("asyncpg"):
            await (ender := connection.transaction()).start()
        for sql in ("CREATE TABLE IF NOT EXISTS orders (n int)", "INSERT INTO orders VALUES (1)"):
            await settled(
                connection.execute(sqlalchemy.text(sql) if library in SQLALCHEMY else sql)
            )
        try:
            yield connection
        finally:
            await settled(ender.commit() if commit else ender.rollback())


async def connect(library, database, stack):
    def closed_later(thing, close="close"):
        stack.push_async_callback(lambda: settled(getattr(thing, close)()))
        return thing

    if library == "asyncpg pool":
        pool = closed_later(await asyncpg.create_pool(database, min_size=1, max_size=1))
        return await stack.enter_async_context(pool.acquire())
    if library not in SQLALCHEMY:
        opener = {
            "sqlite3": sqlite3.connect,
            "aiosqlite": aiosqlite.connect,
            "asyncpg": asyncpg.connect,
            "psycopg": psycopg.connect,
            "psycopg async": psycopg.AsyncConnection.connect,
        }[library]
        return closed_later(await settled(opener(database)))
    is_async = library.startswith("Async")
    if "://" in database:
        url = database.replace("://", "+asyncpg://" if is_async else "+psycopg://")
    else:
        url = f"sqlite{'+aiosqlite' if is_async else ''}:///{database}"
    engine = (create_async_engine if is_async else sqlalchemy.create_engine)(url)
    closed_later(engine, "dispose")
    if library.endswith("Session"):
        return closed_later((AsyncSession if is_async else Session)(engine))
    return closed_later(await settled(engine.connect()))


def libraries(database):
    return POSTGRES if "://" in database else SQLITE


async def test_a_commit_publishes_and_a_rollback_does_not(project, ledger):
    agent, seen = Agent("shipper"), []

    @agent.on("orders")
    async def ship(order: dict, ctx):
        seen.append((order["by"], order["commit"], order["round"]))

    async with Bus(ledger=ledger) as bus:
        for round in ("before the ledger is set up", "after"):
            for library in libraries(ledger):
                for commit in (False, True):
                    async with transaction(library, ledger, commit=commit) as connection:
                        order = {"by": library, "commit": commit, "round": round}
                        await bus.stage(connection, "orders", order)
            await bus.serve(agent, until_idle=True)
            assert sorted(seen) == sorted((library, True, round) for library in libraries(ledger))
            seen.clear()


async def test_another_database_is_refused(project, ledger, postgres, tmp_path):
    others = [str(tmp_path / "other.db"), postgres.new_database()]
    async with Bus(ledger=ledger) as bus:
        for has_a_ledger in (False, True):
            for other in others:
                if has_a_ledger:
                    async with Bus(ledger=other) as theirs:
                        await theirs.incidents()
                for library in libraries(other):
                    async with transaction(library, other, commit=False) as connection:
                        with pytest.raises(UsageError, match="the ledger's own database"):
                            await bus.stage(connection, "orders", {})
    postgres.drop_database(others[1])


async def test_a_path_through_a_link_is_the_same_database(project, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    async with Bus(ledger="link/app.db") as bus:
        for path in ("app.db", "link/app.db"):
            async with transaction("sqlite3", path, commit=True) as connection:
                assert not (await bus.stage(connection, "orders", path)).duplicate


async def test_what_has_no_transaction_is_refused(project, postgres):
    async with (
        Bus(ledger=postgres.url) as bus,
        asyncpg.create_pool(postgres.url, min_size=0) as pool,
    ):
        for thing in (pool, sqlalchemy.create_engine("sqlite://"), postgres.url, None):
            with pytest.raises(UsageError, match="pass the connection or session"):
                await bus.stage(thing, "orders", {})
