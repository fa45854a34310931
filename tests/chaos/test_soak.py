"""Short forms of the soaks, and proof that their audit can fail."""

from functools import partial

import pytest

from tests.support import eventually

from . import cluster, one_host
from .audit import audit, unfinished_sessions
from .patches import short_ack_wait, without_versions
from .pipeline import Task, mailer, poster, writer
from .site import Site
from .soak import Plan
from .world import World

QUICK = {"lease": 1.0, "settle": 1.0, "limit": 100.0, "patches": (short_ack_wait,)}


@pytest.mark.once_only
@pytest.mark.exhaustive
async def test_2000_tasks_published_three_times_survive_kills(nats_binary, tmp_path):
    plan = Plan(tasks=2000, copies=3, kills=12, broker_kills=2, freezes=1, deploys=1, **QUICK)

    report = await one_host.run(tmp_path, plan)

    assert not report.failures, report
    assert report.counts["rows committed"] == 3 * 2000
    assert report.counts["publishes"] == 3 * 2000
    assert report.counts["claims taken over"] > 0


@pytest.mark.once_only
@pytest.mark.exhaustive
async def test_replicas_on_a_cluster_survive_outages(nats_binary, postgres, tmp_path):
    """An election takes ten seconds, and has its own test in tests/agents/crashes."""
    plan = Plan(tasks=600, kills=1, broker_kills=0, deploys=1, **QUICK)

    report = await cluster.run(tmp_path, plan)

    assert not report.failures, report
    assert report.counts["rows committed"] == 3 * 600


@pytest.fixture
async def site(nats, namespace, tmp_path):
    config = {"namespace": namespace, "worker": {"lease": 1, "settle": 0.1}}
    async with Site(tmp_path, nats.url, str(tmp_path / "ledger.db"), config) as site:
        site.start = partial(site.start, patches=(short_ack_wait,))
        yield site


async def test_the_audit_finds_a_session_that_is_neither_finished_nor_held(site):
    sessions = {(await site.bus.publish("tasks.new", Task(1))).session}

    await site.start(writer, die_at="step").ended()
    assert unfinished_sessions(site, sessions) == [*sessions]  # a dead worker has it

    worker = site.start(writer)
    await eventually(site.results)
    await worker.stop()
    assert unfinished_sessions(site, sessions) == [*sessions]  # only the broker has it

    await site.start(poster).ready()
    await site.start(mailer, die_at="after effect").ended()
    site.start(mailer)
    [doubt] = await eventually(site.bus.incidents)
    await site.settled()
    assert unfinished_sessions(site, sessions) == []

    await site.bus.resume(doubt.id, happened=True)
    await site.settled()
    assert unfinished_sessions(site, sessions) == [] and len(site.results()) == 3


@pytest.mark.parametrize(("patches", "mails"), [((), 1), ((without_versions,), 2)])
async def test_a_release_would_mail_twice_if_replay_did_not_stop_it(site, patches, mails):
    await site.bus.publish("tasks.posted", Task(1))
    await site.start(mailer, die_at="effect").ended()

    site.world.add("releases", "changed")
    await site.start(mailer, patches=(*patches, short_ack_wait)).ready()
    await eventually(lambda: not site.count("fiamme.work WHERE state <> 'held'"))

    assert site.world.count("mailed") == mails


def test_the_audit_finds_each_kind_of_harm(tmp_path):
    world = World(tmp_path)
    rows = [(agent, n, "text") for agent in ("writer", "poster", "mailer") for n in range(4)]
    rows = [*rows[1:], ("poster", 1, "other text")]
    for name, tasks in {"posted": [1, 2, 2, 3, 3], "mailed": [0, 1, 3, 3]}.items():
        for n in tasks:
            world.add(name, n)

    assert audit(4, rows, world, frozen_in_post={3}).failures == {
        "rows lost": [("writer", 0)],
        "rows committed twice": [("poster", 1)],
        "tasks whose rows come from different attempts": [1],
        "checked effects lost": [0],
        "checked effects done twice": [2],
        "unchecked effects lost": [2],
        "unchecked effects done twice": [3],
    }
