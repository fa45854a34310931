"""Acting on what a committed transaction has to tell this process."""

import contextlib
import logging

from fiamme.agents.attempt.services import Services
from fiamme.bus.ledger.transaction import Event
from fiamme.bus.store.events import (
    DuplicateStopped,
    LeaseLapsed,
    MessagesLeft,
    UsageRead,
    VerdictRead,
    WorkerLost,
    WorkReady,
)
from fiamme.bus.store.incidents import Incident, IncidentOpened
from fiamme.bus.store.waits import Answered, Parked
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.bus.telemetry.tracing import Processing
from fiamme.protocols.errors import FiammeError
from fiamme.protocols.settings.rules import DEFAULT_CLASS
from fiamme.protocols.wire import headers
from fiamme.protocols.wire.headers import TRACEPARENT

from .maintenance import Maintenance
from .poller import Poller
from .scheduler import Scheduler

log = logging.getLogger("fiamme")


def dispatch(
    events: list[Event],
    services: Services,
    scheduler: Scheduler,
    poller: Poller,
    maintenance: Maintenance,
) -> None:
    for event in events:
        match event:
            case UsageRead():
                services.sessions.add_usage(event)
            case VerdictRead(verdict):
                services.sessions.add_verdict(verdict)
            case Answered() | Parked():
                services.signals.on_event(event)
            case WorkReady():
                poller.wake()
            case MessagesLeft():
                maintenance.messages_left.set()
            case DuplicateStopped():
                _report_duplicate(services, event)
            case IncidentOpened(incident, trace_id):
                _report_incident(services, incident, trace_id)
            case WorkerLost(pid, messages) if messages:
                log.warning(
                    "process %d is gone or silent; messages taken over from it: %d", pid, messages
                )
                _end_lost_spans(services, event)
            case LeaseLapsed(seconds):
                log.warning(
                    "this worker was silent for %.1f s, past its lease of %g s: a handler blocked "
                    "the event loop, the process was frozen, or the ledger was away. Another "
                    "replica may have taken over its messages; each still commits once. "
                    "Run blocking code with ctx.step",
                    seconds,
                    services.lease.seconds,
                )
                scheduler.give_back()
                services.dispatcher.on_lapse()


def _end_lost_spans(services: Services, worker: WorkerLost) -> None:
    for lost in worker.attempts if services.tracing.tracer else ():
        with contextlib.suppress(FiammeError):  # its next attempt reports unreadable headers
            envelope = headers.read(lost.subject, lost.headers)
            place = lost.agent, lost.pattern, lost.number, lost.seq, lost.fence
            services.tracing.lost(
                Processing(envelope, *place), lost.due, worker.expired, lost.calls
            )


def _report_duplicate(services: Services, duplicate: DuplicateStopped) -> None:
    copy = duplicate.copy
    parent = copy.original_traceparent or ""
    trace_id = parent[3:35] if TRACEPARENT.fullmatch(parent) else copy.session
    log.debug(
        "the %s stopped a duplicate on %s",
        duplicate.layer,
        copy.subject,
        extra={"session": copy.session, "agent": duplicate.agent, "trace_id": trace_id},
    )
    services.tracing.duplicate(duplicate.copy, duplicate.layer, duplicate.agent)
    if services.metrics:
        rule = _pattern_of(services, copy.rule)
        labels = {"fiamme.duplicate.layer": duplicate.layer, "fiamme.rule": rule}
        services.metrics.duplicates.add(1, labels)


def _pattern_of(services: Services, name: str) -> str:
    """Any client can name any class in a notice, so only the known ones become labels."""
    for rule in services.broker.streams.rules.all():
        if rule.name == name:
            return rule.pattern or DEFAULT_CLASS
    return "unknown"


def _report_incident(services: Services, incident: Incident, trace_id: str) -> None:
    observed = incident.state == "observed"
    log.log(
        logging.WARNING if observed else logging.ERROR,
        "%s incident %s%s: %s on %s: %s",
        incident.kind,
        incident.id[:12],
        " (observed only)" if observed else "",
        incident.agent,
        incident.subject,
        incident.reason,
        extra={"session": incident.session, "agent": incident.agent, "trace_id": trace_id},
    )
    if services.metrics:
        labels = {
            AGENT: incident.agent or "",
            "fiamme.incident.kind": incident.kind,
            "fiamme.incident.state": incident.state,
        }
        services.metrics.incidents.add(1, labels)
