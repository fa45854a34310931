"""Short forms of the soaks, and proof that their audit can fail."""

import pytest

from . import cluster, one_host
from .audit import audit
from .patches import short_ack_wait
from .soak import Plan
from .world import World

QUICK = {"lease": 1.0, "settle": 1.0, "limit": 100.0, "patches": (short_ack_wait,)}


async def test_2000_tasks_published_three_times_survive_kills(nats_binary, tmp_path):
    plan = Plan(tasks=2000, copies=3, kills=12, broker_kills=2, freezes=1, **QUICK)

    report = await one_host.run(tmp_path, plan)

    assert not report.failures, report
    assert report.counts["rows committed"] == 3 * 2000
    assert report.counts["publishes"] == 3 * 2000
    assert report.counts["claims taken over"] > 0


@pytest.mark.once_only
async def test_replicas_on_a_cluster_survive_outages(nats_binary, postgres, tmp_path):
    """An election takes ten seconds, and has its own test in tests/agents/crashes."""
    report = await cluster.run(tmp_path, Plan(tasks=600, kills=1, broker_kills=0, **QUICK))

    assert not report.failures, report
    assert report.counts["rows committed"] == 3 * 600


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
