"""Transactions that run side by side give a result that running them in turn could give."""

import ast
import re
import sys
from pathlib import Path

import pytest

from fiamme.bus import store
from fiamme.bus.ledger import postgres as driver
from fiamme.bus.ledger.queries import queries
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import incidents

from .races import OTHERS, TRANSITIONS
from .racing import Track

HELPERS = ("lock", "_lock", "_lock_and_read")
EARLY = {"verdicts.stop_all"}
"""These take at once, to save retries, locks that another guard takes anyway."""
GUARDS = [(guard, name) for name, race in OTHERS.items() for guard in race.guards.split()]


@pytest.fixture(scope="module")
def track(postgres):
    url = postgres.new_database()
    track = Track(url)
    yield track
    track.close()
    postgres.drop_database(url)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*TRANSITIONS, *OTHERS])
def test_no_forced_order_gives_a_new_result(track, name):
    anomaly = track.anomaly((TRANSITIONS | OTHERS)[name])
    assert not anomaly, anomaly


@pytest.mark.parametrize(("guard", "name"), GUARDS)
def test_a_race_goes_wrong_without_its_guard(track, monkeypatch, guard, name):
    remove(guard, monkeypatch)

    assert track.anomaly(OTHERS[name])


def test_every_guard_has_a_race_that_needs_it():
    guards = {name for name, query in queries().items() if re.search(r"\$\w*LOCK", query.sql)}
    for file in Path(store.__file__).parent.glob("*.py"):
        guards |= set(
            re.findall(r'tx\.(?:expect|assume)\(\s*\w+,\s*"(\w+)"', text := file.read_text())
        )
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef) and node.name not in HELPERS:
                calls = [ast.unparse(n.func) for n in ast.walk(node) if isinstance(n, ast.Call)]
                if any(call.rpartition(".")[2] in HELPERS for call in calls):
                    guards.add(f"{file.stem}.{node.name}")

    assert guards - EARLY == {guard for guard, _ in GUARDS}, "add a race for it to races.py"


def remove(guard, monkeypatch):
    """A guard is a query that locks rows or is expected to give some, or a function's locks."""
    statement = driver._statement

    def without_row_locks(query, schema, writing, *rest):
        return statement(query, schema, writing and query != guard, *rest)

    def unless_it_is_the_guard(check):
        def maybe_check(tx, count, query, rows=(), /, **params):
            if query == guard and "$LOCK" not in queries()[query].sql:
                tx.database.run(query, params, rows)
            else:
                check(tx, count, query, rows, **params)

        return maybe_check

    def unless_called_by_the_guard(lock):
        def maybe_lock(*arguments, **options):
            frame = sys._getframe(1)
            while frame.f_code.co_name in HELPERS:
                frame = frame.f_back
            if f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}" != guard:
                lock(*arguments, **options)

        return maybe_lock

    monkeypatch.setattr(driver, "_statement", without_row_locks)
    for name in ("expect", "assume"):
        monkeypatch.setattr(Transaction, name, unless_it_is_the_guard(getattr(Transaction, name)))
    for owner in (Transaction, incidents):
        monkeypatch.setattr(owner, "lock", unless_called_by_the_guard(owner.lock))
