"""Agents beside services that know nothing of Fiamme, written with nats-py alone."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

import nats
import pytest
from nats.js.api import RetentionPolicy

from fiamme import Agent, Bus, FiammeError
from fiamme.bus.broker import plain
from fiamme.bus.broker.search import stored_messages
from fiamme.bus.reports import status
from fiamme.bus.reports.backlog import backlogs
from fiamme.bus.reports.rules import rule_reports
from fiamme.bus.reports.session import session_report
from fiamme.client import core_of
from tests.bus.operations.commands import doctor, ledger_command
from tests.support import eventually

from .conftest import Rig

OWN = {"orders.>": {"plain": True}}
THEIRS = {"orders.>": {"plain": True, "stream": "ORDERS"}}
OFF = {"orders.>": {"plain": False}}


@pytest.fixture
async def site(own_nats, tmp_path):
    async with AsyncExitStack() as stack:
        yield Rig(stack, own_nats.url, str(tmp_path / "ledger.db"), "fiamme")


@pytest.fixture
async def service(own_nats):
    connection = await nats.connect(own_nats.url)
    yield connection
    await connection.close()


@pytest.fixture(params=["own", "theirs"])
async def subjects(request, service):
    if request.param == "own":
        return OWN
    await add_stream(service)
    return THEIRS


async def add_stream(service, subjects=("orders.>",), **config):
    await service.jetstream().add_stream(name="ORDERS", subjects=list(subjects), **config)


async def send(service, subject, value, bus):
    """A core publish, which returns once a stream has it."""
    jetstream, body = core_of(bus).broker.jetstream, json.dumps(value).encode()
    await service.publish(subject, body)
    stream = await service.jetstream().find_stream_name_by_subject(subject)

    async def stored():
        last = await jetstream.last(stream, subject)
        return last and last.body == body

    await eventually(stored)


async def listen(service, subject):
    heard = []

    async def hear(message):
        heard.append(message)

    await service.subscribe(subject, cb=hear)
    await service.flush()
    return heard


async def apply(bus):
    await core_of(bus).broker.streams.apply()
    return bus


async def test_agents_and_services_hear_each_other_once(site, service, subjects):
    bus, clerk = await site.bus(subjects=subjects), Agent("clerk")
    archive, archived = site.listener("orders.*")

    @clerk.on("orders.created")
    async def confirm(order, ctx):
        ctx.publish("orders.confirmed", b"\x00 " + str(order).encode())

    heard = await listen(service, "orders.confirmed")
    await bus.serve(clerk, archive, until_idle=True)
    await send(service, "orders.created", 1, bus)  # while the agents are down
    receipts = await bus.publish_many("orders.created", [2, 2, 3])
    assert [receipt.duplicate for receipt in receipts] == [False, True, False]
    assert [backlog.waiting for backlog in await backlogs(core_of(bus).broker, None)] == [3, 3]
    await bus.serve(clerk, until_idle=True)

    await eventually(lambda: len(heard) == 3)
    assert sorted(message.data for message in heard) == [b"\x00 1", b"\x00 2", b"\x00 3"]
    assert await site.outcomes(bus) == {"done": 3}
    assert await site.duplicates(bus) == {"broker": 1}
    assert not archived


async def test_requests_between_services_get_no_answer_from_our_stream(site, service):
    await site.bus(subjects=OWN)

    async def price(message):
        await asyncio.sleep(0.05)  # a stream's acknowledgement would come first
        await message.respond(b"42")

    await service.subscribe("orders.price", cb=price)
    assert (await service.request("orders.price", b"", timeout=10)).data == b"42"


async def test_a_services_reply_is_not_taken_for_the_streams(site, service):
    await add_stream(service)
    bus, heard = await site.bus(subjects=THEIRS), []

    async def respond(message):
        heard.append(message)
        await message.respond(b'{"error": {"message": "no"}}')

    await service.subscribe("orders.new", cb=respond)
    await service.flush()
    assert not any(r.duplicate for r in await bus.publish_many("orders.new", range(200)))
    await eventually(lambda: len(heard) >= 200)
    assert len(heard) == 200


async def test_a_chain_through_a_service_is_one_session_and_its_loop_ends(site, service, subjects):
    bus, agent, sessions = await site.bus(subjects=subjects), Agent("clerk"), []

    async def relay(message):
        copied = dict(message.headers)
        if subjects is THEIRS:  # their stream would drop a second message with this id
            del copied["Nats-Msg-Id"]
        for _ in range(2):  # as if it had heard the message twice
            await service.publish("orders.checked", message.data, headers=copied)

    @agent.on("orders.checked")
    async def again(order, ctx):
        sessions.append(ctx.session)
        ctx.publish("orders.check", order)

    await service.subscribe("orders.check", cb=relay)
    await service.flush()
    async with bus.running(agent):
        receipt = await bus.publish("orders.check", {"text": "please check this order"})
        [incident] = await eventually(bus.incidents)
    assert (incident.kind, incident.session) == ("loop", receipt.session)
    assert set(sessions) == {receipt.session}
    assert (await site.duplicates(bus))["inbox"] >= len(sessions) > 1


async def test_turning_plain_on_and_off_strands_and_doubles_nothing(site, service, subjects):
    agent, seen = site.listener("orders.*")
    bus = await site.bus()
    await bus.serve(agent, until_idle=True)
    await bus.publish("orders.new", "before", key="k")
    bus = await apply(await site.bus(subjects=subjects))
    await bus.publish("orders.new", "on")
    await bus.publish("orders.new", "repeat", key="k")
    await send(service, "orders.new", "plain", bus)
    bus = await apply(await site.bus(subjects=OFF))
    heard = await listen(service, "orders.new")
    await bus.publish("orders.new", "off")
    await service.publish("orders.new", b'"unheard"')
    await eventually(lambda: heard)

    await bus.serve(agent, until_idle=True)

    assert sorted(seen) == ["before", "off", "on", "plain"]
    assert [message.data for message in heard] == [b'"unheard"']


async def test_messages_wait_for_a_first_launch_after_plain_is_turned_off(site, service):
    await send(service, "orders.new", 1, await site.bus(subjects=OWN))
    await send(service, "orders.other", 2, await site.bus())
    bus = await apply(await site.bus(subjects=OFF))
    await add_stream(service)  # the subjects are free again
    agent, seen = site.listener("orders.new")
    await bus.serve(agent, until_idle=True)
    assert seen == [1]


async def test_their_stream_is_left_as_it_was(site, service, monkeypatch):
    monkeypatch.setattr(plain, "LATE_SECONDS", 0)
    await add_stream(service, duplicate_window=7)
    before = (await service.jetstream().stream_info("ORDERS")).config
    bus = await site.bus(subjects=THEIRS)
    await send(service, "orders.new", "old", bus)
    (new, fresh), (old, history) = site.listener(">"), site.listener(">", "all", start="all")
    await bus.serve(new, old, until_idle=True)
    await send(service, "orders.new", "new", bus)
    await bus.serve(new, old, until_idle=True)
    assert (fresh, history) == (["new"], ["old", "new"])
    report = (await rule_reports(core_of(bus).broker, None))[0]
    assert (report.pattern, report.dedup_window, report.stream.name) == ("orders.>", 7, "ORDERS")

    bus = await apply(await site.bus(subjects=OFF))
    await core_of(bus).broker.streams.drop_drained()
    after = await service.jetstream().stream_info("ORDERS")
    assert (after.config, after.state.messages, after.state.consumer_count) == (before, 2, 0)


@pytest.mark.parametrize("config", [{"subjects": ["orders.eu.*"]}, {"no_ack": True}], ids=str)
async def test_a_subject_that_their_stream_does_not_acknowledge(site, service, config):
    await add_stream(service, **config)
    bus, heard = await site.bus(subjects=THEIRS), await listen(service, "orders.>")
    agent, seen = site.listener("orders.*.new")
    async with bus.running(agent):
        await bus.publish("orders.us.new", 1)
        await service.publish("orders.eu.old", b"0")
        await service.publish("orders.eu.new", b"2")
        await eventually(lambda: len(seen) == 2 and len(heard) == 3)
    assert sorted(seen) == [1, 2] and await site.duplicates(bus) == {}


async def test_a_work_queue(site, service):
    await add_stream(service, retention=RetentionPolicy.WORK_QUEUE)
    await service.jetstream().add_consumer("ORDERS", durable_name="billing")
    with pytest.raises(FiammeError, match="work queue ORDERS, which billing consumes"):
        await site.bus(subjects=THEIRS)
    await service.jetstream().delete_consumer("ORDERS", "billing")
    bus = await site.bus(subjects=THEIRS)
    await send(service, "orders.new", 1, bus)
    with pytest.raises(FiammeError, match='start="all"'):
        await bus.serve(site.listener("orders.*")[0], until_idle=True)
    agent, seen = site.listener("orders.*", start="all")
    await bus.serve(agent, until_idle=True)
    assert seen == [1]


async def test_mistaken_rules_are_refused_with_their_cure(site, service):
    with pytest.raises(FiammeError, match="which the broker does not have"):
        await site.bus(subjects=THEIRS)
    await add_stream(service)
    with pytest.raises(FiammeError, match='add stream = "ORDERS"'):
        await site.bus(subjects=OWN)
    with pytest.raises(FiammeError, match=r"whose subjects are orders\.>"):
        await site.bus(subjects={"order.>": {"stream": "ORDERS"}})


async def test_another_services_settings_do_not_turn_plain_off(site, service, caplog):
    await site.bus(subjects=OWN)
    bus, (agent, seen) = await site.bus(), site.listener("orders.*")
    async with bus.running(agent):
        await service.publish("orders.new", b"1")
        await eventually(lambda: seen)
    assert "orders.> stays plain" in caplog.text


async def test_a_running_agent_follows_plain_on_and_off(site, service, subjects, monkeypatch):
    monkeypatch.setattr(plain, "LATE_SECONDS", 0)
    bus, (agent, seen) = await site.bus(), site.listener("orders.*")
    async with bus.running(agent):
        await apply(await site.bus(subjects=subjects))
        await service.publish("orders.new", b"1")
        await eventually(lambda: seen == [1])
        await apply(await site.bus(subjects=OFF))
        await eventually(lambda: not core_of(bus).broker.streams.rules.active_plain())
        if subjects is THEIRS:

            async def left():
                return not await service.jetstream().consumers_info("ORDERS")

            await eventually(left)


async def test_a_new_pattern_skips_what_the_inbox_may_have_forgotten(site, service):
    await add_stream(service)
    bus = await site.bus(subjects=THEIRS, defaults={"retention": "1s"})
    narrow, first = site.listener("orders.new")
    await bus.serve(narrow, until_idle=True)
    await send(service, "orders.new", "old", bus)
    await bus.serve(narrow, until_idle=True)
    await site.outlast(1)
    await send(service, "orders.new", "waiting", bus)
    wide, second = site.listener("orders.*")
    await bus.serve(wide, until_idle=True)
    assert (first, second) == (["old"], ["waiting"])
    consumers = await service.jetstream().consumers_info("ORDERS")
    assert [consumer.delivered.consumer_seq for consumer in consumers] == [1, 1]


async def test_a_lost_ledger_is_recovered_from_plain_subjects(site, service, subjects):
    bus, (agent, seen) = await site.bus(subjects=subjects), site.listener("orders.*")
    await bus.serve(agent, until_idle=True)
    await send(service, "orders.new", 1, bus)
    await bus.serve(agent, until_idle=True)
    await ledger_command("recover", "listener", "--yes", "--url", site.url, "--ledger", "new.db")
    await (await site.bus(ledger="new.db", subjects=subjects)).serve(agent, until_idle=True)
    assert seen == [1, 1]


async def test_the_log_and_the_doctor_give_the_lines_that_make_an_agent_hear(site, service, caplog):
    await add_stream(service)
    await site.bus(namespace="other")
    agent, seen = site.listener("*.*")
    await (await site.bus()).serve(agent, site.listener(">", "all")[0], until_idle=True)
    warnings = [r.message for r in caplog.records if "does not hear" in r.message]
    lines = warnings[0].partition("settings:")[2]
    assert len(warnings) == 2 and '[subjects."orders.*"]' in lines
    assert lines in (await doctor("--url", site.url))[1]["plain"]

    Path("fiamme.toml").write_text(lines)
    async with Bus(site.url, ledger=site.ledger) as bus, bus.running(agent):
        await service.publish("orders.new", b"1")
        await eventually(lambda: seen)
    assert "listener" not in (await doctor("--url", site.url))[1]["plain"]


async def test_what_their_stream_refuses_is_reported_as_unsent(site, service, monkeypatch):
    monkeypatch.setattr(status, "LATE_OUTBOX_SECONDS", 0.1)
    await add_stream(service, max_msg_size=2000)
    bus, agent = await site.bus(subjects=THEIRS, worker={"grace": "10ms"}), Agent("a")

    @agent.on("go")
    async def go(_, ctx):
        ctx.publish("orders.large", "x" * 5000)

    async def problems():
        return (await status.status_report(core_of(bus).broker, ledger)).problems

    async with bus.running(agent):
        receipt, ledger = await bus.publish("go"), (await core_of(bus).admin()).ledger
        await eventually(lambda: site.rows(bus, "SELECT 1 FROM fiamme.outbox WHERE owner IS NULL"))
        assert "max_msg_size" in (await eventually(problems))[0]
        settings = core_of(bus).project.settings
        report = await ledger.read(lambda tx: session_report(tx, receipt.session, settings))
        await bus.cancel(receipt.session)
        assert not await site.rows(bus, "SELECT 1 FROM fiamme.outbox WHERE refusal IS NOT NULL")
    assert [each.cause for each in report.waiting_for] == ["outbox"]
    assert report.messages[1].state == "unsent" and "max_msg_size" in report.messages[1].reason


async def test_what_their_stream_refuses_after_a_cancel_is_dropped(site, service):
    await add_stream(service, max_msg_size=2000)
    bus, agent = await site.bus(subjects=THEIRS, worker={"grace": "10ms"}), Agent("a")

    @agent.on("go")
    async def go(_, ctx):
        ctx.publish("orders.large", "x" * 5000, delay="1h")

    async def unsent(count):
        return len(await site.rows(bus, "SELECT 1 FROM fiamme.outbox WHERE internal = 0")) == count

    async with bus.running(agent):
        receipt = await bus.publish("go")
        await eventually(lambda: unsent(1))
        await bus.cancel(receipt.session)
        await site.execute(bus, "UPDATE fiamme.outbox SET due = 0")
        await eventually(lambda: unsent(0))


async def test_a_services_message_is_found_before_an_agent_has_taken_it(site, service, subjects):
    bus, (agent, _) = await site.bus(subjects=subjects), site.listener("orders.*", start="all")
    await bus.serve(agent, until_idle=True)
    await send(service, "orders.new", 1, bus)
    [session] = [found.session async for found, _ in stored_messages(core_of(bus).broker)]
    await bus.serve(agent, until_idle=True)
    assert (await bus.session(session)).state == "done"


async def test_the_doctor_sees_a_stream_that_has_no_room_for_a_consumer(site, service):
    await add_stream(service, max_consumers=1)
    await service.jetstream().add_consumer("ORDERS", durable_name="theirs")
    Path("fiamme.toml").write_text('[subjects."orders.>"]\nplain = true\nstream = "ORDERS"\n')
    assert "raise its max_consumers" in str(await doctor("--url", site.url))


async def test_a_plain_subject_carries_a_tenant_and_refuses_a_delay(site, subjects):
    bus, agent = await site.bus(subjects=subjects), Agent("whose")

    @agent.on("orders.new")
    async def whose(payload, ctx):
        return ctx.tenant

    async with bus.running(agent):
        assert [await bus.request("orders.new", key=1, tenant=t) for t in "ab"] == ["a", "b"]
        with pytest.raises(FiammeError, match="plain subject"):
            await bus.publish("orders.new", delay="1m")
    assert await site.outcomes(bus) == {"done": 2}
