"""What a PostgreSQL transaction costs in round trips, and what happens when one is cut short."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from fiamme.bus.ledger import locks
from fiamme.bus.ledger.database import Unavailable
from fiamme.bus.ledger.migrations import connect, migrate
from fiamme.bus.ledger.pipeline import Pipeline
from fiamme.bus.ledger.transaction import transact
from fiamme.bus.ledger.user_sql import Statement
from fiamme.bus.store import attempts, claims, effects, work
from fiamme.bus.store.claims import InboundMessage, Subscription
from fiamme.bus.store.journal import Entries
from fiamme.bus.store.leases import Lease
from fiamme.protocols.replay import Record
from fiamme.protocols.wire import headers, identity
from fiamme.protocols.wire.outgoing import Outgoing
from tests.chaos.cluster import through
from tests.support import Proxy, wait_until


@pytest.fixture
def open_database():
    opened = []

    def open(url, **options):
        opened.append(connect(url, "fiamme", **options))
        migrate(opened[-1], url)
        return opened[-1]

    yield open
    for each in opened:
        each.close()


def message(n):
    envelope = identity.task("in", b"", "text/plain", 1e9, key=str(n))
    subscription = Subscription("agent", "default", 60.0)
    block = headers.render(envelope)
    return InboundMessage(subscription, "in", envelope, block, b"", 1, serial=str(n))


@pytest.mark.parametrize("count", [1, 300])
def test_the_usual_transactions_take_two_at_most(database, open_database, monkeypatch, count):
    ledger, trips, exchange = open_database(database), [], Pipeline.exchange
    monkeypatch.setattr(Pipeline, "exchange", lambda *a: trips.append(exchange(*a)))

    def cost(operation, items):
        trips.clear()
        return transact(ledger, lambda tx: operation(tx, items), "worker")[0], len(trips)

    [claimed], admitting = cost(claims.receive, [[message(n) for n in range(count)]])
    _, saving = cost(attempts.checkpoint, [(claim, Entries(tokens=1)) for claim in claimed])
    ids = [effects.EffectId("agent", "pay", 1, str(n)) for n in range(count)]
    policy = effects.Policy(False, False, 0)
    pairs = zip(ids, claimed, strict=True)
    _, beginning = cost(effects.begin, [effects.Request(e, policy, c, None) for e, c in pairs])
    _, ending = cost(effects.end_all, [effects.Ending(id, 1, "done") for id in ids])
    staged = [Outgoing("out", b"", b"")], [Statement("SELECT 1", {}, 1)] * 3
    successes = [attempts.Success(work.Completion(c, 1.0), None, False, *staged) for c in claimed]
    committed, committing = cost(attempts.commit, successes)

    assert committed == [True] * count
    assert (admitting, saving, beginning, ending, committing) == (2, 1, 2, 1, 2)


def test_a_lost_claim_fails_alone_among_those_that_were_assumed(database, open_database):
    ledger = open_database(database)
    [claimed], _ = transact(ledger, lambda tx: claims.receive(tx, [[message(0), message(1)]]), "a")
    transact(ledger, lambda tx: work.give_back(tx, claimed[:1]), "a")
    steps = [(c, Entries([Record(c.seq, "step", "draft", 1.0, 2.0, b"1")])) for c in claimed]

    stored, _ = transact(ledger, lambda tx: attempts.checkpoint(tx, steps), "a")

    assert stored == [False, True]
    assert ledger.run_sql("SELECT handling FROM fiamme.steps", {}) == [(claimed[1].seq,)]


def test_a_takeover_ends_the_transaction_that_a_lost_worker_left_open(database, open_database):
    theirs, ours = open_database(database), open_database(database)
    lost, lease = Lease(0.01), Lease(60)
    transact(theirs, lost.before_commit, lost.id)
    [claimed], _ = transact(theirs, lambda tx: claims.receive(tx, [[message(0)]]), lost.id)

    def stay_open(tx):
        work.keep(tx, claimed)
        tx.database.run_sql("SELECT pg_sleep(10)", {})

    def is_taken_over():
        transact(ours, lease.before_commit, lease.id)
        transact(ours, lease.take_over, lease.id)
        return ours.run_sql("SELECT state FROM fiamme.work", {}) == [("ready",)]

    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(transact, theirs, stay_open, lost.id)
        wait_until(
            lambda: ours.run_sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'", {})
        )
        wait_until(is_taken_over)
        with pytest.raises(Unavailable):
            stuck.result()


def test_many_keys_take_few_of_the_servers_locks(database, application, open_database):
    def lock_many(tx):
        for n in range(10 * locks.MOST_KEYS):
            tx.lock("kind", str(n))
        return tx.database.run_sql("SELECT 1 FROM pg_locks WHERE pid = pg_backend_pid()", {})

    assert len(transact(open_database(database), lock_many, None)[0]) < 2 * locks.MOST_KEYS


def test_a_whole_kind_waits_for_the_holder_of_one_key(database, open_database, monkeypatch):
    monkeypatch.setattr("fiamme.bus.ledger.transaction.MOST_RUNS", 1)
    first, second = open_database(database), open_database(database)

    def lock(*keys):
        transact(second, lambda tx: tx.lock("kind", *keys), None)

    def hold_one(tx):
        tx.lock("kind", "held")
        tx.value("read_meta", name="id")
        lock("other")
        with pytest.raises(Unavailable, match="locked"):
            lock(*map(str, range(locks.MOST_KEYS + 1)))

    transact(first, hold_one, None)


def note(tx):
    tx.run("write_meta", name="note", value="written")


def test_a_commit_that_arrives_after_it_was_given_up_fails(
    postgres, database, application, open_database
):
    def sessions():
        sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        return application.execute(sql).fetchone()[0]

    with Proxy(postgres.port) as proxy:
        ledger = open_database(through(proxy, database), silence=0.3)
        ledger._url = database  # only the connection that is open now goes through the proxy
        proxy.blackhole()
        with pytest.raises(Unavailable, match="no answer"):
            transact(ledger, note, None)
        assert sessions() == 3
        proxy.heal()
        wait_until(lambda: sessions() == 2)

    assert ledger.run("read_meta", {"name": "note"}) == []


def test_a_connection_that_the_server_has_ended_is_replaced(database, application, open_database):
    ledger = open_database(database)
    application.execute("SELECT pg_terminate_backend(%s, 5000)", [ledger.info().backend_pid])

    transact(ledger, note, None)

    assert ledger.run("read_meta", {"name": "note"}) == [("written",)]


def test_the_time_is_the_servers_when_a_clock_has_jumped(database, open_database):
    ledger = open_database(database)
    ledger._offset += 3600

    def times(tx):
        return tx.now, tx.database.run_sql("SELECT $NOW", {})[0][0]

    ours, theirs = transact(ledger, times, None)[0]
    assert abs(ours - theirs) < 60


def test_a_parameter_that_cannot_be_sent_leaves_the_connection_usable(database, open_database):
    ledger = open_database(database)

    with pytest.raises(psycopg.DataError):
        transact(ledger, lambda tx: (note(tx), tx.run("read_meta", name="\0")), None)

    assert transact(ledger, lambda tx: tx.run("read_meta", name="note"), None)[0] == []
