"""A broker that dies, freezes, or loses its stream."""

import os
import signal

import pytest

from fiamme.client import core_of
from tests.chaos.patches import frequent_pings
from tests.support import eventually

from .agents import archivist, clerk, gated_clerk, once_each, outwait_dedup_window


@pytest.mark.parametrize("frozen", [False, True], ids=["killed", "frozen"])
async def test_work_commits_through_an_outage_and_goes_on_after_it(own_nats, open_site, frozen):
    site = await open_site(own_nats.url)
    worker = await site.start(gated_clerk, archivist, patches=[frequent_pings]).ready()
    await site.bus.publish("jobs", 1)
    await site.seen("started")

    if frozen:
        os.kill(own_nats.pid, signal.SIGSTOP)
    else:
        own_nats.kill()
    try:
        site.world.add("go", 1)
        await worker.says("lost the broker" if frozen else "cannot reach the broker")
        await eventually(lambda: site.results() == [("clerk", 1)])
        assert site.count("fiamme.outbox") == 1
    finally:
        os.kill(own_nats.start().pid, signal.SIGCONT)
    await site.bus.publish("jobs", 2)

    await eventually(lambda: len(site.results()) >= 4)
    assert site.results() == once_each(1, 2)
    assert site.world.entries("started") == ["1", "2"]
    assert "the broker is back" in worker.log


@pytest.mark.parametrize("action", ["PURGE", "DELETE"])
async def test_old_messages_are_known_after_the_stream_has_lost_them(nats, open_site, action):
    site = await open_site(nats.url, defaults={"dedup_window": "100ms"})
    jobs = core_of(site.bus).broker.names.subject("default", "jobs")
    send = core_of(site.bus).broker.connection.request
    await site.start(clerk, archivist).ready()
    await send([(jobs, None, b"0")])
    await site.bus.publish("jobs", 1)
    await site.bus.publish("jobs", 2, key="two")
    await site.settled()
    old = [stored async for stored in site.jetstream.walk(site.stream, ">") if stored.headers]
    await outwait_dedup_window(site)

    await site.jetstream.call(f"STREAM.{action}.{site.stream}")
    await eventually(lambda: site.jetstream.stream_info(site.stream))  # the worker makes it again
    await send([(jobs, None, b"3")])  # new work, though it may have job 0's sequence number
    await send([(stored.subject, stored.headers, stored.body) for stored in old])
    await eventually(lambda: ("archivist", 3) in site.results())
    await site.settled()

    assert site.results() == once_each(0, 1, 2, 3)
    assert site.count("fiamme.duplicates WHERE layer = 'inbox'") == len(old) == 5
