"""A ledger that cannot be written, must not be written, or is written by many at once."""

import contextlib
import ctypes
import os
import resource
import sqlite3
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

from fiamme import Agent
from fiamme.bus.ledger import sqlite
from fiamme.bus.ledger.queries import schema_name
from fiamme.client import core_of
from tests.chaos.patches import replace, short_ack_wait
from tests.support import eventually

from .agents import archivist, clerk, gated_clerk, once_each

pytestmark = pytest.mark.once_only


async def deliveries(site):
    """How many times the clerk has been sent a job, and how many jobs it has not acknowledged."""
    consumer = core_of(site.bus).broker.names.consumer("clerk", "jobs")
    info = await site.jetstream.consumer_info(site.stream, consumer)
    return info["delivered"]["consumer_seq"], info["num_ack_pending"] + info["num_pending"]


async def ride_out(site, trouble, message):
    """The trouble meets one job at its commit, and another at its claim."""
    worker = await site.start(gated_clerk, archivist, patches=[short_ack_wait]).ready()
    await site.bus.publish("jobs", 1)
    await site.seen("started")

    async def job_1_was_acknowledged():
        return await deliveries(site) == (1, 0)

    await eventually(job_1_was_acknowledged)

    async def job_2_came_again():
        return (await deliveries(site))[0] > 2

    with trouble(site, worker):
        site.world.add("go", 1)
        await site.bus.publish("jobs", 2)
        await worker.says(message)
        await eventually(job_2_came_again)
        assert (await deliveries(site))[1] == 1
        assert site.results() == []
    await site.settled()

    assert site.results() == once_each(1, 2)
    assert site.world.entries("started") == ["1", "2"]
    await worker.says("the ledger can be written again")
    assert "Traceback" not in worker.log


@contextlib.contextmanager
def full_disk(site, worker):
    """No file can be written past its first page, which leaves room for the log."""
    before = resource.prlimit(worker.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (4096, before[1]))
    yield
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only_database(site, _):
    import psycopg

    def switch(setting):
        name = connection.info.dbname
        connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {setting}")

    with psycopg.connect(site.ledger, autocommit=True) as connection:
        switch("on")
        connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        yield
        switch("off")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
async def test_a_full_disk(sqlite_site):
    await ride_out(sqlite_site, full_disk, "disk is not full")


async def test_a_locked_ledger(sqlite_site):
    await ride_out(sqlite_site, lambda site, _: site.write_lock(), "is locked by another process")


async def test_a_read_only_database(postgres_site):
    await ride_out(postgres_site, read_only_database, "read-only")


def bound_by_file_modes():
    """Root ignores them, unless it gives up its capabilities."""
    if os.geteuid() == 0:
        version_3, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, nothing) == 0


async def used_ledger(site):
    """It has handled job 1 and been closed, and job 2 is waiting."""
    await site.bus.publish("jobs", 1)
    worker = await site.start(clerk, archivist).ready()
    await site.settled()
    assert await worker.stop() == 0
    await site.bus.publish("jobs", 2)
    return Path(site.ledger)


async def test_a_read_only_file(sqlite_site):
    site = sqlite_site
    file = await used_ledger(site)
    file.chmod(0o444)

    worker = site.start(clerk, archivist, patches=[bound_by_file_modes])
    await worker.says("is read-only")
    assert await deliveries(site) == (1, 1)
    file.chmod(0o644)

    await site.settled(10)
    assert site.results() == once_each(1, 2)


def not_a_database(file, _):
    file.write_text("Dear diary,\n" * 1000)


def cut_short(file, _):
    os.truncate(file, file.stat().st_size // 2)


def with_a_page_of_zeros(file, schema):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        sql = f"SELECT rootpage FROM sqlite_master WHERE name = '{schema}__inbox'"
        [(page,)], [(size,)] = connection.execute(sql), connection.execute("PRAGMA page_size")
    with file.open("r+b") as opened:
        opened.seek((page - 1) * size)
        opened.write(bytes(size))


def from_a_newer_version(file, schema):
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.execute(f"UPDATE {schema}__meta SET value = '999' WHERE name = 'version'")


def from_a_newer_version_that_crashed(file, schema):
    """Its last writes are in the write-ahead log, which closing a connection would fold in."""
    log = Path(f"{file}-wal")
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.execute(f"UPDATE {schema}__meta SET value = '999' WHERE name = 'version'")
        left = {path: path.read_bytes() for path in (file, log)}
    for path, content in left.items():
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (not_a_database, "is corrupt"),
        (cut_short, "is corrupt"),
        (with_a_page_of_zeros, "is corrupt"),
        (from_a_newer_version, "from a newer Fiamme"),
        (from_a_newer_version_that_crashed, "from a newer Fiamme"),
    ],
)
async def test_a_ledger_that_cannot_be_trusted_is_refused_and_left_as_it_is(
    sqlite_site, namespace, spoil, message
):
    file = await used_ledger(sqlite_site)
    spoil(file, schema_name(namespace))
    before = file.read_bytes()

    worker = sqlite_site.start(clerk)

    assert await worker.ended() == 1
    [line] = worker.log.splitlines()
    assert message in line
    assert str(file) in line
    untouched = file.read_bytes() == before
    assert untouched
    assert await deliveries(sqlite_site) == (1, 1)


def start_together(world):
    world.add("waiting", os.getpid())
    while world.count("waiting") < 10:
        time.sleep(0.001)


async def test_ten_replicas_set_up_one_ledger_together(site):
    barrier = partial(start_together, site.world)
    workers = [site.start(clerk, archivist, patches=[barrier]) for _ in range(10)]
    for worker in workers:
        await worker.ready()

    await site.bus.publish_many("jobs", range(50))
    await site.settled()

    assert site.results() == once_each(*range(50))
    assert [worker.status for worker in workers] == [None] * 10


def watch_sqlite(world):
    """Note every commit and checkpoint. Checkpoints are frequent and slow, to invite a clash."""

    class Watched(sqlite3.Connection):
        def execute(self, sql, *values):
            if sql == "COMMIT":
                [(automatic,)] = super().execute("PRAGMA wal_autocheckpoint")
                world.add("sqlite", "commit that may checkpoint" if automatic else "commit")
            if "wal_checkpoint" not in sql:
                return super().execute(sql, *values)
            world.add("sqlite", "checkpoint begins")
            try:
                time.sleep(0.005)
                return super().execute(sql)
            finally:
                world.add("sqlite", "checkpoint ends")

    replace(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    replace(sqlite, "CHECKPOINT_SECONDS", 0.05)


def sink(world):
    agent = Agent("sink")

    @agent.on("loads")
    async def take(_: bytes):
        world.add("taken", 1)

    return agent


async def test_checkpoints_overlap_no_write_and_keep_the_log_short(sqlite_site):
    site, load, sent = sqlite_site, bytes(8000), 0
    for _ in range(3):
        await site.start(sink, patches=[partial(watch_sqlite, site.world)]).ready()

    while sent < 3000 or site.world.entries("sqlite").count("checkpoint ends") < 40:
        sent += len(await site.bus.publish_many("loads", [load] * 200, dedup=False))
        await site.seen("taken", sent - 400)
    await site.settled()

    events = site.world.entries("sqlite")
    assert set(events) == {"commit", "checkpoint begins", "checkpoint ends"}
    following = {after for event, after in pairwise(events) if event == "checkpoint begins"}
    assert following == {"checkpoint ends"}
    # Every load passed through the log, whose file keeps the greatest size that it had.
    assert os.path.getsize(f"{site.ledger}-wal") < sent * len(load) / 2
