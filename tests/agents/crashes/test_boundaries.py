"""kill -9 at each named point of a delivery."""

import signal

import pytest

from tests.chaos.patches import short_ack_wait
from tests.chaos.pipeline import Task, mailer, poster, writer

pytestmark = pytest.mark.once_only

BOUNDARIES = {
    writer: ["claim", "ack", "step ran", "step"],
    poster: ["before effect", "after effect", "effect", "handler", "commit", "publish", "forget"],
}
ROWS = [("mailer", 7), ("poster", 7), ("writer", 7)]
# Only a step that was cut off before its result was stored is paid for again.
# The ack waits for the disk and the handler does not, so it may fall inside the step.
PAYMENTS = {"step ran": [2], "ack": [1, 2]}


async def kill_at(site, victim, boundary):
    """One task through the pipeline. Only a successor can finish the victim's part."""
    others = [agent for agent in (writer, poster, mailer) if agent is not victim]
    bystander = site.start(*others)
    doomed = site.start(victim, die_at=boundary, patches=[short_ack_wait])
    await bystander.ready()
    await site.bus.publish("tasks.new", Task(7))
    assert await doomed.ended() == -signal.SIGKILL, doomed.log
    await site.start(victim).ready()
    await site.settled()


@pytest.mark.parametrize(
    ("victim", "boundary"), [(agent, name) for agent in BOUNDARIES for name in BOUNDARIES[agent]]
)
async def test_everything_happens_once(site, victim, boundary):
    await kill_at(site, victim, boundary)

    assert site.results() == ROWS
    assert len(site.query("SELECT DISTINCT text FROM results")) == 1
    assert site.world.entries("posted") == site.world.entries("mailed") == ["7"]
    assert site.world.count("asked") in PAYMENTS.get(boundary, [1])
    assert await site.bus.incidents() == []


@pytest.mark.parametrize(("boundary", "mails"), [("before effect", 0), ("after effect", 1)])
async def test_an_unchecked_effect_waits_for_a_person(site, boundary, mails):
    await kill_at(site, mailer, boundary)

    [incident] = await site.bus.incidents()
    assert (incident.kind, site.world.count("mailed")) == ("in_doubt", mails)
    assert ("mailer", 7) not in site.results()

    await site.bus.resume(incident.id, happened=bool(mails))
    await site.settled()
    assert (site.results(), site.world.count("mailed")) == (ROWS, 1)
