"""One installation under test: its workers, its outside world, and a view of its ledger."""

import asyncio
import contextlib
import signal
import sqlite3
from pathlib import Path

from fiamme import Bus
from fiamme.bus.ledger.queries import TABLE, schema_name
from fiamme.client import core_of
from fiamme.protocols.settings.addresses import is_postgres
from tests.support import eventually

from .workers import Worker
from .world import World

# No unique key: a second commit must show as a second row.
RESULTS = "CREATE TABLE IF NOT EXISTS results (agent text, n integer, text text)"


def record(ctx, agent, n, text=""):
    row = {"agent": agent, "n": n, "text": text}
    ctx.db.stage("INSERT INTO results VALUES (:agent, :n, :text)", row)


class Site:
    """Use it with `async with`, which opens `bus` and kills the workers at the end."""

    def __init__(self, folder, url, ledger, config):
        self.folder, self.url, self.ledger, self.config = Path(folder), url, ledger, config
        self.world = World(self.folder / "world")
        self.workers = []
        self.bus = Bus(url, ledger=ledger, config=config)

    async def __aenter__(self):
        await self.bus.__aenter__()
        return self

    async def __aexit__(self, *_):
        for worker in self.workers:
            worker.kill()
        await self.bus.__aexit__()

    def start(self, *makers, url=None, ledger=None, patches=(), die_at=None, **timing):
        """`timing` overrides `[worker]` settings."""
        config = self.config | {"worker": self.config.get("worker", {}) | timing}
        options = {"url": url or self.url, "ledger": ledger or self.ledger, "config": config}
        folder = self.folder / "workers" / str(len(self.workers))
        worker = Worker(folder, self.world, makers, options, patches=patches, die_at=die_at)
        self.workers.append(worker)
        return worker

    def query(self, sql):
        """Read on a connection of its own. Fiamme's tables are written `fiamme.name`."""
        schema = schema_name(self.config.get("namespace", "fiamme"))
        if is_postgres(self.ledger):
            import psycopg

            with psycopg.connect(self.ledger, autocommit=True) as connection:
                return connection.execute(TABLE.sub(rf"{schema}_ledger.\1", sql)).fetchall()
        # Read-only, so that recovering the log of a killed worker is left to the next one.
        address = f"{Path(self.ledger).as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, timeout=30, uri=True)) as connection:
            return connection.execute(TABLE.sub(rf"{schema}__\1", sql)).fetchall()

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]

    def results(self):
        return sorted(self.query("SELECT agent, n FROM results"))

    def claims_of(self, worker):
        owners = f"SELECT id FROM fiamme.workers WHERE pid = {worker.pid} AND state = 'running'"
        return self.count(f"fiamme.work WHERE owner IN ({owners})")

    @property
    def jetstream(self):
        return core_of(self.bus).broker.jetstream

    @property
    def stream(self):
        return core_of(self.bus).broker.names.stream("default")

    async def freeze(self, worker):
        """SIGSTOP between two writes. One frozen with SQLite's write lock stops the others too."""
        with contextlib.ExitStack() as stack:
            if not is_postgres(self.ledger):
                stack.enter_context(self.write_lock())
            worker.send(signal.SIGSTOP)
            await eventually(lambda: worker.is_frozen)

    @contextlib.contextmanager
    def write_lock(self):
        with contextlib.closing(sqlite3.connect(self.ledger, timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    async def seen(self, name, count=1):
        await eventually(lambda: self.world.count(name) >= count)

    async def settled(self, timeout=30):
        """Wait until every message is finished or held, and none can come again."""
        await eventually(self.is_settled, timeout)

    async def is_settled(self):
        before = await self._deliveries()
        if before is None:
            return False
        unfinished = "SELECT 1 FROM fiamme.work WHERE state <> 'held'"
        waiting = f"({unfinished} UNION ALL SELECT 1 FROM fiamme.outbox) AS waiting"
        if await asyncio.to_thread(self.count, waiting):
            return False
        return before == await self._deliveries()

    async def _deliveries(self):
        """How many each consumer has had, or None while the broker owes any."""
        counts = {}
        for consumer in await self.jetstream.consumers(self.stream):
            delivered, pattern = consumer["delivered"], consumer["config"]["filter_subject"]
            if consumer["num_ack_pending"] or consumer["num_pending"]:
                return None
            # `num_pending` lags the stream by a moment.
            if await self.jetstream.first(self.stream, pattern, delivered["stream_seq"]):
                return None
            counts[consumer["name"]] = delivered["consumer_seq"]
        return counts or None
