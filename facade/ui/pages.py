"""What each page shows, read from one snapshot of the ledger."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct, structs

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.messages import TracedMessage
from fiamme.bus.reports.search import Summary, summaries
from fiamme.bus.reports.session import SessionReport, session_report
from fiamme.bus.reports.status import Status, ledger_status
from fiamme.bus.reports.subscribers import Subscribers
from fiamme.bus.reports.traffic import Traffic, traffic
from fiamme.bus.store import held, incidents
from fiamme.bus.store.incidents import HeldMessage, Incident
from fiamme.protocols.errors import UsageError
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.text import printable

from .waterfall import Waterfall, waterfall

FIRST_INCIDENTS = 4
INCIDENT_PAGE = 25
CLOSED_INCIDENTS = 10
HELD_PAGE = 50
HELD_REASONS = 10
LOST_FOR_SECONDS = 86400
RUNNING_SESSIONS = 5
DRIFT_POINTS = 300


class Unknown(UsageError):
    """The ledger has nothing with that id."""


class LostProcess(Struct):
    host: str
    pid: int
    seen: float
    agents: list[str]


class Overview(Struct):
    status: Status
    lost: list[LostProcess]
    incidents: list[Incident]
    running: list[Summary]
    traffic: Traffic


class IncidentList(Struct):
    open: list[Incident]
    more: bool
    settled: list[Incident]
    page: int
    pages: int


class HeldList(Struct):
    incident: Incident
    messages: list[HeldMessage]
    reasons: list[tuple[str, int]]
    resumes_whole: str | None
    page: int
    pages: int


class View(NamedTuple):
    """What the waterfall shows."""

    page: int | None
    unfolded: list[str]
    only_trouble: bool
    find: str


class DriftPoint(Struct, order=True):
    time: float
    score: float
    action: str
    """The action that the drift rule asked for."""
    pins: int = 0
    """How often `ctx.pin` pinned the intent between this point and the next."""


class Session(Struct):
    report: SessionReport
    """The report without its messages. The waterfall has one page of them."""
    messages: int
    drift: list[DriftPoint]
    waterfall: Waterfall


def overview(
    tx: Transaction, add_broker_status: Callable[[Status], None], subscribers: Subscribers
) -> Overview:
    status = ledger_status(tx)
    add_broker_status(status)
    running = [session for (session,) in tx.run("running_sessions", limit=RUNNING_SESSIONS)]
    return Overview(
        status,
        _lost(status),
        _incidents(tx, "page_of_open_incidents", limit=FIRST_INCIDENTS, offset=0),
        summaries(tx, running, subscribers),
        traffic(tx, {agent.name: agent.patterns for agent in status.agents}),
    )


def _lost(status: Status) -> list[LostProcess]:
    """Processes that died lately, and in whose place none has started. A start replaces one."""
    lost: dict[tuple[str, int], LostProcess] = {}
    for agent in status.agents:
        starts = sorted(replica.started for replica in agent.replicas)
        for each in sorted(agent.replicas, key=lambda replica: replica.seen):
            if each.state != "replaced":
                continue
            if (place := bisect_right(starts, each.seen)) < len(starts):
                del starts[place]
            elif each.seen >= status.time - LOST_FOR_SECONDS:
                process = LostProcess(each.host, each.pid, each.seen, [])
                lost.setdefault((each.host, each.pid), process).agents.append(agent.name)
    return list(lost.values())


def _clamp(page: int, count: int, size: int) -> tuple[int, int]:
    """The page to show, and how many there are. A page past the end gives way to the last."""
    pages = max(1, -(-count // size))
    return min(page, pages - 1), pages


def incident_list(tx: Transaction, page: int) -> IncidentList:
    page, pages = _clamp(page, tx.value("unclosed_incident_count"), INCIDENT_PAGE)
    found = _incidents(
        tx, "page_of_open_incidents", limit=INCIDENT_PAGE, offset=page * INCIDENT_PAGE
    )
    closed = _incidents(tx, "latest_settled_incidents", limit=CLOSED_INCIDENTS)
    return IncidentList(found, page + 1 < pages, closed, page, pages)


def held_list(tx: Transaction, prefix: str, page: int) -> HeldList:
    found = incident(tx, prefix)
    page, pages = _clamp(page, found.held, HELD_PAGE)
    rows = tx.run("held_messages", id=found.id, after=-1, limit=HELD_PAGE, offset=page * HELD_PAGE)
    messages = [incidents.held_message(tx, row, whole=False) for row in rows]
    return HeldList(
        found,
        [structs.replace(m, key=m.key and printable(m.key)) for m in messages],
        [(why, n) for why, n in tx.run("held_reasons", id=found.id, limit=HELD_REASONS)],
        held.resumes_whole(found),
        page,
        pages,
    )


def payload(tx: Transaction, prefix: str, message: str) -> str:
    found = held.one(tx, _whole_id(tx, "incident", prefix), message)
    if found.size > incidents.LARGEST_PAYLOAD:
        raise UsageError(
            f"the payload is too large for a page; see `fiamme incidents {prefix[:12]} --messages`"
        )
    if found.payload is None:
        return f"Not UTF-8. In base64:\n{found.payload_base64}"
    return printable(found.payload, sys.maxsize, keep="\n\t")


def incident(tx: Transaction, prefix: str) -> Incident:
    return incidents.load(tx, _whole_id(tx, "incident", prefix))


def session(
    tx: Transaction, prefix: str, settings: Settings, subscribers: Subscribers, view: View
) -> Session:
    report = session_report(tx, _whole_id(tx, "session", prefix), settings, subscribers)
    return session_page(report, tx.now, view)


def session_page(report: SessionReport, now: float, view: View) -> Session:
    return Session(
        structs.replace(report, messages=[], key=report.key and printable(report.key)),
        len(report.messages),
        _drift(report.messages)[-DRIFT_POINTS:],
        waterfall(report.messages, now, *view),
    )


def _drift(messages: list[TracedMessage]) -> list[DriftPoint]:
    points: list[DriftPoint] = []
    unmeasured: list[float] = []
    for message in messages:
        latest, turns = None, set()
        for event in message.events:
            if event.kind == "drift" and event.detail.get("score") is not None:
                latest = DriftPoint(event.time, event.detail["score"], event.detail["action"])
                points.append(latest)
            # A retry pins the same turns again, so count each turn once.
            elif event.kind == "pinned" and event.detail["turn"] not in turns:
                turns.add(event.detail["turn"])
                if latest:
                    latest.pins += 1
                else:
                    unmeasured.append(event.time)
    points.sort()
    for time in unmeasured if points else ():
        points[max(bisect_right(points, time, key=lambda point: point.time) - 1, 0)].pins += 1
    return points


def _incidents(tx: Transaction, query: str, **params: int) -> list[Incident]:
    return [incidents.load(tx, id) for (id,) in tx.run(query, **params)]


def _whole_id(tx: Transaction, kind: str, prefix: str) -> str:
    query = "incidents_like" if kind == "incident" else "sessions_like"
    match tx.run(query, prefix=prefix, beyond=prefix + "g"):
        case [(id,)]:
            return str(id)
        case []:
            raise Unknown(
                f"this ledger has no {kind} {prefix}; it may be past its retention, or in another "
                "ledger"
            )
    raise UsageError(f"more than one {kind} starts with {prefix}; give more of its id")
