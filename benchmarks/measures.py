"""The rows of the report, and how each is worked out from the median figures of its trials."""

from collections.abc import Callable
from typing import NamedTuple

from .rig import Figures
from .workload import QUICK_STEPS, SLOTS, STEP_SECONDS


class Row(NamedTuple):
    title: str
    trials: tuple[str, ...]
    describe: Callable[..., str]
    """Takes the figures of each trial."""


def row(title: str, trial: str, template: str) -> Row:
    return Row(title, (trial,), lambda figures: template.format(**figures))


def rates(title: str, ours: str, theirs: str, peer: str) -> Row:
    def describe(a: Figures, b: Figures) -> str:
        return f"{a['rate']:,.0f}/s; {peer} {b['rate']:,.0f}/s ({a['rate'] / b['rate']:.2f}x)"

    return Row(title, (ours, theirs), describe)


def one_replica(ours: Figures, dbos: Figures) -> str:
    ceiling = SLOTS / STEP_SECONDS
    share = f"{ours['rate'] / ceiling:.0%} of a possible {ceiling:.0f}"
    return f"{ours['rate']:.1f}/s, {share}; DBOS {dbos['rate']:.1f}/s"


def four_replicas(four: Figures, one: Figures, dbos: Figures) -> str:
    times = four["rate"] / one["rate"]
    return f"{four['rate']:.0f}/s, {times:.2f}x one replica; DBOS {dbos['rate']:.0f}/s"


def per_step(ours: Figures, dbos: Figures) -> str:
    a, b = (1000 / QUICK_STEPS / each["rate"] for each in (ours, dbos))
    return f"{a:.2f} ms a step; DBOS {b:.2f} ms"


def cpu(today: Figures, release: Figures) -> str:
    a, b = today["cpu_us"], release["cpu_us"]
    return f"{a:,.0f} µs; Fiamme 0.1.0 {b:,.0f} µs ({a / b:.2f}x)"


def ledger_bytes(unkeyed: Figures, keyed: Figures) -> str:
    return f"{unkeyed['ledger_bytes']:,.0f}; {keyed['ledger_bytes']:,.0f} with a UUID key"


LONGEST = "Longest wait {longest_ms:,.0f} ms"
CANCELLED = LONGEST + "; the cancel took {seconds:.1f} s"
OBJECT = "{seconds:.2f} s, or {times:.2f} times a bare put and get ({bare_seconds:.2f} s)"
PEAK = "{peak_mb:.0f} MB at the peak"

MEASURES = {
    "agents": [
        Row("Agent, PostgreSQL at 5 ms, one replica", ("fiamme-agent", "dbos-agent"), one_replica),
        Row(
            "The same, four replicas",
            ("fiamme-agent-four", "fiamme-agent", "dbos-agent-four"),
            four_replicas,
        ),
    ],
    "steps": [
        Row(
            "20 quick steps, PostgreSQL at 5 ms",
            ("fiamme-steps-distant", "dbos-steps-distant"),
            per_step,
        ),
        Row("20 quick steps, SQLite", ("fiamme-steps", "dbos-steps"), per_step),
    ],
    "blocked": [
        row(
            "Bystander of a statement that blocks for 10 s, PostgreSQL at 5 ms",
            "fiamme-blocked",
            "Median wait {blocked_ms:.0f} ms; {quiet_ms:.0f} ms before",
        )
    ],
    "delayed": [
        row("Bystander of 1,000,000 delayed messages, SQLite", "fiamme-delayed", LONGEST),
        row("The same, PostgreSQL on loopback", "fiamme-delayed-postgres", LONGEST),
    ],
    "cancel": [
        row("Bystander of 50,000 messages held and cancelled, SQLite", "fiamme-cancel", CANCELLED),
        row("The same, PostgreSQL on loopback", "fiamme-cancel-postgres", CANCELLED),
    ],
    "parked": [
        row(
            "100,000 parked handlers",
            "fiamme-parked",
            "{percent:.2f}% of a core; {grown_mb:.1f} MB more memory in the worker that parked "
            "them, {restarted_mb:.1f} MB in a new one",
        ),
        row("A signal to one of them", "fiamme-parked", "Median {signal_ms:.1f} ms"),
    ],
    "chunks": [
        row(
            "200 streams of 50 chunks a second",
            "fiamme-chunks",
            "Median {median_ms:.0f} ms, 99th centile {p99_ms:.0f} ms; {cpu_us:.0f} µs of CPU each",
        )
    ],
    "idle": [row("50 idle agents", "fiamme-idle", "{percent:.2f}% of a core")],
    "chain": [row("A chain of 100 hops", "fiamme-chain", "Median {hop_ms:.1f} ms a hop")],
    "relay": [
        rates("Relay", "fiamme", "faststream", "FastStream"),
        rates("Relay", "fiamme", "faststream-batch", "FastStream's batch handler"),
        rates("Relay", "fiamme", "dbos", "DBOS"),
        row("Relay, PostgreSQL at 5 ms", "fiamme-distant", "{rate:,.0f}/s"),
    ],
    "traced": [
        rates("Relay, every span exported", "fiamme-traced", "faststream-traced", "FastStream")
    ],
    "history": [
        rates(
            "Relay, keyed, 1,000,000 rows in the inbox", "fiamme-history", "fiamme-keyed", "empty"
        )
    ],
    "cpu": [Row("CPU time of a relayed message", ("fiamme", "release"), cpu)],
    "bytes": [Row("Ledger bytes of a relayed message", ("fiamme", "fiamme-keyed"), ledger_bytes)],
    "size": [
        row("A body of 64 MiB, from publish to handler", "fiamme-object", OBJECT),
        row("The same, PostgreSQL on loopback", "fiamme-object-postgres", OBJECT),
        row("Relay's memory, with messages of 50 MB", "fiamme-objects", PEAK),
    ],
    "memory": [
        row("Relay's memory", "fiamme", PEAK),
        row("The same, with messages of 1 MB", "fiamme-large", PEAK),
        row("The same, with the broker down for 10 s", "fiamme-outage", PEAK),
    ],
}
