"""The rows of the report, and how each is worked out from the median figures of its trials."""

from collections.abc import Callable
from typing import NamedTuple

from .trials import Figures


class Row(NamedTuple):
    title: str
    peer: str
    trials: tuple[str, ...]
    describe: Callable[..., str]
    """Takes the figures of each trial."""


def ratio(title: str, ours: str, theirs: str, peer: str) -> Row:
    def describe(a: Figures, b: Figures) -> str:
        text = f"{a['rate']:,.0f}/s against {b['rate']:,.0f}/s: {a['rate'] / b['rate']:.2f}x"
        if a.get("pruned"):
            text += f"; {a['pruned']:,.0f} rows pruned meanwhile"
        if "spans" in a:
            text += f"; {a['spans']:,.0f} spans arrived, {a['spans_lost']:,.0f} lost"
        return text

    return Row(title, peer, (ours, theirs), describe)


def against_faststream(title: str, ours: str, variant: str = "") -> list[Row]:
    """In both its forms: a handler call for each message, as in Fiamme, and one for a batch."""
    return [
        ratio(title, ours, f"faststream-each{variant}", "FastStream"),
        ratio(title, ours, f"faststream{variant}", "FastStream's batch handler"),
    ]


def single(title: str, trial: str, figure: str, unit: str) -> Row:
    return Row(title, "", (trial,), lambda figures: f"{figures[figure]:.3g}{unit}")


def memory(title: str, trial: str) -> Row:
    return single(title, trial, "peak_mb", " MB")


def cpu(today: Figures, release: Figures) -> str:
    times = today["cpu_us"] / release["cpu_us"]
    return f"{today['cpu_us']:,.0f} µs against {release['cpu_us']:,.0f} µs: {times:.2f}x"


def hops(ours: Figures, textbook: Figures) -> str:
    times = ours["hop_ms"] / textbook["hop_ms"]
    text = f"{ours['hop_ms']:.2f} ms against {textbook['hop_ms']:.2f} ms: {times:.2f}x"
    return f"{text}; slowest {ours['slowest_hop_ms']:.1f} ms"


def backlog(long: Figures, short: Figures) -> str:
    return f"{long['peak_mb']:.0f} MB against {short['peak_mb']:.0f} MB"


def ledger_bytes(unkeyed: Figures, keyed: Figures) -> str:
    return f"{unkeyed['ledger_bytes']:,.0f}; {keyed['ledger_bytes']:,.0f} with a UUID key"


RELAY, EMPTY = "Relay at `concurrency=256`", "An empty ledger"
ROWS, PRUNING = "With 1,000,000 rows in the inbox", "While pruning them"

MEASURES = {
    "relay": [
        *against_faststream(RELAY, "fiamme"),
        ratio(RELAY, "fiamme", "dbos", "DBOS"),
        ratio(RELAY, "fiamme", "textbook", "The textbook inbox and outbox"),
        ratio(RELAY, "fiamme", "nats-fetch", "nats-py's `fetch` and `publish_async`"),
        ratio(RELAY, "fiamme", "nats-raw", "nats-py's raw pulls"),
    ],
    "cpu": [Row("CPU time of a relayed message", "Fiamme 0.1.0", ("fiamme", "release"), cpu)],
    "sync": against_faststream("With `sync_interval: always`", "fiamme-sync", "-sync"),
    "default": against_faststream("At the default concurrency", "fiamme-default"),
    "traced": against_faststream("Every span sent over OTLP", "fiamme-traced"),
    "chain": [Row("Median hop of 100", "The textbook", ("fiamme-chain", "textbook-chain"), hops)],
    "publish": [ratio("`publish_many`", "fiamme-publish", "nats-publish", "`js.publish`")],
    "waiting": [single("1,000 handlers that wait 1 s", "fiamme-waiting", "rate", "/s")],
    "history": [
        ratio(ROWS, "fiamme-history", "fiamme", EMPTY),
        ratio(PRUNING, "fiamme-pruning", "fiamme", EMPTY),
    ],
    "sustained": [
        ratio(f"{PRUNING}, over 200,000 tasks", "fiamme-sustained", "fiamme-backlog", EMPTY)
    ],
    "keyed": [
        ratio(f"{ROWS}, keyed", "fiamme-keyed-history", "fiamme-keyed", EMPTY),
        ratio(f"{PRUNING}, keyed", "fiamme-keyed-pruning", "fiamme-keyed", EMPTY),
    ],
    "backlog": [Row("A backlog of 200,000", "20,000", ("fiamme-backlog", "fiamme"), backlog)],
    "large": [
        memory("A backlog of 1 MB messages", "fiamme-large"),
        memory("The same, with handlers that wait 1 s", "fiamme-large-slow"),
    ],
    "outage": [
        memory("The broker down for a minute", "fiamme-outage"),
        memory("The same, with 1 MB messages", "fiamme-large-outage"),
    ],
    "idle": [single("50 idle agents", "fiamme-idle", "percent", "% of a core")],
    "commands": [
        single("`fiamme trace` on 1,000,000 rows", "fiamme-reports", "trace", " s"),
        single("`fiamme status` on 1,000,000 rows", "fiamme-reports", "status", " s"),
        single("`fiamme --help`", "fiamme-help", "seconds", " s"),
    ],
    "postgres": [
        ratio("Relay on PostgreSQL", "fiamme-postgres", "dbos-postgres", "DBOS on PostgreSQL")
    ],
    "replicas": [
        ratio("Four replicas, 100 ms handlers", "fiamme-four-replicas", "fiamme-one-replica", "One")
    ],
    "bytes": [Row("SQLite ledger bytes per message", "", ("fiamme", "fiamme-keyed"), ledger_bytes)],
}
