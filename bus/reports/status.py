"""The state of a namespace: what `fiamme status` shows. Times are seconds since 1970."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

import msgspec

from fiamme.bus.broker.broker import Broker
from fiamme.bus.broker.registry import AgentRecord
from fiamme.bus.ledger.ledger import Ledger
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.leases import Activity
from fiamme.bus.store.pauses import paused_agents
from fiamme.bus.store.processes import is_dead
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.secrets import redact
from fiamme.protocols.settings.addresses import is_postgres

from .backlog import Backlog, backlogs
from .flow import Spending, Waiting, spent_today, waiting
from .schedules import ScheduleStatus, schedule_statuses
from .session import Duplicates
from .waiting import dropped_duplicates

LATE_OUTBOX_SECONDS = 60.0
PAST_REPLICAS = 3

ReplicaState = Literal["live", "stuck", "silent", "stopped", "replaced"]
AgentState = Literal["live", "stuck", "silent", "stopped", "elsewhere"]

_WORST_FIRST: tuple[AgentState, ...] = ("stuck", "silent", "live")


class Replica(msgspec.Struct, kw_only=True):
    """`stuck`: a handler runs past its timeout. `silent`: it died, or its heartbeats stopped.

    A silent one is `replaced` once another has started, or has taken over its work.
    """

    host: str
    pid: int
    state: ReplicaState
    started: float
    seen: float
    running: int
    busy_since: float | None


class AgentStatus(msgspec.Struct, kw_only=True):
    """Its state is its worst replica's, or `elsewhere` if it uses another ledger.

    `waiting`, `delayed` and `held` count messages in the ledger.
    """

    name: str
    state: AgentState = "stopped"
    patterns: list[str] = []
    replicas: list[Replica] = []
    running: int = 0
    waiting: int = 0
    delayed: int = 0
    held: int = 0
    parked: int = 0
    """Handlers in `ctx.wait` or `ctx.sleep`. They are no backlog."""
    paused: float | None = None
    """Since when, if it is paused."""
    in_broker: int | None = None
    ledger: str | None = None
    """Where its ledger is, if that is `elsewhere`."""


class OutboxStatus(msgspec.Struct):
    unsent: int = 0
    delayed: int = 0
    oldest_age: float | None = None
    """For how many seconds the oldest unsent message has been due."""
    refusal: str | None = None
    """Why the broker refuses one of them, if it does."""


class Incidents(msgspec.Struct):
    open: int = 0
    observed: int = 0
    by_kind: dict[str, int] = {}
    """Counts only the open incidents."""


class BrokerStatus(msgspec.Struct, kw_only=True):
    url: str
    version: str
    messages: int
    """Stored, whether handled or not."""


class LedgerStatus(msgspec.Struct, kw_only=True):
    location: str
    sqlite_version: str | None


class Status(msgspec.Struct, kw_only=True):
    time: float
    problems: list[str] = []
    """What makes `fiamme status --check` fail."""
    broker: BrokerStatus | None = None
    ledger: LedgerStatus | None = None
    agents: list[AgentStatus] = []
    backlog: list[Backlog] = []
    schedules: list[ScheduleStatus] = []
    outbox: OutboxStatus = msgspec.field(default_factory=OutboxStatus)
    incidents: Incidents = msgspec.field(default_factory=Incidents)
    waiting_for: list[Waiting] = []
    spent_today: list[Spending] = []
    duplicates: Duplicates = msgspec.field(default_factory=Duplicates)
    duplicates_by_rule: dict[str, Duplicates] = {}
    """Keyed by the rule's name."""


async def status_report(broker: Broker | None, ledger: Ledger | None) -> Status:
    """The broker or the ledger may be missing."""
    status = Status(time=time.time())
    if ledger:
        status = await ledger.read(ledger_status)
        linked = None if is_postgres(ledger.location) else sqlite3.sqlite_version
        status.ledger = LedgerStatus(location=redact(ledger.location), sqlite_version=linked)
    if broker:
        await _add_broker(status, broker, ledger)
    return status


def other_ledgers(agents: Iterable[AgentStatus]) -> str:
    """Such as "a, b use the ledger X". Empty if no agent is `elsewhere`."""
    users: defaultdict[str, list[str]] = defaultdict(list)
    for agent in agents:
        if agent.ledger is not None:
            users[agent.ledger].append(agent.name)
    return "; ".join(
        f"{', '.join(names)} {'uses' if len(names) == 1 else 'use'} the ledger {ledger}"
        for ledger, names in users.items()
    )


def wrong_ledger(agents: list[AgentStatus]) -> str | None:
    """Report a problem if every agent is `elsewhere`, since this ledger then shows no failures."""
    if not agents or any(agent.state != "elsewhere" for agent in agents):
        return None
    return (
        f"no agent keeps its history here: {other_ledgers(agents)}; "
        "give that as --ledger or, if it is lost, see `fiamme ledger --help`"
    )


def mark_if_elsewhere(agent: AgentStatus, record: AgentRecord, ledger_id: str | None) -> None:
    if agent.state == "stopped" and ledger_id != record.ledger_id:
        agent.state, agent.ledger = "elsewhere", record.ledger


def ledger_status(tx: Transaction) -> Status:
    """The part that needs no broker."""
    agents = _agents(tx)
    for name, state, later, count in tx.run("report_work", now=tx.now):
        agent = agents.setdefault(name, AgentStatus(name=name))
        if state == "claimed" and agent.state in ("live", "stuck"):
            agent.running += count
        elif state == "held":
            agent.held += count
        elif state == "parked":
            agent.parked += count
        elif later:
            agent.delayed += count
        else:
            agent.waiting += count
    for name, since in paused_agents(tx).items():
        agents.setdefault(name, AgentStatus(name=name)).paused = since
    status = Status(time=tx.now, agents=[agents[name] for name in sorted(agents)])
    status.waiting_for, status.spent_today = waiting(tx), spent_today(tx)
    count_pauses(status)
    [(rows, delayed, due, refusal, staged)] = tx.run("report_outbox", now=tx.now)
    status.outbox = OutboxStatus(
        rows - delayed + staged, delayed, tx.now - due if rows > delayed else None, refusal
    )
    for state, kind, count in tx.run("report_open_incidents"):
        if state == "open":
            status.incidents.open += count
            status.incidents.by_kind[kind] = count
        else:
            status.incidents.observed += count
    layers: Counter[str] = Counter()
    for rule, layer, count in tx.run("report_duplicates"):
        setattr(status.duplicates_by_rule.setdefault(rule, Duplicates()), layer, count)
        layers[layer] += count
    status.duplicates = Duplicates(layers["broker"], layers["inbox"])
    status.schedules = schedule_statuses(tx)
    status.problems = _problems(status)
    return status


def count_pauses(status: Status) -> None:
    """Call it again once the agents' backlogs in the broker are known."""
    status.waiting_for = [each for each in status.waiting_for if each.cause != "pause"] + [
        Waiting(cause="pause", agent=a.name, count=a.waiting + (a.in_broker or 0), since=a.paused)
        for a in status.agents
        if a.paused
    ]


def _agents(tx: Transaction) -> dict[str, AgentStatus]:
    agents: dict[str, AgentStatus] = {}
    replicas: defaultdict[str, list[tuple[Replica, bool]]] = defaultdict(list)
    for host, machine, pid, recorded, started, seen, expires, doing in tx.run("report_workers"):
        alive = recorded == "running" and expires > tx.now and not is_dead(machine, pid)
        gone: ReplicaState = "stopped" if recorded == "stopped" else "silent"
        for name, activity in msgspec.json.decode(doing, type=dict[str, Activity]).items():
            replica = Replica(
                host=host,
                pid=pid,
                state=("stuck" if activity.overdue else "live") if alive else gone,
                started=started,
                seen=seen,
                running=activity.running if alive else 0,
                busy_since=activity.oldest if alive else None,
            )
            agents[name] = AgentStatus(name=name, patterns=activity.patterns)
            replicas[name].append((replica, recorded == "lost"))
    for name, agent in agents.items():
        agent.replicas = _current(replicas[name])
        states = {replica.state for replica in agent.replicas}
        agent.state = next((state for state in _WORST_FIRST if state in states), "stopped")
    return agents


def _current(replicas: list[tuple[Replica, bool]]) -> list[Replica]:
    """The current replicas, after the few that most recently stopped or were replaced."""
    last_start = max(replica.started for replica, _ in replicas)
    last_beat = max(replica.seen for replica, _ in replicas)
    present: list[Replica] = []
    past: list[Replica] = []
    for replica, taken_over in replicas:
        if replica.state == "silent" and (last_beat if taken_over else last_start) > replica.seen:
            replica.state = "replaced"
        (past if replica.state in ("stopped", "replaced") else present).append(replica)
    return past[-PAST_REPLICAS:] + present


def _problems(status: Status) -> list[str]:
    """A dead process is one problem, however many agents it ran."""
    problems = []
    silent: dict[str, tuple[float, list[str]]] = {}
    for agent in status.agents:
        for replica in agent.replicas:
            process = f"process {replica.pid} on {replica.host}"
            if replica.state == "silent":
                silent.setdefault(process, (replica.seen, []))[1].append(agent.name)
            elif replica.state == "stuck":
                problems.append(
                    f"{agent.name} is stuck: in {process} a handler goes on although its timeout "
                    "has cancelled it; restart that process"
                )
    for process, (seen, names) in silent.items():
        silence = format_duration(max(1, round(status.time - seen)))
        problems.append(
            f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} silent: {process} was last "
            f"heard {silence} ago; start it again"
        )
    age = status.outbox.oldest_age or 0.0
    if age > LATE_OUTBOX_SECONDS and any(agent.state == "live" for agent in status.agents):
        cure = status.outbox.refusal or "see their logs, and check that they can reach the broker"
        problems.append(
            f"a message has waited in the outbox for {format_duration(round(age))} although "
            f"agents run; {cure}"
        )
    return problems


async def _add_broker(status: Status, broker: Broker, ledger: Ledger | None) -> None:
    stored = 0
    for rule in broker.streams.rules.all():
        info = await broker.jetstream.stream_info(broker.names.stream(rule.name))
        stored += info["state"]["messages"] if info else 0
    connection = broker.connection
    status.broker = BrokerStatus(
        url=redact(connection.url), version=connection.version, messages=stored
    )
    agents = {agent.name: agent for agent in status.agents}
    for record in await broker.streams.registry.agents():
        agent = agents.setdefault(record.name, AgentStatus(name=record.name))
        agent.patterns, agent.in_broker = list(record.patterns), 0
        mark_if_elsewhere(agent, record, ledger.id if ledger else None)
    status.agents = [agents[name] for name in sorted(agents)]
    if problem := wrong_ledger(status.agents):
        status.problems.append(problem)
    status.backlog = await backlogs(broker, ledger)
    for backlog in status.backlog:
        if owner := agents.get(backlog.agent):
            owner.in_broker = (owner.in_broker or 0) + backlog.waiting
        status.problems += backlog.warnings()
    count_pauses(status)
    if not ledger:
        status.duplicates.broker = await dropped_duplicates(broker)
