import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from fiamme import FiammeError, InDoubt, once
from fiamme.agents.once import Job
from fiamme.bus import once as once_ledger
from fiamme.bus.config import load_project
from fiamme.bus.ledger.blocking import SyncLedger
from fiamme.bus.store import incidents, processes, runs


class Post(msgspec.Struct):
    url: str


@pytest.fixture
def sqlite(tmp_path):
    return str(tmp_path / "once.db")


@pytest.fixture
def next_day(monkeypatch):
    def move():
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 86400)

    return move


def never():
    pytest.fail("it ran again")


def fail(ledger, **options):
    with pytest.raises(ZeroDivisionError):
        once("job", lambda: 1 / 0, ledger=ledger, **options)


def doubts(ledger):
    with SyncLedger(ledger, "fiamme") as store:
        return store.read(lambda tx: incidents.listing(tx, closed=False, limit=10))


async def test_a_repeat_gets_the_stored_result_with_a_loop_running(ledger):
    def post() -> Post:
        return Post("/1")

    assert once("post", post, ledger=ledger) == Post("/1")
    assert once("post", never, returns=Post, ledger=ledger) == Post("/1")
    assert once("other", lambda: 2, ledger=ledger) == 2


def test_racing_callers_all_get_the_one_result(ledger):
    calls, together = [], threading.Barrier(8)

    def work():
        calls.append(1)
        time.sleep(0.1)
        return threading.get_ident()

    def race(_):
        together.wait()
        return once("job", work, ledger=ledger)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(race, range(8)))) == len(calls) == 1


@pytest.mark.parametrize("happened", [True, False])
def test_an_exception_leaves_doubt_until_a_person_says(ledger, happened):
    fail(ledger)
    [doubt] = doubts(ledger)
    with pytest.raises(InDoubt, match=f"ZeroDivisionError.*resume {doubt.id[:12]}"):
        once("job", never, ledger=ledger)
    once_ledger.resume(load_project(ledger=ledger), doubt.id[:12], happened)
    assert once("job", lambda: "ran", ledger=ledger) == (None if happened else "ran")
    assert not doubts(ledger)


def test_an_old_answer_does_not_settle_a_new_doubt(sqlite):
    fail(sqlite)
    [old] = doubts(sqlite)
    fail(sqlite, retry_failed=True)
    once_ledger.resume(load_project(ledger=sqlite), old.id, False)
    with pytest.raises(InDoubt):
        once("job", never, ledger=sqlite)


def test_a_harmless_exception_leaves_no_doubt(sqlite):
    fail(sqlite, not_done_on=ArithmeticError)
    assert once("job", lambda: 1, ledger=sqlite) == 1


def test_each_period_runs_once(sqlite, next_day):
    assert [once("job", lambda n=n: n, period="day", ledger=sqlite) for n in (1, 2)] == [1, 1]
    next_day()
    assert once("job", lambda: 3, period="day", ledger=sqlite) == 3


@pytest.mark.parametrize("way_on", ["happened", "cancel", "retry"])
def test_yesterdays_doubt_stops_today(sqlite, next_day, way_on):
    fail(sqlite, period="day")
    next_day()
    with pytest.raises(InDoubt):
        once("job", never, period="day", ledger=sqlite)
    project, [doubt] = load_project(ledger=sqlite), doubts(sqlite)
    if way_on == "happened":
        once_ledger.resume(project, doubt.id, True)
    elif way_on == "cancel":
        once_ledger.cancel(project, doubt.id)
    assert once("job", lambda: 1, period="day", retry_failed=way_on == "retry", ledger=sqlite) == 1
    assert not doubts(sqlite)


def test_cancelling_does_not_let_the_same_work_run_again(sqlite):
    fail(sqlite)
    once_ledger.cancel(load_project(ledger=sqlite), doubts(sqlite)[0].id)
    with pytest.raises(InDoubt):
        once("job", never, ledger=sqlite)


def test_a_run_on_another_host_has_a_lease_and_may_still_bring_good_news(ledger, monkeypatch):
    job = Job(load_project(ledger=ledger), "job", None)
    with SyncLedger(ledger, "fiamme") as far, SyncLedger(ledger, "fiamme") as near:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(processes, "this_machine", lambda: "another")
            run = job.begin(far, retry=False).run
        assert job.begin(near, retry=True).action == "running"
        far.write(lambda tx: runs.beat(tx, -1))
        assert job.begin(near, retry=False).action == "doubt"
        far.write(lambda tx: runs.end(tx, "job", run, "done", b"5", ""))
    assert (once("job", never, ledger=ledger), doubts(ledger)) == (5, [])


async def coroutine(): ...


@pytest.mark.parametrize(
    ("key", "fn", "period", "said"),
    [
        ("", never, None, "not empty"),
        (None, never, None, "needs a key"),
        ("job", never, "daily", "period"),
        ("job", "result", None, "not its result"),
        ("job", lambda x: x, None, "no arguments"),
        ("job", coroutine, None, "cannot await"),
        ("job", lambda: coroutine(), None, "cannot await"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_doubt(sqlite, key, fn, period, said):
    with pytest.raises(FiammeError, match=said):
        once(key, fn, period=period, ledger=sqlite)
    assert once("job", lambda: 1, ledger=sqlite) == 1


def test_it_does_not_wait_for_itself(sqlite):
    with pytest.raises(FiammeError, match="inside itself"):
        once("job", lambda: once("job", never, ledger=sqlite), ledger=sqlite)


def test_a_result_that_cannot_be_stored_is_still_done(sqlite, caplog):
    result = object()
    assert once("job", lambda: result, ledger=sqlite) is result
    assert once("job", never, ledger=sqlite) is None
    assert "cannot be stored" in caplog.text
