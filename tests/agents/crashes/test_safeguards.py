"""The inbox check, the fence and the outbox: each holds, and its test fails without it."""

import signal

import pytest

from fiamme.client import core_of
from tests.chaos.patches import without_fence, without_inbox_check, without_outbox, without_takeover
from tests.support import eventually

from .agents import archivist, clerk, gated_clerk, once_each, outwait_dedup_window

pytestmark = pytest.mark.once_only


@pytest.fixture
async def site(nats, ledger, open_site):
    return await open_site(nats.url, ledger, defaults={"dedup_window": "100ms"})


async def outbox_row_sent_again_after_the_window(site, patches):
    await site.start(archivist, patches=[*patches, without_takeover]).ready()
    await site.bus.publish("jobs", 1)
    assert await site.start(clerk, die_at="publish").ended() == -signal.SIGKILL
    await eventually(lambda: ("archivist", 1) in site.results())
    await outwait_dedup_window(site)
    await site.start(clerk).ready()
    await site.settled()
    copies = site.jetstream.walk(
        site.stream, core_of(site.bus).broker.names.subject("default", "done")
    )
    assert len([copy async for copy in copies]) == 2


async def worker_frozen_past_its_lease_and_woken(site, patches):
    await site.bus.publish("jobs", 1)
    sleeper = site.start(gated_clerk, lease="500ms", patches=patches)
    await site.seen("started")
    await site.freeze(sleeper)
    await site.start(clerk, archivist).ready()
    await site.settled()
    site.world.add("go", 1)
    sleeper.send(signal.SIGCONT)
    assert await sleeper.stop() == 0  # which waits for its handler
    await site.settled()
    assert site.world.entries("started") == ["1", "1"]


async def worker_killed_between_commit_and_publish(site, patches):
    await site.bus.publish("jobs", 1)
    assert await site.start(clerk, die_at="commit", patches=patches).ended() == -signal.SIGKILL
    await site.start(clerk, archivist).ready()
    await site.settled()


@pytest.mark.parametrize(
    "mishap",
    [
        outbox_row_sent_again_after_the_window,
        worker_frozen_past_its_lease_and_woken,
        worker_killed_between_commit_and_publish,
    ],
)
async def test_each_agent_commits_once(site, mishap):
    await mishap(site, [])

    assert site.results() == once_each(1)


@pytest.mark.parametrize("ledger", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("mishap", "mutation", "agent", "commits"),
    [
        (outbox_row_sent_again_after_the_window, without_inbox_check, "archivist", 2),
        (worker_frozen_past_its_lease_and_woken, without_fence, "clerk", 2),
        (worker_killed_between_commit_and_publish, without_outbox, "archivist", 0),
    ],
)
async def test_not_so_without_the_safeguard(site, mishap, mutation, agent, commits):
    await mishap(site, [mutation])

    assert site.results().count((agent, 1)) == commits
