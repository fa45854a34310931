"""Each fault that the doctor knows, made on a real broker and ledger."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fiamme import Agent, Bus, Retry
from fiamme.bus.operations import broker_checks
from fiamme.bus.operations.doctor import has_wal_reset_fault
from fiamme.client import core_of
from fiamme.protocols.errors import UsageError
from tests.support import NatsServer, eventually, free_port

from .commands import doctor, doctor_text, ledger_command

# Facts about the servers under test: a 2.9 broker, and PostgreSQL without fsync.
OF_THE_SERVERS = {"broker", "postgres"}


def agent_on(name, subject):
    agent = Agent(name)

    @agent.on(subject)
    async def take(task: dict, ctx):
        if task.get("later"):
            raise Retry(after="1h")

    return agent


async def test_a_sound_installation_has_no_finding(project, ledger):
    async with Bus(ledger=ledger) as bus, bus.running(agent_on("worker", "jobs")):
        await bus.request("jobs", {})
        status, found = await doctor("--ledger", ledger)
    assert (status, found.keys() - OF_THE_SERVERS) == (0, set())


async def test_it_creates_nothing(tmp_path, nats, namespace):
    assert await doctor() == (0, {})
    Path("fiamme.toml").write_text(f'url = "{nats.url}"\nnamespace = "{namespace}"')
    for _ in range(2):
        assert "has no streams yet" in await doctor_text()
    assert [file.name for file in tmp_path.iterdir()] == ["fiamme.toml"]


async def test_what_cannot_be_reached_or_read_is_a_finding():
    address = f"me:hunter2@127.0.0.1:{free_port()}"
    status, found = await doctor(
        "--url", f"nats://{address}", "--ledger", f"postgres://{address}/x"
    )
    assert status == 1 and "hunter2" not in str(found)
    assert "cannot reach" in found["broker"] and "cannot be reached" in found["ledger"]
    Path("notes.db").write_text("not a database, but long enough to be taken for one\n" * 20)
    assert "corrupt" in (await doctor("--ledger", "notes.db"))[1]["ledger"]
    Path("fiamme.toml").write_text("namespace = ")
    assert (await doctor())[1]["settings"].startswith("problem")


async def test_strays_are_found_and_retired(project):
    async with Bus() as bus:
        await bus.publish("old.jobs", {"later": True})
        await bus.serve(agent_on("worker", "old.jobs"), agent_on("gone", "mail"), until_idle=True)
        await bus.serve(agent_on("worker", "new.jobs"), until_idle=True)
        await bus.publish("mail", {})
        await bus.publish("new.jbos", {})

    status, found = await doctor()

    assert status == 1
    assert "worker, which has no handler for old.jobs (1)" in found["handlers"]
    assert "new.jbos (1)" in found["subjects"] and "mail" not in found["subjects"]
    assert "on old.jobs belongs to no agent" in found["consumers"]
    assert "fiamme ledger retire gone" in found["agents"] and "worker" not in found["agents"]
    with pytest.raises(UsageError, match="add --yes"):
        await ledger_command("retire", "gone")
    assert "removed 2 consumer(s)" in await ledger_command("retire", "gone", "--yes")
    assert (await doctor())[1].keys() - OF_THE_SERVERS == {"handlers", "subjects"}


async def test_streams_that_differ_from_the_rules(project):
    async with Bus() as bus:
        jetstream, names = core_of(bus).broker.jetstream, core_of(bus).broker.names
        config = (await jetstream.stream_info(names.stream("default")))["config"]
        edited = config | {"duplicate_window": 10**9, "max_msgs": 5}
        await jetstream.call(f"STREAM.UPDATE.{config['name']}", edited)
        await jetstream.call(f"STREAM.DELETE.{names.control_stream}")
    project.write_text(project.read_text() + '[defaults]\nretention = "1d"\n[broker]\nreplicas = 3')

    status, found = await doctor()

    assert status == 1
    for fault in ("dedup_window of 1s", "max_msgs = 5", "_control is missing", "not those in the"):
        assert fault in found["streams"]
    assert "the settings ask for 3" in found["replicas"]


async def test_a_backlog_near_retention_is_a_problem(project):
    project.write_text(project.read_text() + '[defaults]\nretention = "1s"')
    async with Bus() as bus:
        await bus.serve(agent_on("slow", "jobs"), until_idle=True)
        await bus.publish("jobs", {})

        async def reported():
            await bus.publish("jobs", {}, dedup=False)
            status, found = await doctor()
            return status and found["backlog"]

        assert "raise retention" in await eventually(reported)


async def test_clock_skew(project, monkeypatch):
    async with Bus():
        pass
    monkeypatch.setattr(broker_checks, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    status, found = await doctor()
    assert status == 1 and "ahead of the broker's" in found["clock"]


async def test_an_account_that_is_nearly_full(nats_binary, tmp_path):
    config = "accounts { A { jetstream { max_file: 100000 }, users: [{user: a, password: b}] } }"
    with NatsServer(tmp_path / "nats", binary=nats_binary, config=config) as server:
        url = server.url.replace("//", "//a:b@")
        async with Bus(url) as bus:
            await bus.publish("jobs", b"x" * 85_000)
        assert "of its 100000 bytes" in (await doctor("--url", url))[1]["limits"]


def test_versions_with_known_faults():
    versions = ("2.8.4", "2.9.10", "2.10.19", "2.10.20", "2.10.22", "2.10.23", "2.15.1-RC.1")
    levels = [broker_checks.version(version, "").level for version in versions]
    assert levels == ["problem", "warning", "ok", "problem", "problem", "ok", "ok"]
    assert all(map(has_wal_reset_fault, [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 51, 2)]))
    assert not any(map(has_wal_reset_fault, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 52, 0)]))
