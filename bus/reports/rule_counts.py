"""What each dedup rule has stopped."""

from msgspec import Struct

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.settings.rules import Rules

LAYERS = ("broker", "inbox")
LATEST = 10


class Copy(Struct, frozen=True):
    time: float
    layer: str
    subject: str
    sender: str
    session: str


class RuleCount(Struct, frozen=True, kw_only=True):
    name: str
    pattern: str | None
    dedup_window: float
    retention: float
    retired: bool
    stopped: dict[str, int]
    """By layer, within the rule's retention."""
    latest: list[Copy]


def rule_counts(tx: Transaction, rules: Rules) -> list[RuleCount]:
    return [
        RuleCount(
            name=rule.name,
            pattern=rule.pattern,
            dedup_window=rule.dedup_window,
            retention=rule.retention,
            retired=rule in rules.retired,
            stopped={
                layer: tx.value("stopped_by_rule", rule=rule.name, layer=layer) for layer in LAYERS
            },
            latest=_latest(tx, rule.name),
        )
        for rule in rules.all()
    ]


def _latest(tx: Transaction, rule: str) -> list[Copy]:
    rows = []
    for layer in LAYERS:
        rows += tx.run("latest_stopped_by_rule", rule=rule, layer=layer, limit=LATEST)
    return [Copy(*row) for row in sorted(rows, reverse=True)[:LATEST]]
