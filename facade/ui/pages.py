"""What each page shows, read from one snapshot of the ledger."""

from bisect import bisect_right
from collections.abc import Callable

from msgspec import Struct, structs

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.reports.messages import TracedMessage
from fiamme.bus.reports.search import Summary, summaries
from fiamme.bus.reports.session import SessionReport, session_report
from fiamme.bus.reports.status import Status, ledger_status
from fiamme.bus.reports.subscribers import Subscribers
from fiamme.bus.reports.traffic import Traffic, traffic
from fiamme.bus.store import incidents
from fiamme.bus.store.incidents import Incident
from fiamme.protocols.errors import UsageError
from fiamme.protocols.settings.model import Settings
from fiamme.protocols.text import printable

from .waterfall import Waterfall, waterfall

FIRST_INCIDENTS = 4
INCIDENT_PAGE = 25
CLOSED_INCIDENTS = 10
RUNNING_SESSIONS = 5
DRIFT_POINTS = 300


class Overview(Struct):
    status: Status
    incidents: list[Incident]
    running: list[Summary]
    traffic: Traffic


class IncidentList(Struct):
    open: list[Incident]
    more: bool
    settled: list[Incident]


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
        _incidents(tx, "page_of_open_incidents", limit=FIRST_INCIDENTS, offset=0),
        summaries(tx, running, subscribers),
        traffic(tx, {agent.name: agent.patterns for agent in status.agents}),
    )


def incident_list(tx: Transaction, page: int) -> IncidentList:
    offset = page * INCIDENT_PAGE
    found = _incidents(tx, "page_of_open_incidents", limit=INCIDENT_PAGE + 1, offset=offset)
    closed = _incidents(tx, "latest_settled_incidents", limit=CLOSED_INCIDENTS)
    return IncidentList(found[:INCIDENT_PAGE], len(found) > INCIDENT_PAGE, closed)


def incident(tx: Transaction, prefix: str) -> Incident:
    return incidents.load(tx, _whole_id(tx, "incident", prefix))


def session(
    tx: Transaction,
    prefix: str,
    settings: Settings,
    subscribers: Subscribers,
    page: int,
    unfolded: list[str],
    trouble: bool,
) -> Session:
    """The last three arguments choose what the waterfall shows."""
    id = _whole_id(tx, "session", prefix)
    report = session_report(tx, id, settings, subscribers)
    return Session(
        structs.replace(report, messages=[], key=report.key and printable(report.key)),
        len(report.messages),
        _drift(report.messages)[-DRIFT_POINTS:],
        waterfall(report.messages, tx.now, page, unfolded, trouble),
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
            raise UsageError(
                f"this ledger has no {kind} {prefix}; it may be past its retention, in another "
                "ledger, or still in the broker"
            )
    raise UsageError(f"more than one {kind} starts with {prefix}; give more of its id")
