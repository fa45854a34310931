"""The settings, and the overrides that apply to a subject or an agent."""

import json
import re
from datetime import time
from typing import Any

from msgspec import Struct, field, structs

from fiamme.protocols.calendar.units import Bytes, Rate, Seconds
from fiamme.protocols.drift.control import DriftSettings
from fiamme.protocols.flow import Limit, TenantLimits
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.subjects import by_specificity, matches

from .rules import Rules

_NO_LIMITS = TenantLimits()
LARGEST_BODY = 256 * 2**20
"""The most that `max_body` may be, since a ledger keeps a body in one row."""


class BrokerSettings(Struct, frozen=True, kw_only=True):
    replicas: int = 1
    fetch: bool = True
    domain: str | None = None
    max_bytes: Bytes | None = None
    max_body: Bytes | None = None
    token: str | None = None
    user: str | None = None
    password: str | None = None
    nkey_file: str | None = None
    creds_file: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_first: bool = False

    def __repr__(self) -> str:
        return f"BrokerSettings(replicas={self.replicas}, ...)"  # the rest may be secret


class WorkerSettings(Struct, frozen=True, kw_only=True):
    grace: Seconds = 30.0
    lease: Seconds = 6.0
    settle: Seconds = 10.0
    first_retry: Seconds = 1.0
    longest_retry: Seconds = 300.0


class TelemetrySettings(Struct, frozen=True, kw_only=True):
    payloads: bool = False
    trace_url: str | None = None


class Settings(Struct, frozen=True, kw_only=True):
    urls: tuple[str, ...] = ()
    ledger: str | None = None
    namespace: str = "fiamme"
    timezone: str = "UTC"
    day_starts: time = time(0)
    rules: Rules = Rules()
    not_plain: tuple[str, ...] = ()
    """The patterns whose tables are not plain. A start turns off their plain rules."""
    loops: LoopLimits = LoopLimits()
    drift: DriftSettings = DriftSettings()
    broker: BrokerSettings = BrokerSettings()
    worker: WorkerSettings = WorkerSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    hold_above: dict[str, Rate] = field(default_factory=dict)
    subject_loops: dict[str, dict[str, Any]] = field(default_factory=dict)
    agent_loops: dict[str, dict[str, Any]] = field(default_factory=dict)
    limits: dict[str, Limit] = field(default_factory=dict)
    tenants: dict[str, TenantLimits] = field(default_factory=dict)
    """A named tenant's entry includes what it inherits from "*"."""

    def __repr__(self) -> str:
        return f"Settings(namespace={self.namespace!r}, ...)"  # addresses may hold passwords

    def loop_limits(self, agent: str, subject: str) -> LoopLimits:
        """`[loops]`, overridden by the agent's table, then by matching subjects' tables."""
        if not (self.subject_loops or self.agent_loops):
            return self.loops
        changes = dict(self.agent_loops.get(agent, {}))
        for pattern in reversed(by_specificity(self.subject_loops)):
            if matches(pattern, subject):
                changes.update(self.subject_loops[pattern])
        return structs.replace(self.loops, **changes)

    def placed(self, line: str, agent: str, subject: str) -> str:
        """Prefix a line of loop settings with the table in which it would take effect."""
        name = line.partition(" ")[0]
        for pattern in by_specificity(self.subject_loops):
            if name in self.subject_loops[pattern] and matches(pattern, subject):
                return f"[subjects.{table_key(pattern)}] {line}"
        # Turning the check off for one agent frees its cycle, and other cycles stay guarded.
        if name in self.agent_loops.get(agent, {}) or line == "patience = 0":
            return f"[agents.{table_key(agent)}] {line}"
        return f"[loops] {line}"

    def tenant_limits(self, tenant: str | None) -> TenantLimits:
        if tenant and self.tenants:
            return self.tenants.get(tenant) or self.tenants.get("*", _NO_LIMITS)
        return _NO_LIMITS

    @property
    def has_tenant_slots(self) -> bool:
        return any(limits.concurrency for limits in self.tenants.values())

    def rate_limit(self, subject: str) -> Rate | None:
        if self.hold_above:
            for pattern in by_specificity(self.hold_above):
                if matches(pattern, subject):
                    return self.hold_above[pattern]
        return None


def table_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
