"""Running two transactions against each other on PostgreSQL, in every order that we can force.

One is stopped before each of its statements in turn. The other then runs until it ends or waits
for a lock. Whatever the order, the result must be one that running them one at a time gives.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import psycopg

from fiamme.bus.ledger.migrations import migrate
from fiamme.bus.ledger.postgres import Postgres
from fiamme.bus.ledger.transaction import transact

# What a user or a later transaction could tell apart. Numbers, times and random ids are left out.
STATE = """
    SELECT 'work', key, agent, w.state, owner, fence, failures, crashes, serial, reply, latest,
        (SELECT state FROM fiamme_ledger.incidents WHERE id = incident)
    FROM fiamme_ledger.work w;
    SELECT 'inbox', key, outcome, attempts, latest FROM fiamme_ledger.inbox;
    SELECT 'outbox', subject, owner, CASE WHEN subject LIKE 'answer%' THEN length(body) END
    FROM fiamme_ledger.outbox;
    SELECT 'staged', subject FROM fiamme_ledger.staged;
    SELECT 'incident', kind, state FROM fiamme_ledger.incidents;
    SELECT 'verdict', state, verdict::json->>'generation',
        json_array_length(verdict::json->'spared')
    FROM fiamme_ledger.verdicts;
    SELECT 'effect', name, key, state, turn, owner FROM fiamme_ledger.effects;
    SELECT 'event', kind FROM fiamme_ledger.events;
    SELECT 'session', messages, tokens FROM fiamme_ledger.sessions;
    SELECT 'worker', id, state FROM fiamme_ledger.workers;
    SELECT 'horizon', time FROM fiamme_ledger.horizons;
    SELECT 'stall', item, incident IS NULL FROM fiamme_ledger.stalls;
    SELECT 'question', answered FROM fiamme_ledger.questions;
    SELECT 'wait', state FROM fiamme_ledger.waits;
    SELECT 'user', n FROM results
"""


class Race(NamedTuple):
    prepare: Callable
    """Runs as worker `a`. What it returns is passed to both sides."""
    a: Callable
    b: Callable
    guards: str = ""
    """The guards without which this race goes wrong."""
    b_is: str = "b"
    a_may_pass: bool = False
    """`a` passes over rows that are locked, and then gives 0. Its next run takes them."""


class Stoppable(Postgres):
    """Calls `stop` before the statement or commit with the number `stop_at`."""

    stop_at, stop, steps = -1, None, 0

    def _step(self):
        self.steps += 1
        if self.steps == self.stop_at:
            self.run_sql("SELECT 1", {})  # sends what has queued
            self.stop()

    def send(self, *arguments):
        self._step()
        return super().send(*arguments)

    def expect(self, *arguments):
        self._step()
        super().expect(*arguments)

    def assume(self, *arguments):
        self._step()
        super().assume(*arguments)

    def commit(self):
        self._step()
        super().commit()


class Track:
    def __init__(self, url):
        self.observer = psycopg.connect(url, autocommit=True)
        self.observer.execute("CREATE TABLE results (n int)")
        self.databases = [Stoppable(url, "fiamme_ledger") for _ in range(2)]
        for database in self.databases:
            migrate(database, url)
        self.thread = ThreadPoolExecutor(1)
        tables = self.observer.execute(
            "SELECT schemaname || '.' || tablename FROM pg_tables "
            "WHERE schemaname IN ('fiamme_ledger', 'public') "
            "AND tablename NOT IN ('meta', 'counter', 'commits')"
        )
        self.clear = ";".join(f"DELETE FROM {table}" for (table,) in tables)

    def close(self):
        self.thread.shutdown()
        for connection in (self.observer, *self.databases):
            connection.close()

    def anomaly(self, race):
        """Describes the first forced order whose result no serial order gives, if there is one."""
        serial = [self.run(race, first, None) for first in (0, 1)]
        assert not [r for results, _ in serial for r in results if isinstance(r, Exception)]
        if race.a_may_pass:
            serial.append(self.run(race._replace(a=lambda tx, _: 0), 0, None))
        for first in (0, 1):
            for step in count(2):
                outcome = self.run(race, first, step)
                if outcome not in serial:
                    side = "ab"[first]
                    return f"{side} stopped at step {step}: {outcome}\nserially: {serial}"
                if self.databases[first].steps <= step:
                    break
        return None

    def run(self, race, first, stop_at):
        self.observer.execute(self.clear)
        given, _ = transact(self.databases[0], race.prepare, "a")

        def side(number):
            logic, owner = ((race.a, "a"), (race.b, race.b_is))[number]
            try:
                return transact(self.databases[number], lambda tx: logic(tx, given), owner)[0]
            except Exception as error:
                return error

        other = []

        def let_the_other_run():
            other.append(self.thread.submit(side, 1 - first))
            while not (other[0].done() or self.someone_waits()):
                time.sleep(0.001)

        stopped = self.databases[first]
        stopped.steps, stopped.stop_at, stopped.stop = 0, stop_at, let_the_other_run
        results = {first: side(first)}
        stopped.stop_at = None
        results[1 - first] = other[0].result() if other else side(1 - first)
        return (results[0], results[1]), self.state()

    def someone_waits(self):
        sql = (
            "SELECT 1 FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        return self.observer.execute(sql).fetchone()

    def state(self):
        cursor = self.observer.execute(STATE)
        rows = cursor.fetchall()
        while cursor.nextset():
            rows += cursor.fetchall()
        return sorted(rows, key=repr)
