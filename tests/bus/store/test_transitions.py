"""Every row of the lifecycle's table, tried from every state, on both ledgers."""

import re
import time
from itertools import product
from pathlib import Path

import pytest

from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.ledger.queries import queries
from fiamme.bus.ledger.user_sql import Statement
from fiamme.bus.store import attempts, claims, work
from fiamme.bus.store.claims import InboundMessage, Subscription
from fiamme.protocols.lifecycle import TRANSITIONS, State, diagram
from fiamme.protocols.wire import headers, identity

ROOT = Path(__file__).parents[3]
STORED = [state for state in State if state is not State.NEW]


class Message:
    """One message, whose row the test puts into any state behind the store's back."""

    def __init__(self, tx, name):
        self.tx, self.name = tx, name
        envelope = identity.task("in", name.encode(), "text/plain", round(time.time(), 6))
        subscription = Subscription("agent", "default", 3600.0)
        self.inbound = InboundMessage(
            subscription, "in", envelope, headers.render(envelope), b"", 1
        )
        [[self.claim]] = claims.receive(tx, [[self.inbound]])

    def sql(self, text, **params):
        return self.tx.database.run_sql(text, {"seq": self.claim.seq, **params})

    def force(self, state):
        """The owner, incident and serial key fit every transition, so only its guard can refuse."""
        change = "UPDATE fiamme.work SET state = :state, incident = :name, serial = :name"
        self.sql(f"{change} WHERE seq = :seq", state="claimed", name=self.name)
        self.sql(
            "UPDATE fiamme.work SET owner = :name, parked_at = 1 WHERE seq = :seq", name=self.name
        )
        self.row = work.load(self.tx, self.claim.seq)
        if state is State.DONE:
            work.commit(self.tx, [work.Completion(self.claim, 1.0)])
        elif state is State.SKIPPED:
            work.skip(self.tx, self.row, "", whole_session=False)
        else:
            self.sql(f"{change} WHERE seq = :seq", state=str(state), name=self.name)
            self.row = work.load(self.tx, self.claim.seq)

    def snapshot(self):
        where = "WHERE id = :id"
        found = self.sql(f"SELECT state, * FROM fiamme.work {where}", id=self.claim.envelope.id)
        found += self.sql(f"SELECT outcome, * FROM fiamme.inbox {where}", id=self.claim.envelope.id)
        [row] = found
        return row


MOVES = {
    "admit": lambda m: claims.receive(m.tx, [[m.inbound]]),
    "claim": lambda m: work.claim(m.tx, [(m.claim.seq,)]),
    "commit": lambda m: work.commit(m.tx, [work.Completion(m.claim, 1.0)]),
    "postpone": lambda m: work.postpone(m.tx, m.row, 5, "failed"),
    "queue_behind": lambda m: work.queue_behind(m.tx, m.row, "other"),
    "give_back": lambda m: work.give_back(m.tx, [m.claim]),
    "take_back": lambda m: work.take_back(m.tx, m.name, crashed=True),
    "park": lambda m: work.park(m.tx, m.row, 5.0, 0.0),
    "unpark": lambda m: work.unpark(m.tx, [(m.claim.seq,)]),
    "hold": lambda m: work.hold(m.tx, [work.Hold(m.row, "incident", "why")]),
    "resume": lambda m: work.resume(m.tx, [(m.claim.seq,)]),
    "unblock": lambda m: work.unblock(m.tx, m.name),
    "step_back": lambda m: work.step_back(m.tx, m.row),
    "promote": lambda m: work.promote(m.tx, m.claim.seq),
    "commit_with": lambda m: work.commit_with(m.tx, m.row, work.Completion(m.claim, 1.0)),
    "skip": lambda m: work.skip(m.tx, m.row, "why", whole_session=False),
}
WRONG = AssertionError, ValueError  # a snapshot raises the latter if it finds no row, or two
FENCED = {
    name: MOVES[name]
    for name in ("commit", "postpone", "queue_behind", "give_back", "park", "hold", "skip")
} | {"set_isolated": lambda m: work.set_isolated(m.tx, m.claim, True)}


@pytest.fixture
def write(ledger):
    with SyncLedger(ledger, "fiamme") as store:
        yield store.write


def test_a_transition_moves_a_message_from_its_sources_and_from_nowhere_else(write):
    def try_all(tx):
        for name, transition in TRANSITIONS.items():
            for state in STORED:
                message = Message(tx, f"{name} {state}")
                message.force(state)
                before = message.snapshot()
                MOVES[name](message)
                if state in transition.sources:
                    assert message.snapshot()[0] in transition.targets, message.name
                else:
                    assert message.snapshot() == before, message.name

    assert MOVES.keys() == TRANSITIONS.keys()
    write(try_all)


@pytest.mark.parametrize("reclaimed", [False, True])
@pytest.mark.parametrize("name", FENCED)
def test_a_write_changes_nothing_once_its_claim_is_lost(write, name, reclaimed):
    def try_late(tx):
        message = Message(tx, f"{name} {reclaimed}")
        message.force(State.CLAIMED)
        work.take_back(tx, message.name, crashed=False)
        if reclaimed:
            assert work.claim(tx, [(message.claim.seq,)])
        before = message.snapshot()
        FENCED[name](message)
        assert message.snapshot() == before

    write(try_late)


def test_a_message_steps_back_only_if_it_has_not_been_claimed_since(write):
    def try_late(tx):
        message = Message(tx, "stale")
        message.force(State.READY)
        work.give_back(tx, work.claim(tx, [(message.claim.seq,)]))
        work.step_back(tx, message.row)
        assert message.snapshot()[0] == State.READY

    write(try_late)


def test_a_users_sql_does_not_run_once_the_claim_is_lost(write):
    def commit_late(tx):
        late, timely = Message(tx, "late"), Message(tx, "timely")
        late.force(State.CLAIMED)
        work.take_back(tx, late.name, crashed=False)
        fails, passes = (
            Statement(f"DELETE FROM {t} WHERE 1 = 0", {}) for t in ("no_such_table", "notes")
        )
        tx.database.run_sql("CREATE TEMPORARY TABLE notes (text TEXT)", {})
        successes = [
            attempts.Success(work.Completion(message.claim, 1.0), None, False, [], [statement])
            for message, statement in ((late, fails), (timely, passes))
        ]
        return attempts.commit(tx, successes)

    assert write(commit_late) == [False, True]


GUARD = re.compile(
    r"(?:WHERE|AND) ((?:w\.)?(?:state = \S+\b'?|fence = \S+\b)|\(seq, fence\) IN \(.*?\))"
)
WRITES = re.findall(r"-- name: (\w+)", (ROOT / "bus/store/work.sql").read_text())


@pytest.mark.parametrize(
    ("name", "guard"),
    [
        pytest.param(name, guard, id=f"{name}: {guard[1]}")
        for name in WRITES
        if not queries()[name].sql.startswith("SELECT")
        for guard in GUARD.finditer(queries()[name].sql)
    ],
)
def test_one_of_those_tests_fails_without_any_guard(tmp_path, monkeypatch, name, guard):
    sql = f"{guard.string[: guard.start(1)]}true{guard.string[guard.end(1) :]}"
    monkeypatch.setitem(queries(), name, queries()[name]._replace(sql=sql))

    with SyncLedger(str(tmp_path / "l.db"), "fiamme") as store, pytest.raises(WRONG):
        test_a_transition_moves_a_message_from_its_sources_and_from_nowhere_else(store.write)
        test_a_message_steps_back_only_if_it_has_not_been_claimed_since(store.write)
        for move, reclaimed in product(FENCED, (False, True)):
            test_a_write_changes_nothing_once_its_claim_is_lost(store.write, move, reclaimed)


def test_only_the_work_module_changes_a_state():
    changes = r"(INSERT INTO|DELETE FROM) fiamme\.work\b|UPDATE fiamme\.work\s+SET state"
    writers = {name for name, query in queries().items() if re.search(changes, query.sql)}
    in_module = set(re.findall(r"-- name: (\w+)", (ROOT / "bus/store/work.sql").read_text()))
    assert writers and writers <= in_module
    assert all(callable(getattr(work, name)) for name in TRANSITIONS)


def test_the_architecture_page_shows_the_table():
    assert f"```mermaid\n{diagram()}\n```" in (ROOT / "docs/architecture.md").read_text()
