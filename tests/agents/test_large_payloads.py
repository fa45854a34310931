"""Bodies over the broker's limit, which go through its object store."""

import asyncio
import os
import sqlite3
from contextlib import closing

import nats as nats_py
import pytest

from fiamme import Agent, Bus, FiammeError, Reject, TaskFailed, UsageError
from fiamme.bus.broker.objects import Objects
from fiamme.client import core_of
from tests.support import NatsServer, eventually

LARGE = {"max_body": "8MiB"}
BLOB = os.urandom(3_000_000)


@pytest.fixture
async def theirs(nats):
    """Another client of the same broker, which uses nats-py's own object store."""
    connection = await nats_py.connect(nats.url)
    yield connection.jetstream()
    await connection.close()


async def stored_bytes(bus, rule="default"):
    broker = core_of(bus).broker
    info = await broker.jetstream.stream_info(broker.names.bucket_stream(rule))
    return info["state"]["bytes"]


async def emptied(bus):
    while await stored_bytes(bus):
        await asyncio.sleep(0.1)


async def test_tasks_messages_calls_and_results_arrive_whole(rig):
    bus, headers = await rig.bus(broker=LARGE), []

    async def spy(message, ctx, call_next):
        headers.extend(message.headers)
        return await call_next()

    editor, (archive, seen) = Agent("editor", middleware=[spy]), rig.listener("archive")

    @editor.on("edit")
    async def edit(history: list[str], ctx):
        ctx.publish("archive", BLOB, delay="50ms")
        return await ctx.call("reverse", "reverse", history, returns=list[str])

    @editor.on("reverse")
    async def reverse(history: list[str]):
        return history[::-1]

    history = [f"turn {n}: città " * 20 for n in range(5000)]
    async with bus.running(editor, archive):
        assert await bus.request("edit", history, key="k") == history[::-1]
        assert await bus.request("edit", history, key="k") == history[::-1]
        await eventually(lambda: seen)
    assert seen == [BLOB] and "ce-id" in headers and "fiamme-object" not in headers


async def test_bodies_around_the_limit_keep_their_order(lite):
    bus, agent, seen = await lite.bus(broker=LARGE), Agent("sink"), []

    @agent.on("files", serial=lambda body: "one")
    async def take(body: bytes):
        seen.append(body)

    sizes = [5, 2**20 - 600, 0, 2**20 - 100, 2**20, 7, 2**20 + 1, 8 * 2**20, 9]
    bodies = [os.urandom(size) for size in sizes]
    await bus.publish_many("files", bodies)
    await bus.serve(agent, until_idle=True)
    assert [len(body) for body in seen] == sizes and seen == bodies


async def test_objects_written_side_by_side_are_not_mixed(lite):
    bus, (agent, seen) = await lite.bus(broker=LARGE), lite.listener("files")
    bodies = [os.urandom(5_000_001) for _ in range(6)]  # more than a handler keeps in memory
    await asyncio.gather(*(bus.publish("files", body) for body in bodies))
    await bus.serve(agent, until_idle=True)
    assert sorted(seen) == sorted(bodies)


async def test_a_duplicate_is_dropped_and_leaves_no_object(lite):
    bus, text = await lite.bus(broker=LARGE), "x" * 2_000_000
    first = await bus.publish("files", {"a": 1, "b": text})
    size = await stored_bytes(bus)
    second = await bus.publish("files", {"b": text, "a": 1.0})
    assert second.duplicate and second.id == first.id and await stored_bytes(bus) == size
    assert not (await bus.publish("files", {"a": 2, "b": text})).duplicate
    agent, seen = lite.listener("files")
    await bus.serve(agent, until_idle=True)
    assert sorted(each["a"] for each in seen) == [1, 2]


async def test_every_ledger_gets_it_even_without_the_setting(lite, tmp_path):
    await (await lite.bus(broker=LARGE)).publish("files", BLOB)
    for name in "ab":
        agent, seen = lite.listener("files", name)
        await (await lite.bus(ledger=str(tmp_path / f"{name}.db"))).serve(agent, until_idle=True)
        assert seen == [BLOB]


async def test_held_and_parked_messages_outlive_their_objects(lite):
    bus = await lite.bus(broker=LARGE, defaults={"retention": "2s", "dedup_window": "1s"})
    agent, seen, broken = Agent("reader"), [], True

    @agent.on("held")
    async def held(body: bytes):
        if broken:
            raise Reject("not yet")
        seen.append(body)

    @agent.on("parked")
    async def parked(body: bytes, ctx):
        await ctx.wait("go", "1")
        seen.append(body)

    async with bus.running(agent):
        await bus.publish("held", BLOB)
        await bus.publish("parked", BLOB)
        # A publisher died between its two writes.
        await core_of(bus).broker.objects.put(core_of(bus).broker.streams.rules.default, BLOB)
        assert await stored_bytes(bus) > 3 * len(BLOB)
        await asyncio.wait_for(emptied(bus), 30)
        broken = False
        [incident] = await bus.incidents()
        await bus.resume(incident.id)
        await bus.signal("go", "1")
        await eventually(lambda: len(seen) == 2)
    assert seen == [BLOB, BLOB]


@pytest.mark.parametrize("fault", ["missing", "chunk lost", "chunk changed", "bucket lost"])
async def test_a_bad_object_is_an_incident_until_it_is_put_back(lite, theirs, fault):
    bus, (agent, seen) = await lite.bus(broker=LARGE), lite.listener("files")
    await bus.publish("files", BLOB)
    await bus.publish("files", "next")
    bucket = f"{lite.namespace}_default"
    store = await theirs.object_store(bucket)
    [info] = await store.list()
    assert (await store.get(info.name)).data == BLOB
    if fault == "missing":
        await store.delete(info.name)
    elif fault == "bucket lost":
        await theirs.delete_object_store(bucket)
    else:
        await theirs.delete_msg(f"OBJ_{bucket}", 2)
        if fault == "chunk changed":
            await theirs.publish(f"$O.{bucket}.C.{info.nuid}", bytes(128 * 1024))
    await bus.serve(agent, until_idle=True)
    [incident] = await bus.incidents()
    assert incident.kind == "invalid" and seen == ["next"]
    assert ("damaged" if "chunk" in fault else "missing") in incident.reason
    assert f"{bucket}/{info.name}" in incident.reason
    await store.put(info.name, BLOB)
    await bus.resume(incident.id)
    await bus.serve(agent, until_idle=True)
    assert seen == ["next", BLOB]


async def test_another_client_can_send_an_object(lite, theirs):
    bus, (agent, seen) = await lite.bus(broker=LARGE), lite.listener("files")
    bucket, subject = f"{lite.namespace}_default", f"{lite.namespace}.default_v2.files"
    store = await theirs.object_store(bucket)
    await store.put("scan 1.pdf", BLOB)
    await store.put("huge", bytes(8 * 2**20 + 1))
    for reference in (f"{bucket}/scan 1.pdf", f"{bucket}/huge", f"{bucket}/none", "payroll/all"):
        headers = {"fiamme-object": reference, "Content-Type": "application/pdf"}
        await theirs.publish(subject, b"", headers=headers)
    await bus.serve(agent, until_idle=True)
    reasons = " ".join(incident.reason for incident in await bus.incidents())
    assert seen == [BLOB]
    assert all(word in reasons for word in ("raise [broker] max_body", "missing", "namespace"))


async def test_a_lost_result_is_fetched_from_the_callee_again(lite, monkeypatch):
    bus, agent, runs, put = await lite.bus(broker=LARGE), Agent("maker"), [], Objects.put

    @agent.on("make")
    async def make(_):
        runs.append(1)
        return BLOB

    async def put_and_lose(self, rule, body):
        await self.discard(reference := await put(self, rule, body))
        return reference

    async with bus.running(agent):
        with monkeypatch.context() as patch, pytest.raises(TaskFailed, match="is missing"):
            patch.setattr(Objects, "put", put_and_lose)
            await bus.request("make", key="k")
        assert await bus.request("make", key="k") == BLOB
        receipt = await bus.publish("make", key="other")
        assert await bus.result(receipt.session) == BLOB
    assert len(runs) == 2


async def test_a_staged_task_may_be_large(lite):
    bus, (agent, seen) = await lite.bus(broker=LARGE), lite.listener("files")
    await bus.serve(agent, until_idle=True)
    with closing(sqlite3.connect(lite.ledger)) as connection, connection:
        await bus.stage(connection, "files", BLOB)
    await bus.serve(agent, until_idle=True)
    assert seen == [BLOB]


async def test_refusals_name_the_cure(lite):
    with pytest.raises(UsageError, match=r'set \[broker\] max_body = "64MiB"'):
        await (await lite.bus()).publish("files", BLOB)
    plain = f"p{lite.namespace}"
    bus = await lite.bus(broker=LARGE, subjects={f"{plain}.>": {"plain": True}})
    await core_of(bus).broker.streams.apply()
    with pytest.raises(UsageError, match=r"8,388,609 bytes.*raise \[broker\] max_body"):
        await bus.publish("files", bytes(8 * 2**20 + 1))
    with pytest.raises(UsageError, match="plain subject never uses"):
        await bus.publish(f"{plain}.files", BLOB)
    with pytest.raises(UsageError, match="signal never uses"):
        await bus.signal("go", "1", BLOB)
    assert await stored_bytes(bus) == 0
    with pytest.raises(FiammeError, match="256MiB"):
        await lite.bus(broker={"max_body": "1GB"})


async def test_a_bucket_follows_retention_whoever_changes_it(lite, theirs):
    await lite.bus(broker=LARGE)
    bus = await lite.bus(defaults={"retention": "30d"})
    await bus.serve(lite.listener("files")[0], until_idle=True)
    info = await theirs.stream_info(f"OBJ_{lite.namespace}_default")
    assert info.config.max_age > 30 * 86400


async def test_a_full_bucket_refuses_and_keeps_no_part(nats_binary, tmp_path):
    with NatsServer(tmp_path / "nats", binary=nats_binary, config="max_payload: 16384") as server:
        async with Bus(server.url, config={"broker": LARGE | {"max_bytes": "4MB"}}) as bus:
            await bus.publish("files", BLOB)
            size = await stored_bytes(bus)
            with pytest.raises(FiammeError, match="max_bytes"):
                await bus.publish("files", BLOB[::-1])
            assert await stored_bytes(bus) == size
            agent, seen = Agent("sink"), []

            @agent.on("files")
            async def take(body: bytes):
                seen.append(body)

            await bus.serve(agent, until_idle=True)
            assert seen == [BLOB]
