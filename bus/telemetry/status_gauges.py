"""The gauges of `fiamme status --http`, which describe a whole namespace."""

from opentelemetry import metrics

from .gauges import Gauge

REPLICA_STATE = "fiamme.replica.state"
SCHEDULE = "fiamme.schedule"


class StatusGauges:
    def __init__(self) -> None:
        meter = metrics.get_meter("fiamme")
        self.up = Gauge(meter, "fiamme.up", "{status}")
        self.problems = Gauge(meter, "fiamme.problems", "{problem}")
        self.backlog = Gauge(meter, "fiamme.backlog", "{message}")
        self.backlog_age = Gauge(meter, "fiamme.backlog.age", "s")
        self.wakeups = Gauge(meter, "fiamme.wakeups", "{message}")
        self.outbox_unsent = Gauge(meter, "fiamme.outbox.unsent", "{message}")
        self.outbox_age = Gauge(meter, "fiamme.outbox.age", "s")
        self.replicas = Gauge(meter, "fiamme.replicas", "{replica}")
        self.open_incidents = Gauge(meter, "fiamme.open.incidents", "{incident}")
        self.overdue = Gauge(meter, "fiamme.schedule.overdue", "{status}")
