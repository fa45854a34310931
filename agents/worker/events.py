"""Acting on what a committed transaction has to tell this process."""

import logging

from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store.duplicates import Duplicate
from fiamme.bus.store.incidents import Incident, Opened
from fiamme.bus.store.leases import Lapse, Takeover
from fiamme.bus.store.sessions import Reading
from fiamme.bus.telemetry.metrics import AGENT
from fiamme.protocols.settings.rules import DEFAULT_CLASS
from fiamme.protocols.wire.headers import TRACEPARENT
from fiamme.protocols.wire.verdicts import Verdict

from .runtime import Runtime

log = logging.getLogger("fiamme")


def spread(runtime: Runtime, tx: Transaction) -> None:
    for news in tx.news:
        match news:
            case Reading() | Verdict():
                runtime.standings.learn(news)
            case Duplicate():
                _report_duplicate(runtime, news)
            case Opened(incident, trace_id):
                _report_incident(runtime, incident, trace_id)
            case Takeover(pid, messages) if messages:
                log.warning(
                    "process %d is gone or silent; messages taken over from it: %d", pid, messages
                )
            case Lapse(seconds):
                log.warning(
                    "this worker was silent for %.1f s, past its lease of %g s: a handler blocked "
                    "the event loop, the process was frozen, or the ledger was away. Another "
                    "replica may have taken over its messages; each still commits once. "
                    "Run blocking code with ctx.step",
                    seconds,
                    runtime.lease.seconds,
                )
                runtime.on_lapse()
    if tx.to_send:
        runtime.outbox.add(tx.to_send)
    if tx.wake:
        runtime.look_in_ledger.set()


def _report_duplicate(runtime: Runtime, duplicate: Duplicate) -> None:
    copy = duplicate.copy
    parent = copy.original_traceparent or ""
    trace_id = parent[3:35] if TRACEPARENT.fullmatch(parent) else copy.session
    log.debug(
        "the %s stopped a duplicate on %s",
        duplicate.layer,
        copy.subject,
        extra={"session": copy.session, "agent": duplicate.agent, "trace_id": trace_id},
    )
    runtime.tracing.duplicate(duplicate.copy, duplicate.layer, duplicate.agent)
    if runtime.metrics:
        rule = _pattern_of(runtime, copy.rule)
        labels = {"fiamme.duplicate.layer": duplicate.layer, "fiamme.rule": rule}
        runtime.metrics.duplicates.add(1, labels)


def _pattern_of(runtime: Runtime, name: str) -> str:
    """Any client can name any class in a notice, so only the known ones become labels."""
    for rule in runtime.broker.streams.rules.all():
        if rule.name == name:
            return rule.pattern or DEFAULT_CLASS
    return "unknown"


def _report_incident(runtime: Runtime, incident: Incident, trace_id: str) -> None:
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
    if runtime.metrics:
        labels = {
            AGENT: incident.agent or "",
            "fiamme.incident.kind": incident.kind,
            "fiamme.incident.state": incident.state,
        }
        runtime.metrics.incidents.add(1, labels)
