"""The targets, and how each is judged from the median figures of its trials."""

from collections.abc import Callable
from typing import NamedTuple

from .trials import Figures

MEMORY_LIMIT_MB = 150
LARGE_LIMIT_MB = 200
SAME_MEMORY = 1.1


class Target(NamedTuple):
    title: str
    goal: str
    trials: tuple[str, ...]
    judge: Callable[..., tuple[str, bool | None]]
    """Takes the trials' figures. Gives the result, and whether it meets the goal, if any."""


def ratio(title: str, ours: str, theirs: str, least: float | None, peer: str) -> Target:
    def judge(a: Figures, b: Figures) -> tuple[str, bool | None]:
        times = a["rate"] / b["rate"]
        text = f"{a['rate']:,.0f}/s against {b['rate']:,.0f}/s: {times:.2f}x"
        if a.get("pruned"):
            text += f"; {a['pruned']:,.0f} rows pruned meanwhile"
        if "spans" in a:
            text += f"; {a['spans']:,.0f} spans arrived, {a['spans_lost']:,.0f} lost"
        return text, least and times >= least and not a.get("spans_lost")

    return Target(title, f"≥ {least:g}x {peer}" if least else f"({peer})", (ours, theirs), judge)


def against_faststream(title: str, ours: str, least: float, variant: str = "") -> list[Target]:
    """In both its forms: a handler call for each message, as in Fiamme, and one for a batch."""
    return [
        ratio(title, ours, f"faststream-each{variant}", least, "FastStream"),
        ratio(title, ours, f"faststream{variant}", least, "FastStream's batch handler"),
    ]


def under(title: str, trial: str, figure: str, limit: float, unit: str) -> Target:
    def judge(figures: Figures) -> tuple[str, bool]:
        return f"{figures[figure]:.3g}{unit}", figures[figure] < limit

    return Target(title, f"under {limit:g}{unit}", (trial,), judge)


def bounded(title: str, trial: str, limit: int = LARGE_LIMIT_MB) -> Target:
    return under(title, trial, "peak_mb", limit, " MB")


def hops(ours: Figures, textbook: Figures) -> tuple[str, bool]:
    times = ours["hop_ms"] / textbook["hop_ms"]
    text = f"{ours['hop_ms']:.2f} ms against {textbook['hop_ms']:.2f} ms: {times:.2f}x"
    return f"{text}; slowest {ours['slowest_hop_ms']:.1f} ms", times <= 1.5


def waiting(ours: Figures) -> tuple[str, bool]:
    return f"{ours['rate']:,.0f}/s", ours["rate"] >= 900


def backlog(long: Figures, short: Figures) -> tuple[str, bool]:
    text = f"{long['peak_mb']:.0f} MB against {short['peak_mb']:.0f} MB"
    return text, long["peak_mb"] < min(MEMORY_LIMIT_MB, short["peak_mb"] * SAME_MEMORY)


def ledger_bytes(unkeyed: Figures, keyed: Figures) -> tuple[str, None]:
    return f"{unkeyed['ledger_bytes']:,.0f}; {keyed['ledger_bytes']:,.0f} with a UUID key", None


RELAY, EMPTY = "Relay at `concurrency=256`", "an empty ledger"
ROWS, PRUNING = "With 1,000,000 rows in the inbox", "While pruning them"

MEASURES = {
    "relay": [
        *against_faststream(RELAY, "fiamme", 2),
        ratio(RELAY, "fiamme", "dbos", 30, "DBOS"),
        ratio(RELAY, "fiamme", "textbook", None, "the textbook inbox and outbox"),
        ratio(RELAY, "fiamme", "nats-fetch", None, "nats-py's `fetch` and `publish_async`"),
        ratio(RELAY, "fiamme", "nats-raw", None, "nats-py's raw pulls: the ceiling"),
    ],
    "sync": against_faststream("With `sync_interval: always`", "fiamme-sync", 1.3, "-sync"),
    "default": against_faststream("At the default concurrency", "fiamme-default", 1),
    "traced": against_faststream("Every span sent over OTLP", "fiamme-traced", 0.6),
    "chain": [
        Target("Median hop of 100", "≤ 1.5x the textbook", ("fiamme-chain", "textbook-chain"), hops)
    ],
    "publish": [ratio("`publish_many`", "fiamme-publish", "nats-publish", 3, "`js.publish`")],
    "waiting": [Target("1,000 handlers that wait 1 s", "≥ 900/s", ("fiamme-waiting",), waiting)],
    "history": [
        ratio(ROWS, "fiamme-history", "fiamme", 0.7, EMPTY),
        ratio(PRUNING, "fiamme-pruning", "fiamme", 0.7, EMPTY),
    ],
    "sustained": [
        ratio(f"{PRUNING}, over 200,000 tasks", "fiamme-sustained", "fiamme-backlog", 0.7, EMPTY)
    ],
    "keyed": [
        ratio(f"{ROWS}, keyed", "fiamme-keyed-history", "fiamme-keyed", 0.7, EMPTY),
        ratio(f"{PRUNING}, keyed", "fiamme-keyed-pruning", "fiamme-keyed", 0.7, EMPTY),
    ],
    "backlog": [
        Target(
            "A backlog of 200,000",
            f"under {MEMORY_LIMIT_MB} MB, and ≤ {SAME_MEMORY}x that at 20,000",
            ("fiamme-backlog", "fiamme"),
            backlog,
        )
    ],
    "large": [
        bounded("A backlog of 1 MB messages", "fiamme-large"),
        bounded("The same, with handlers that wait 1 s", "fiamme-large-slow"),
    ],
    "outage": [
        bounded("The broker down for a minute", "fiamme-outage", MEMORY_LIMIT_MB),
        bounded("The same, with 1 MB messages", "fiamme-large-outage"),
    ],
    "idle": [under("50 idle agents", "fiamme-idle", "percent", 2, "% of a core")],
    "commands": [
        under("`fiamme trace` on 1,000,000 rows", "fiamme-reports", "trace", 1, " s"),
        under("`fiamme status` on 1,000,000 rows", "fiamme-reports", "status", 1, " s"),
        under("`fiamme --help`", "fiamme-help", "seconds", 0.3, " s"),
    ],
    "postgres": [
        ratio("Relay on PostgreSQL", "fiamme-postgres", "dbos-postgres", 20, "DBOS on it")
    ],
    "replicas": [
        ratio(
            "Four replicas, 100 ms handlers",
            "fiamme-four-replicas",
            "fiamme-one-replica",
            3.5,
            "one",
        )
    ],
    "bytes": [
        Target("SQLite ledger bytes per message", "", ("fiamme", "fiamme-keyed"), ledger_bytes)
    ],
}
