"""A user's project folder, with its broker and its ledger, and the work that a version leaves."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

from tests.support import wait_until

from .versions import PROGRAMS

# Orders have no dedup window, so only the ledger can stop their repeats.
SETTINGS = """
url = "{url}"
ledger = "{ledger}"
namespace = "{namespace}"
day_starts = "{day_starts:%H:%M}"

[defaults]
dedup_window = "1h"

[subjects."orders.>"]
dedup_window = "off"

[worker]
settle = "100ms"
longest_retry = "1s"
"""
COMMITTED_BEFORE_CLOSING = {
    "order 1",
    "note ship 1",
    "note sweep",
    "report sales",
    "report costs",
    "research sun (Find the price)",
    "research tide (Find the price)",
    "turn 0 after 0",
    "offer accepted",
}


class Project:
    """`ledger` is a PostgreSQL URL, or None for SQLite. The programs run in `folder`."""

    def __init__(self, folder, broker, ledger=None, namespace="fiamme"):
        self.folder, self.broker = folder, broker
        self.ledger = ledger or str(folder / "ledger.db")
        self.sessions = {}
        # The day turns over twelve hours from now, so no test crosses into another period.
        day_starts = datetime.now(UTC) + timedelta(hours=12)
        folder.mkdir(exist_ok=True)
        (folder / "fiamme.toml").write_text(
            SETTINGS.format(
                url=broker.url, ledger=self.ledger, namespace=namespace, day_starts=day_starts
            )
        )

    def acts(self, prefix=""):
        """What the shop's steps and effects did, sorted."""
        lines = (self.folder / "acts").read_text().splitlines()
        return sorted(line for line in lines if line.startswith(prefix))

    def commits(self, prefix=""):
        """What the shop's handlers committed, sorted."""
        with closing(self._connect()) as connection:
            rows = connection.execute("SELECT what FROM commits").fetchall()
        return sorted(what for (what,) in rows if what.startswith(prefix))

    def leave_work(self, version):
        """Run the shop until it has work in every state, and kill it. This restarts the broker."""
        with version.started(
            PROGRAMS / "start_work.py",
            cwd=self.folder,
            env={"SHOP_STALLS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as worker:
            self.sessions = json.loads(worker.stdout.readline())
            wait_until(lambda: set(self.commits()) >= COMMITTED_BEFORE_CLOSING)
            wait_until(lambda: self.commits("tick"))
            # With the broker away, the last handler's messages stay in the outbox.
            self.broker.stop()
            print("close", file=worker.stdin, flush=True)
            wait_until(lambda: self.commits("closed"))
        killed = time.monotonic()
        self.broker.start()
        version.python(PROGRAMS / "add_backlog.py", self.ledger, cwd=self.folder)
        # Once the one-second delays are over, reports stop changing.
        wait_until(lambda: time.monotonic() > killed + 1)

    def _connect(self):
        if not self.ledger.startswith("postgresql:"):
            return sqlite3.connect(self.ledger)
        import psycopg

        return psycopg.connect(self.ledger)
