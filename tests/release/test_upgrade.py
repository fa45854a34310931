"""The release leaves work in every state and is killed. Today's code finishes it.

The tests of one ledger share a project. Each test touches only its own part of the work.
"""

import json
from collections import Counter

import pytest

import fiamme
from tests.support import NatsServer

from .comparing import changes
from .programs import shop
from .project import Project
from .versions import PROGRAMS, TODAY

TRACED = ("order", "article", "loop", "gather", "cancelled", "close")


def reports(version, project):
    lines = {name: ["trace", project.sessions[name]] for name in TRACED}
    lines |= {"incidents": ["incidents", "--all"], "outputs": ["outputs"]}
    results = version.commands([[*line, "--json"] for line in lines.values()], cwd=project.folder)
    assert [result for result in results if result["status"]] == []
    return {name: json.loads(result["stdout"]) for name, result in zip(lines, results, strict=True)}


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
)
def upgraded(request, release, nats_binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    on_postgres = request.param == "postgres"
    ledger = request.getfixturevalue("postgres").new_database() if on_postgres else None
    with NatsServer(folder / "broker", binary=nats_binary) as broker:
        project = Project(folder / "project", broker, ledger)
        project.leave_work(release)
        project.left = project.commits()
        project.release_reports = reports(release, project)
        project.todays_reports = reports(TODAY, project)
        TODAY.fiamme("run", PROGRAMS / "shop.py", "--until-idle", cwd=project.folder)
        yield project


@pytest.fixture
def project(upgraded, monkeypatch):
    monkeypatch.chdir(upgraded.folder)
    yield upgraded
    for lines in (upgraded.acts(), upgraded.commits()):
        assert [line for line, times in Counter(lines).items() if times > 1] == []


@pytest.fixture
async def bus(project):
    async with fiamme.Bus() as bus:
        yield bus


async def finish(bus):
    await bus.serve(*shop.AGENTS, until_idle=True)


async def open_incident(bus, session):
    [incident] = [each for each in await bus.incidents(session) if each.state == "open"]
    return incident


def states(trace):
    return sorted(message["state"] for message in trace["messages"])


def test_today_reports_all_that_the_release_stored(project):
    stored = project.release_reports
    assert states(stored["article"]) == ["running"]
    assert states(stored["gather"]) == ["done", "done", "running", "running"]
    assert states(stored["close"]) == ["delayed", "done", "unsent", "unsent"]
    assert states(stored["cancelled"]) == ["skipped"]
    assert stored["loop"]["state"] == "held"
    corrected = ["$.cancelled.state was 'done', and is 'cancelled'"]
    assert changes(stored, project.todays_reports) == corrected


async def test_a_finished_key_stays_finished_and_gives_its_stored_answer(project, bus):
    async with bus.running(*shop.AGENTS):
        answer = await bus.request("orders.new", {"id": 2, "customer": "Al"}, key="A-1")
    assert answer == {"order": 1, "welcome": "welcome Zoë"}
    assert project.commits("order 2") == []


async def test_a_keyed_effect_stays_done(project, bus):
    async with bus.running(*shop.AGENTS):
        answer = await bus.request("orders.new", {"id": 3, "customer": "Zoë"})
    assert answer == {"order": 3, "welcome": "welcome Zoë"}
    assert project.acts("welcome Zoë") == ["welcome Zoë"]


async def test_a_finished_period_stays_finished(project, bus):
    await bus.publish("orders.daily", "sales", period="day")
    await bus.publish("orders.daily", "other costs", period="day", key="costs")
    await bus.publish("orders.daily", "visits", period="day")
    await finish(bus)
    assert project.commits("report") == ["report costs", "report sales", "report visits"]


async def test_the_broker_still_knows_recent_content(project, bus):
    receipt = await bus.publish("notes.new", "sweep")
    assert (receipt.duplicate, receipt.session) == (True, project.sessions["note"])


async def test_a_cancelled_key_stays_free(project, bus):
    await bus.publish("refunds.new", 5, key="R-1")
    await finish(bus)
    assert project.commits("refund 5") == ["refund 5"]


def test_stored_steps_and_effects_are_replayed(project):
    assert project.acts("article") == ["article draft Tea", "article index Tea", "article post Tea"]
    draft = shop.Draft("article draft Tea", 300)
    assert project.commits("article") == [
        f"article {draft!r}, article post Tea, Sell tea, attempt 2, True"
    ]


@pytest.mark.parametrize(
    ("how", "happened", "result"),
    [("dropped", True, None), ("killed", True, None), ("refused", False, "payment refused")],
)
async def test_an_effect_in_doubt_waits_for_a_person(project, bus, how, happened, result):
    incident = await open_incident(bus, project.sessions[how])
    assert (incident.kind, project.commits(f"payment {how}")) == ("in_doubt", [])
    await bus.resume(incident.id, happened=happened)
    await finish(bus)
    assert project.commits(f"payment {how}") == [f"payment {how}: {result}"]
    assert project.acts(f"payment {how}") == [f"payment {how}"]


def test_an_interrupted_effect_is_settled_by_its_check(project):
    assert project.commits("payment checked") == ["payment checked: payment checked"]


async def test_a_held_loop_stays_held_until_it_is_resumed(project, bus):
    laps = project.commits("thanks")
    assert set(laps) <= set(project.left)
    incident = await open_incident(bus, project.sessions["loop"])
    assert (incident.kind, incident.held) == ("loop", 1)
    await bus.resume(incident.id)
    await finish(bus)
    assert project.commits("thanks") == [f"thanks {hop:02}" for hop in range(len(laps) + 1)]


async def test_a_failed_message_goes_on_from_its_stored_step(project, bus):
    incident = await open_incident(bus, project.sessions["rejected"])
    assert (incident.kind, project.commits("refund 30")) == ("failed", [])
    await bus.resume(incident.id)
    await finish(bus)
    assert project.commits("refund 30") == ["refund 30"]


async def test_an_invalid_message_is_kept_whole(project, bus):
    incident = await open_incident(bus, project.sessions["invalid"])
    assert incident.kind == "invalid"
    assert incident.messages[0].payload_base64 == "/yBub3QgYSBudW1iZXI="


def test_failed_and_postponed_messages_are_tried_again(project):
    assert project.commits("stock") == project.acts("stock") == ["stock failed", "stock postponed"]


def test_a_half_done_gather_is_finished(project):
    assert project.acts("research") == ["research sun", "research tide", "research wind"]
    assert set(project.commits("research")) - set(project.left) == {
        "research all: RESEARCH SUN, RESEARCH WIND, RESEARCH TIDE",
        "research wind (Find the price)",
    }


def test_a_serial_queue_keeps_its_order(project):
    assert "turn 1 after 1" not in project.left
    assert project.commits("turn") == [f"turn {n} after {n}" for n in range(5)]


def test_an_ended_session_stays_ended(project):
    assert project.commits("offer") == ["offer accepted"]


def test_the_outbox_is_sent_when_it_is_due(project):
    sent = ["note closing in a second", "note closing now"]
    assert not set(sent) & set(project.left)
    assert project.commits("note closing") == sent
    trace = json.loads(TODAY.fiamme("trace", project.sessions["close"], "--json", cwd="."))
    assert states(trace) == ["delayed", "done", "done", "done"]


def test_the_backlog_and_staged_tasks_are_handled(project):
    waiting = {"order backlog", "note ship backlog", "note staged"}
    assert waiting <= set(project.commits()) - set(project.left)


def test_a_schedule_misses_no_tick(project):
    ticks = [int(line.split()[1]) for line in project.commits("tick")]
    assert f"tick {ticks[0]}" in project.left
    assert f"tick {ticks[-1]}" not in project.left
    assert ticks == list(range(ticks[0], ticks[-1] + 1))


def test_once_keys_stay_done_or_in_doubt(project):
    def again():
        return shop.act("once again")

    assert fiamme.once("launch", again) == "once launch"
    assert fiamme.once("backup", again, period="day") == "once backup"
    with pytest.raises(fiamme.InDoubt):
        fiamme.once("print", again)
    assert project.acts("once") == ["once backup", "once doubtful", "once launch"]
