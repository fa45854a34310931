"""The tables of what attempts have done: stored results, and the events that a trace shows."""

from typing import NamedTuple

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction


class Record(NamedTuple):
    """A result that later attempts at the same message get back."""

    seq: int
    kind: str
    name: str
    started: float
    finished: float
    value: bytes


class Entries(msgspec.Struct):
    """What an attempt has done since its last write. It is stored even if the attempt fails."""

    records: list[Record] = []
    events: list[Row] = []
    reentries: int = 0
    tokens: int = 0
    cost: float = 0.0


def read(tx: Transaction, seq: int) -> dict[tuple[str, str], bytes]:
    """A message's stored results, by kind and name."""
    return {(kind, name): value for kind, name, value in tx.run("steps_of", handling=seq)}


def write(tx: Transaction, batches: list[Entries]) -> None:
    latest = {record[:3]: record for entries in batches for record in entries.records}
    tx.batch("write_steps", list(latest.values()))
    tx.batch("insert_events", [event for entries in batches for event in entries.events])


def write_late_step(tx: Transaction, seq: int, name: str, started: float, value: bytes) -> None:
    """Store the result of a thread that outlived its attempt, unless a later attempt has."""
    tx.run("write_late_step", handling=seq, name=name, started=started, now=tx.now, value=value)


def add_event(tx: Transaction, messages: list[int], kind: str, /, **detail: object) -> None:
    text = msgspec.json.encode(detail).decode()
    tx.batch("insert_events", [(seq, kind, tx.now, text) for seq in messages])
