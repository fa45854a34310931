"""`ctx.emit`, `bus.stream`, `bus.result` and `bus.session`."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

from fiamme import Agent, Bus, NoAnswer, Reject, TaskFailed, UsageError
from fiamme.bus.chunks import sender
from fiamme.client import core_of
from tests.support import eventually


class Reader:
    def __init__(self, bus, session, after=None):
        self.chunks = []
        self._task = asyncio.create_task(self._read(bus.stream(session, after)))

    async def _read(self, stream):
        async for chunk in stream:
            self.chunks.append(chunk)

    async def ended(self):
        await asyncio.wait_for(self._task, 30)
        return self

    @property
    def texts(self):
        parts = {}
        for chunk in self.chunks:
            parts[chunk.part] = "" if chunk.reset else parts.get(chunk.part, "") + chunk.data
        return list(parts.values())


async def read(bus, session, after=None):
    return (await Reader(bus, session, after).ended()).chunks


def agent_of(handler, **options):
    agent = Agent("poet")
    agent.on("poems", **options)(handler)
    return agent


async def follow(bus, *agents):
    async with bus.running(*agents):
        return await Reader(bus, (await bus.publish("poems", "tea")).session).ended()


@dataclass
class Verse:
    text: str


async def test_chunks_come_before_the_commit_and_keep_their_types(rig):
    go = asyncio.Event()

    async def write(_, ctx):
        for data in ("Zoë\n", "", b"\xff\0", Verse("a"), None, 1.5):
            ctx.emit(data)
        await go.wait()

    bus = await rig.bus()
    async with bus.running(agent_of(write)):
        reader = Reader(bus, (await bus.publish("poems")).session)
        await eventually(lambda: len(reader.chunks) == 6)
        go.set()
        await reader.ended()
    assert [c.data for c in reader.chunks] == ["Zoë\n", "", b"\xff\0", {"text": "a"}, None, 1.5]


async def test_a_stream_goes_on_through_every_hop_and_a_delay(rig):
    async def write(_, ctx):
        ctx.emit("first")
        ctx.publish("edit", delay=0.3)
        ctx.publish("nobody.listens")

    editor = Agent("editor")

    @editor.on("edit")
    async def edit(_, ctx):
        ctx.emit("second")

    assert (await follow(await rig.bus(), agent_of(write), editor)).texts == ["first", "second"]


async def test_a_part_is_reset_even_if_its_next_run_emits_nothing(lite):
    async def write(_, ctx):
        async def flaky(name):
            if name not in failed:
                failed.add(name)
                ctx.emit("half")
                raise OSError
            if name == "loud":
                ctx.emit("whole")

        try:
            await ctx.step("loud", flaky, "loud")
        except OSError:
            await ctx.step("loud", flaky, "loud")
        await ctx.step("silent", flaky, "silent")

    failed = set()
    assert (await follow(await lite.bus(), agent_of(write, attempts=2))).texts == ["whole", ""]


async def test_a_thread_that_outlives_its_attempt_keeps_its_part(lite):
    go = threading.Event()

    async def write(_, ctx):
        def compose():
            ctx.emit("before ")
            go.wait(30)
            ctx.emit("after")

        if ctx.attempt == 2:
            asyncio.get_running_loop().call_later(0.02, go.set)
        await ctx.step("compose", compose)

    reader = await follow(await lite.bus(), agent_of(write, timeout=0.3))
    assert reader.texts == ["before after"]


async def test_a_stream_ends_when_held_and_goes_on_from_its_cursor(rig):
    async def write(_, ctx):
        await ctx.effect("greet", lambda: ctx.emit("hello"))
        ctx.emit("good" if mended else "bad")
        if not mended:
            raise Reject("no")

    bus, mended = await rig.bus(), False
    async with bus.running(agent_of(write)):
        session = (await bus.publish("poems")).session
        before = await read(bus, session)
        assert (await bus.session(session)).state == "held"
        mended = True
        await bus.resume(session)
        after = await read(bus, session, before[-1].cursor)
    assert [c.data for c in before] == ["hello", "bad"]
    assert [(c.data, c.reset) for c in after] == [("", True), ("good", False)]


@pytest.mark.parametrize("subject", ["poems", "orders"])
async def test_a_stream_ends_when_parked_and_goes_on_after_the_signal(rig, subject):
    async def write(_, ctx):
        await ctx.step("draft", ctx.emit, "draft")
        ctx.emit(await ctx.wait("approval", 7))

    caller = Agent("caller")

    @caller.on("orders")
    async def order(_, ctx):
        await ctx.call("poem", "poems")

    bus = await rig.bus()
    async with bus.running(agent_of(write), caller):
        session = (await bus.publish(subject)).session
        [draft] = await read(bus, session)
        info = await bus.session(session)
        assert (info.state, [wait.name for wait in info.waits]) == ("parked", ["approval"])
        await bus.signal("approval", 7, "yes")
        assert [chunk.data for chunk in await read(bus, session, draft.cursor)] == ["yes"]
        assert (await bus.session(session)).state == "done"


async def test_a_client_with_no_ledger_follows_a_session_across_two(lite, tmp_path):
    async def write(_, ctx):
        ctx.emit("first")
        ctx.publish("edit")
        return "sent"

    editor = Agent("editor")

    @editor.on("edit")
    async def edit(_, ctx):
        await lite.outlast(1)  # so that the first ledger has long seen this taken
        ctx.emit("second")

    first, second = await lite.bus(), await lite.bus(ledger=tmp_path / "other.db")
    async with (
        first.running(agent_of(write)),
        second.running(editor),
        Bus(lite.url, config={"namespace": lite.namespace}) as client,
    ):
        session = (await client.publish("poems", key="p")).session
        for reader in [Reader(bus, session) for bus in (client, first)]:
            assert (await reader.ended()).texts == ["first", "second"]
        assert await client.result(session) == "sent"
        assert await client.session(session) is None
    assert not (tmp_path / ".fiamme").exists()


async def test_a_key_that_is_used_again_is_followed_to_its_new_end(rig):
    async def write(topic, ctx):
        ctx.emit(topic)
        if topic == "bad":
            raise Reject("no")
        return topic

    bus = await rig.bus()
    session = (await bus.publish("poems", "bad", key="p")).session
    await bus.serve(agent_of(write), until_idle=True)
    await bus.cancel(session)
    assert [chunk.data for chunk in await read(bus, session)] == ["bad"]
    await bus.publish("poems", "good", key="p")
    reader = Reader(bus, session)
    with pytest.raises(NoAnswer):
        await bus.result(session, timeout=0.1)
    async with bus.running(agent_of(write)):
        assert (await reader.ended()).texts == ["good"]
    assert (await bus.result(session), (await bus.session(session)).state) == ("good", "done")


async def test_a_reader_that_stalls_holds_nothing_up_and_misses_nothing(lite):
    go = asyncio.Event()

    async def write(_, ctx):
        ctx.emit("start")
        await go.wait()
        for n in range(3000):
            ctx.emit(f"{n:<1000}")

    bus = await lite.bus()
    async with bus.running(agent_of(write)):
        session = (await bus.publish("poems", key="p")).session
        stream = bus.stream(session)
        await anext(stream)
        go.set()
        await bus.result(session)
        assert [int(chunk.data) async for chunk in stream] == list(range(3000))


async def test_chunks_over_the_memory_bound_are_dropped_with_a_warning(lite, monkeypatch, caplog):
    async def write(_, ctx):
        for n in range(100):
            ctx.emit(f"{n:<1000}")

    monkeypatch.setattr(sender, "MAX_UNSENT_BYTES", 10_000)
    reader = await follow(await lite.bus(), agent_of(write))
    assert [int(chunk.data) for chunk in reader.chunks] == list(range(9))
    assert "new ones are dropped" in caplog.text


async def test_handlers_that_emit_nothing_make_no_stream(lite):
    async def write(_, ctx):
        await ctx.step("divide", lambda: 1 / (ctx.attempt - 1))

    bus = await lite.bus()
    assert (await follow(bus, agent_of(write))).chunks == []
    broker = core_of(bus).broker
    assert await broker.jetstream.stream_info(broker.names.chunk_stream) is None


async def test_bad_chunks_cursors_and_sessions_are_refused(lite):
    async def write(_, ctx):
        contexts.append(ctx)
        for bad in ("x" * 2**20, object(), float("nan"), "\ud800"):
            with pytest.raises(UsageError):
                ctx.emit(bad)
        ctx.emit("fine")

    bus, contexts = await lite.bus(), []
    [chunk] = (await follow(bus, agent_of(write))).chunks
    with pytest.raises(UsageError, match="after its handler had ended"):
        contexts[0].emit("late")
    session, broker = contexts[0].session, core_of(bus).broker
    for bad in ((session, "7"), ("*", None), ("0" * 32, chunk.cursor)):
        with pytest.raises(UsageError):
            await read(bus, *bad)
    await broker.jetstream.call(f"STREAM.PURGE.{broker.names.chunk_stream}")
    with pytest.raises(UsageError, match="expired"):
        await read(bus, session, chunk.cursor)


async def test_the_result_of_each_kind_of_task(rig):
    async def write(topic, ctx):
        sessions.append(ctx.session)
        return topic and Verse(topic)

    bus, sessions = await rig.bus(), []
    keyed = await bus.publish("poems", "a", key="a")
    with pytest.raises(NoAnswer):
        await bus.result(keyed.session, timeout=0.05)
    early = asyncio.create_task(bus.result(keyed.session, returns=Verse))
    async with bus.running(agent_of(write)):
        assert await early == Verse("a")
        await bus.request("poems", "b")
        assert await bus.result(sessions[-1]) == {"text": "b"}
        assert await bus.result((await bus.publish("poems", "c", period="week")).session)
        assert await bus.result((await bus.publish("poems", key="none")).session) is None
    assert await rig.duplicates(bus) == {}


async def test_the_result_of_a_plain_task_is_not_passed_off_as_none(lite):
    async def write(topic):
        return topic

    bus = await lite.bus()
    async with bus.running(agent_of(write)):
        with pytest.raises(UsageError, match="not kept"):
            await bus.result((await bus.publish("poems", "a")).session)


async def test_a_session_that_is_held_and_then_cancelled(rig):
    async def write(_, ctx):
        ctx.spend(tokens=7, cost=0.25)
        raise Reject("no rhyme")

    bus = await rig.bus()
    session = (await bus.publish("poems", key="a")).session
    assert await bus.session(session) is None
    async with bus.running(agent_of(write)):
        with pytest.raises(TaskFailed, match="no rhyme") as held:
            await bus.result(session)
        info = await bus.session(session)
        assert (info.state, info.tokens, info.cost, info.finished) == ("held", 7, 0.25, None)
        assert [incident.id for incident in info.incidents] == [held.value.incident]
        await bus.cancel(held.value.incident)
        with pytest.raises(TaskFailed) as skipped:
            await bus.result(session)
    info = await bus.session(session)
    assert (skipped.value.kind, info.state) == ("skipped", "cancelled")
    assert info.started < info.finished
