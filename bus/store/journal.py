"""The tables of what attempts have done: stored results, and the events that a trace shows."""

from collections.abc import Sequence

import msgspec

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.errors import UsageError
from fiamme.protocols.replay import (
    CALLS,
    EFFECT,
    FAILURE,
    STEP,
    UNDER_WAY,
    Key,
    Record,
    describe,
    effect_name,
    first_act_after,
)

from .spending import Spent


class Entries(msgspec.Struct):
    """What an attempt has done since its last write. It is stored even if the attempt fails."""

    records: list[Record] = []
    events: list[Row] = []
    reentries: int = 0
    tokens: int = 0
    cost: float = 0.0
    spent: list[Spent] = []


def read(tx: Transaction, seq: int, version: str | None = None) -> dict[Key, Record]:
    """A message's records. After a `diverged` incident was resumed, they become `version`'s."""
    records = {row[1:3]: Record(*row) for row in tx.run("records_of", seq=seq)}
    if version and any(r.resumed == "diverged" and not r.version for r in records.values()):
        tx.run("adopt_records", seq=seq, version=version)
    # An effect that is known not to have happened is no act.
    ids = {tuple(msgspec.json.decode(r.value)): k for k, r in records.items() if r.kind == EFFECT}
    begun = {row[:4] for row in tx.batch("effect_states", list(ids)) if row[4] != "not_done"}
    for id in ids.keys() - begun:
        del records[ids[id]]
    # The first release kept no record of an effect beside the effect's own row.
    for *effect, started in tx.run("effects_of_message", seq=seq):
        name = effect_name(effect[1], effect[3] if effect[2] else None)
        record = Record(seq, EFFECT, name, started, started, msgspec.json.encode(effect))
        records.setdefault(record.key, record)
    # Of a call, it kept only the answer.
    for answer in [record for record in records.values() if record.kind == "call"]:
        name, _, call = answer.name.rpartition(" ")
        record = Record(seq, CALLS, name, answer.started, answer.finished, call.encode())
        records.setdefault(record.key, record)
    return records


def write(tx: Transaction, batches: list[Entries]) -> None:
    latest = {record[:3]: record for entries in batches for record in entries.records}
    tx.batch("write_records", list(latest.values()))
    tx.batch("insert_events", [event for entries in batches for event in entries.events])


def write_late_step(tx: Transaction, step: Record) -> None:
    """Store the result of a thread that outlived its attempt, unless a later attempt has."""
    tx.run("write_late_step", **step._asdict())


def mark_resumed(tx: Transaction, messages: list[Row], kind: str) -> None:
    """After `failed`, steps may run again. After `diverged`, the new path is accepted."""
    if kind in ("failed", "diverged"):
        tx.batch("mark_resumed", messages, kind=kind)
    if kind == "diverged":
        tx.batch("forget_failures", messages)


def forget_steps(tx: Transaction, messages: list[int], names: Sequence[str]) -> None:
    """Drop the stored results of these steps, and any failure of them that a replay repeats."""
    unknown, stored = set(names), set()
    for seq in messages:
        records = read(tx, seq)
        stored |= {name for kind, name in records if kind == STEP}
        for name in names:
            step = records.get((STEP, name))
            if step and (act := first_act_after(step, records)):
                raise UsageError(
                    f"step {name!r} cannot be forgotten, because {describe(act.key)} was based on "
                    "its result; resume without it, or cancel the message and publish a new one"
                )
            if found := {(STEP, name), (FAILURE, f"{STEP} {name}")} & records.keys():
                for kind, full_name in (*found, (UNDER_WAY, describe((STEP, name)))):
                    tx.run("forget_record", seq=seq, kind=kind, name=full_name)
                unknown.discard(name)
    if unknown:
        raise UsageError(
            f"no held message has a stored step named {min(unknown)!r}; "
            f"the stored ones are: {', '.join(map(repr, sorted(stored)[:20])) or 'none'}"
        )


def add_event(tx: Transaction, messages: list[int], kind: str, /, **detail: object) -> None:
    text = msgspec.json.encode(detail).decode()
    tx.batch("insert_events", [(seq, kind, tx.now, text) for seq in messages])
