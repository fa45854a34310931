"""Replicas that share only PostgreSQL and a broker, or a cluster of brokers."""

import signal

import pytest

from fiamme.protocols.errors import BrokerError
from tests.chaos.cluster import stream_leader, through
from tests.chaos.patches import on_another_host
from tests.support import NatsCluster, Proxy, eventually

from .agents import archivist, clerk, gated_clerk, once_each


@pytest.mark.once_only
async def test_a_commit_whose_reply_is_lost_counts_and_its_messages_leave(postgres, postgres_site):
    site = postgres_site
    with Proxy(postgres.port) as proxy:
        # With this lease there is no heartbeat, so the next commit is the handler's.
        ledger = through(proxy, site.ledger)
        await site.start(gated_clerk, archivist, ledger=ledger, lease="1h").ready()
        await site.bus.publish("jobs", 1)
        await site.seen("started")

        lost = proxy.drop_reply_to(b"COMMIT\0")
        site.world.add("go", 1)
        await site.settled()

        assert lost.is_set()
        assert site.results() == once_each(1)
        assert site.world.entries("started") == ["1"]


@pytest.mark.once_only
async def test_any_worker_sends_the_outbox_rows_of_a_dead_one(postgres_site):
    site = postgres_site
    await site.bus.publish("jobs", 1)
    victim = site.start(clerk, die_at="commit", lease="500ms", patches=[on_another_host])
    assert await victim.ended() == -signal.SIGKILL
    assert site.count("fiamme.outbox WHERE owner IS NOT NULL") == 1

    await site.start(archivist).ready()
    await site.settled()

    assert site.results() == once_each(1)


@pytest.mark.once_only
async def test_a_replica_cut_off_from_the_broker_lets_others_send_its_rows(nats, postgres_site):
    site = postgres_site
    await site.bus.publish("jobs", 1)
    with Proxy(nats.port) as proxy:
        site.start(gated_clerk, url=through(proxy, nats.url), lease="1s")
        await site.seen("started")
        await site.start(archivist).ready()

        proxy.cut()
        site.world.add("go", 1)

        await eventually(lambda: len(site.results()) >= 2, 15)
        assert site.results() == once_each(1)


@pytest.fixture(scope="module")
def cluster(nats_binary, tmp_path_factory):
    with NatsCluster(tmp_path_factory.mktemp("cluster"), binary=nats_binary) as cluster:
        yield cluster


@pytest.fixture
async def cluster_site(cluster, open_site):
    site = await open_site(cluster.start().urls, broker={"replicas": 3})
    await site.start(clerk, archivist).ready()
    return site


async def test_a_publish_that_was_refused_is_not_later_taken_for_a_duplicate(cluster_site):
    """A 2.10 cluster uses up the id of a refused message, and then answers "duplicate, seq 0"."""
    site = cluster_site
    config = (await site.jetstream.stream_info(site.stream))["config"]
    await site.bus.publish("filler")
    update = f"STREAM.UPDATE.{site.stream}"
    await site.jetstream.call(update, config | {"max_msgs": 1, "discard": "new"})
    with pytest.raises(BrokerError, match="maximum messages"):
        await site.bus.publish("jobs", 1, key="one")
    await site.jetstream.call(update, config)

    receipts = [await site.bus.publish("jobs", 1, key="one") for _ in range(2)]
    await site.settled()

    assert [receipt.duplicate for receipt in receipts] == [False, True]
    assert site.results() == once_each(1)


async def test_publishing_waits_out_an_election_and_still_knows_duplicates(cluster, cluster_site):
    site = cluster_site
    await site.bus.publish("jobs", 1)
    await site.settled()

    (await stream_leader(site, cluster)).kill()
    receipts = await site.bus.publish_many("jobs", [1, 2])

    assert [receipt.duplicate for receipt in receipts] == [True, False]
    await eventually(lambda: len(site.results()) >= 4, 60)
    assert site.results() == once_each(1, 2)
