"""Loops are stopped and real work runs to its end, side by side, in two processes that crash."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from fiamme import Bus
from fiamme.bus.ledger.queries import schema_name
from tests.support import wait_until

from . import agents

pytestmark = [pytest.mark.once_only, pytest.mark.exhaustive]

MOST_HANDLINGS = {
    "self": 9,
    "line": 11,
    "errors": 11,
    "quoting": 13,
    "stamped-self": 11,
    "stamped": 11,
    "thanks": 23,
    "envelope": 16,
    "retry": 16,
    "three": 5 * 3,
    "seven": 5 * 7,
    "double": 600,
    "forum": 600,
    "mesh": 600,
    "tree": 600,
}
AT_A_LIMIT = {"novel": 500, "poll": 9}
FINISHED = {
    "paging": 150,
    "shops": 751,
    "jobs": 1051,
    "review": 60,
    "shell": 201,
    "debug": 121,
    "fan": 5001,
    "return": 2001,
    "events": 200,
    "twice": 10_000,
}
FIRST = {"paging": {"query": "overdue invoices", "page": 1}, "events": 0}


async def publish(url, namespace):
    async with Bus(url, config=agents.settings(namespace)) as bus:
        for name in {*MOST_HANDLINGS, *AT_A_LIMIT, *FINISHED} - {"twice"}:
            await bus.publish(f"{name}.0", FIRST.get(name, "Please have a look at this report."))
        await bus.publish_many("twice.0", ["Please check this."] * 2000, dedup=False)


def test_loops_are_stopped_early_and_real_work_is_left_alone(nats, namespace, tmp_path):
    ledger = str(tmp_path / "ledger.db")
    marks = [tmp_path / f"crash-at-{place}" for place in ("paging.0-70", "review.1-21", "poll.0-3")]
    for mark in marks:
        mark.touch()
    asyncio.run(publish(nats.url, namespace))

    def start(half):
        return subprocess.Popen(
            [sys.executable, agents.__file__, nats.url, ledger, namespace, half]
        )

    def by_name(sql):
        name = "substr(subject, 1, instr(subject, '.') - 1)"
        with closing(sqlite3.connect(ledger)) as db:
            sql = sql.replace("fiamme.", f"{schema_name(namespace)}__").format(name=name)
            return dict(db.execute(f"{sql} GROUP BY 1"))

    def at_rest():
        for half, process in processes.items():
            if process.poll() is not None:
                processes[half] = start(half)
        if any(mark.exists() for mark in marks):
            return False
        done = by_name("SELECT {name}, count(*) FROM fiamme.inbox")
        stopped = by_name("SELECT {name}, count(*) FROM fiamme.incidents")
        unfinished = [name for name, count in FINISHED.items() if done.get(name, 0) < count]
        moving = by_name("SELECT {name}, count(*) FROM fiamme.work WHERE state <> 'held'")
        return not moving and stopped.keys() >= {*MOST_HANDLINGS, *AT_A_LIMIT, *unfinished}

    processes = {half: start(half) for half in "01"}
    try:
        wait_until(at_rest, timeout=110)
    finally:
        for process in processes.values():
            process.terminate()
            process.wait()

    done = by_name("SELECT {name}, count(*) FROM fiamme.inbox WHERE outcome = 'done'")
    incidents = by_name("SELECT {name}, group_concat(kind) FROM fiamme.incidents")
    assert incidents == dict.fromkeys(MOST_HANDLINGS, "loop") | dict.fromkeys(AT_A_LIMIT, "budget")
    assert {name: done[name] for name in FINISHED | AT_A_LIMIT} == FINISHED | AT_A_LIMIT
    assert {name: done[name] for name, most in MOST_HANDLINGS.items() if done[name] > most} == {}
