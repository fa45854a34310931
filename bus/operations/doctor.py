"""`fiamme doctor`: checks that say what to fix. They leave no new stream or ledger."""

import asyncio
import os
import shutil
import sqlite3
import time
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack, closing
from itertools import islice

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.config import Project
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.migrations import connect
from fiamme.bus.ledger.transaction import touch
from fiamme.bus.reports.backlog import DAY, backlogs, outbox_age
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.errors import FiammeError, LedgerError
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres
from fiamme.protocols.settings.rules import Rules
from fiamme.protocols.subjects import matches
from fiamme.protocols.wire.headers import parse_time
from fiamme.protocols.wire.notices import INCIDENT_SUBJECT

from . import broker_checks, postgres_checks
from .dry_run import dry_run
from .findings import Finding, Level, from_sentence
from .moving import MOVING
from .replicas import consumers, live_replicas

LOW_DISK_BYTES = 100 * 2**20
UNSENT_SECONDS = 60.0
SHOWN_SUBJECTS = 5


async def examine(project: Project) -> list[Finding]:
    doctor = _Doctor(project)
    async with AsyncExitStack() as stack:
        await doctor.check("ledger", doctor.open_ledger(stack))
        await doctor.check("broker", doctor.open_broker(stack))
        if broker := doctor.connected:
            rules = project.settings.rules if project.has_rules else broker.streams.rules
            await doctor.check("start", dry_run(broker, rules))
        if broker := doctor.broker:
            await doctor.check("clock", broker_checks.clock(broker))
            await doctor.check("streams", broker_checks.streams(broker, project))
            await doctor.check("agents", _agents(broker, doctor.ledger))
            await doctor.check("subjects", _unconsumed(broker))
            await doctor.check("plain", _unheard(broker))
            await doctor.check("backlog", _backlog(broker, doctor.ledger))
            if doctor.ledger:
                await doctor.check("handlers", _unmatched(broker, doctor.ledger))
    return doctor.findings


class _Doctor:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.findings: list[Finding] = []
        self.connected: Broker | None = None
        self.broker: Broker | None = None
        """Set only if the namespace is in use."""
        self.ledger: Ledger | None = None

    async def check(self, name: str, checking: Awaitable[list[Finding]]) -> None:
        try:
            found = await checking
        except FiammeError as error:
            found = [from_sentence(name, "problem", error)]
        self.findings += found

    async def open_broker(self, stack: AsyncExitStack) -> list[Finding]:
        project = self._project
        if not (project.settings.urls or project.state.is_dir()):
            return [Finding("broker", "ok", "none is set; the first run starts a local one")]
        broker = Broker(project)
        stack.push_async_callback(broker.close)
        await broker.connection.open()
        self.findings.append(
            broker_checks.version(broker.connection.version, broker.connection.url)
        )
        rules = await broker.streams.registry.get(broker.names.rules, Rules)
        self.connected = broker
        if rules is None:
            unused = f"namespace {broker.names.namespace} has no streams yet"
            return [*await broker_checks.limits(broker), Finding("streams", "ok", unused)]
        await broker.streams.load()
        self.broker = broker
        return await broker_checks.limits(broker)

    async def open_ledger(self, stack: AsyncExitStack) -> list[Finding]:
        settings = self._project.settings
        location = settings.ledger or str(self._project.state / "ledger.db")
        if is_postgres(location):
            examine = postgres_checks.examine
            self.findings += await asyncio.to_thread(examine, location, settings.namespace)
        if not await asyncio.to_thread(_is_set_up, location, settings.namespace):
            return [Finding("ledger", "ok", f"none yet; the first agent makes {redact(location)}")]
        ledger = Ledger(location, settings.namespace)
        stack.push_async_callback(ledger.close)
        await ledger.open(verify=True)
        self.ledger = ledger
        await ledger.write(touch)
        found = [Finding("ledger", "ok", f"{redact(location)} can be read and written")]
        found += () if is_postgres(location) else _sqlite(location)
        if (age := await ledger.read(outbox_age)) > UNSENT_SECONDS:
            text = f"a committed message has been unsent for {format_duration(round(age))}"
            cure = "run any agent on this ledger; if one runs, its log says what the broker refuses"
            found.append(Finding("outbox", "warning", text, cure))
        return found


def _is_set_up(location: str, namespace: str) -> bool:
    if not (is_postgres(location) or os.path.exists(location)):
        return False
    with closing(connect(location, namespace)) as database:
        if database.is_set_up():
            return True
        if (
            is_postgres(location)
            and not database.run("may_set_up", {"schema": database.schema})[0][0]
        ):
            raise LedgerError(
                f"this role may not create the schema {database.schema}; "
                "grant it CREATE on the database, or create that schema for it"
            )
        return False


def has_wal_reset_fault(version: tuple[int, int, int]) -> bool:
    first_fixed = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))
    return version < first_fixed


def _sqlite(path: str) -> Iterator[Finding]:
    name = f"SQLite {sqlite3.sqlite_version}"
    if has_wal_reset_fault(sqlite3.sqlite_version_info):
        yield Finding(
            "sqlite",
            "ok",
            f"{name} has the WAL-reset fault, so Fiamme checkpoints under the write lock",
            "if other programs write this file, give them PRAGMA wal_autocheckpoint = 0",
        )
    else:
        yield Finding("sqlite", "ok", name)
    if (free := shutil.disk_usage(path).free) < LOW_DISK_BYTES:
        text = f"the ledger's disk has {free // 2**20} MiB free"
        yield Finding("ledger", "warning", text, "free some space, or shorten retention")


async def _agents(broker: Broker, ledger: Ledger | None) -> list[Finding]:
    records = await broker.streams.registry.agents()
    found: list[Finding] = []
    known = await consumers(broker)
    replicas = await ledger.read(live_replicas) if ledger else []
    running = {agent for replica in replicas for agent in replica.agents}
    running |= {consumer.agent for consumer in known if consumer.agent and consumer.pulled}
    for record in records:
        name, own = record.name, [c for c in known if c.agent == record.name]
        found += _placement(record, ledger)
        if name in running or not own:
            continue
        waiting = sum(consumer.waiting for consumer in own)
        times = [c.info["delivered"].get("last_active") or c.info["created"] for c in own]
        silence = time.time() - max(parse_time(moment) or 0.0 for moment in times)
        if waiting or silence > max(consumer.retention for consumer in own):
            text = f"{name} is not running, and {waiting} message(s) wait for it"
            cure = f"start it or, if it is no longer used, run `fiamme ledger retire {name}`"
            found.append(Finding("agents", "warning", text, cure))
    for consumer in known:
        if consumer.agent is None and not consumer.pulled:
            text = f"consumer {consumer.info['name']} on {consumer.pattern} belongs to no agent"
            found.append(Finding("consumers", "warning", text, "run `fiamme ledger retire`"))
    count = sum(record.name in running for record in records)
    return found or [Finding("agents", "ok", f"{len(records)} known, {count} running")]


def _placement(record: AgentRecord, ledger: Ledger | None) -> Iterator[Finding]:
    if record.ledger_id.startswith(MOVING):
        text = f"the move of {record.name} to another ledger is unfinished, so it cannot start"
        yield Finding("agents", "problem", text, "run the same `fiamme ledger move` again")
    elif not ledger or record.ledger_id != ledger.id:
        yield Finding(
            "agents",
            "warning",
            f"{record.name} keeps its history in another ledger, {record.ledger}",
            "run it with that one; to move it, or if that one is lost, see `fiamme ledger --help`",
        )


async def _unconsumed(broker: Broker) -> list[Finding]:
    """This is only a warning, since a pipeline's last subject may be meant for other clients."""
    names = broker.names
    unconsumed: dict[str, int] = {}
    patterns = [p for record in await broker.streams.registry.agents() for p in record.patterns]
    patterns.append(f"{INCIDENT_SUBJECT}.>")
    for rule in broker.streams.rules.all():
        counts = await broker.jetstream.count_by_subject(names.stream(rule.name), ">")
        for wire, count in counts.items():
            subject = names.unprefixed(wire)
            if not any(matches(pattern, subject) for pattern in patterns):
                unconsumed[subject] = unconsumed.get(subject, 0) + count
    if not unconsumed:
        return [Finding("subjects", "ok", "every stored message has an agent")]
    text = f"no agent takes the messages on {_some(unconsumed)}"
    cure = "if they are tasks, check the subject's spelling, or start its agent before they expire"
    return [Finding("subjects", "warning", text, cure)]


async def _unheard(broker: Broker) -> list[Finding]:
    streams = broker.streams
    warnings = await streams.plain.unheard(streams.rules, await streams.registry.agents())
    return [from_sentence("plain", "warning", warning) for warning in warnings]


async def _backlog(broker: Broker, ledger: Ledger | None) -> list[Finding]:
    found = []
    for backlog in await backlogs(broker, ledger):
        just_lost = backlog.expired_at_least and (backlog.noticed or 0) > time.time() - DAY
        level: Level = "problem" if backlog.nearing or just_lost else "warning"
        found += [from_sentence("backlog", level, warning) for warning in backlog.warnings()]
    return found or [Finding("backlog", "ok", "nothing is near its retention")]


async def _unmatched(broker: Broker, ledger: Ledger) -> list[Finding]:
    rows = await ledger.read(lambda tx: tx.run("waiting_by_subject"))
    records = await broker.streams.registry.agents()
    patterns = {record.name: record.patterns for record in records if record.ledger_id == ledger.id}
    stranded: dict[str, dict[str, int]] = {}
    for agent, subject, count in rows:
        if not any(matches(pattern, subject) for pattern in patterns.get(agent, ())):
            stranded.setdefault(agent, {})[subject] = count
    return [
        Finding(
            "handlers",
            "problem",
            f"messages wait in the ledger for {agent}, which has no handler for {_some(subjects)}",
            "run it once with a handler for them, or end their sessions with `fiamme cancel`",
        )
        for agent, subjects in stranded.items()
    ] or [Finding("handlers", "ok", "every message in the ledger has a handler")]


def _some(counts: dict[str, int]) -> str:
    shown = ", ".join(f"{name} ({n})" for name, n in islice(counts.items(), SHOWN_SUBJECTS))
    more = len(counts) - SHOWN_SUBJECTS
    return f"{shown} and {more} more subjects" if more > 0 else shown
