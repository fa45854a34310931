"""The record of acts on the outside world: written before each runs, and after."""

import time
from typing import Literal, NamedTuple

from fiamme.bus.ledger.database import Row
from fiamme.bus.ledger.transaction import Transaction

from . import attempts as outcomes
from .attempts import Notes
from .work import Claim

State = Literal["done", "not_done", "unknown"]


class EffectId(NamedTuple):
    agent: str
    name: str
    keyed: int
    key: str


class Turn(NamedTuple):
    action: Literal["run", "check", "wait", "doubt", "done"]
    number: int = 0
    result: bytes | None = None
    granted: float = 0.0
    """By this process's monotonic clock, read while it held the write lock."""


class Policy(NamedTuple):
    idempotent: bool
    checked: bool
    settle: float


class Request(NamedTuple):
    effect: EffectId
    policy: Policy
    claim: Claim
    notes: Notes | None


class Ending(NamedTuple):
    effect: EffectId
    turn: int | None
    """None is a person's word."""
    state: State
    result: bytes | None = None
    settle: float = 0.0
    """How long an unknown call may yet act."""


def begin(tx: Transaction, requests: list[Request]) -> list[Turn | None]:
    """What each caller must do, or None if it has lost its claim.

    With `run` or `check` the effect is now the caller's.
    """
    granted = time.monotonic()
    works = outcomes.save(tx, [(request.claim, request.notes) for request in requests])
    rows = tx.batch("effect_states", [request.effect for request in requests])
    known = {row[:4]: row[4:] for row in rows}
    taken: dict[EffectId, Row] = {}
    turns: list[Turn | None] = []
    for (effect, policy, *_), work in zip(requests, works, strict=True):
        turn = Turn("wait") if effect in taken else _next_turn(known.get(effect), policy, tx.now)
        if work and turn.action in ("run", "check"):
            taken[effect] = (*effect, turn.number, work.seq, work.session)
        turns.append(turn._replace(granted=granted) if work else None)
    tx.batch("take_effects", list(taken.values()), owner=tx.owner, now=tx.now)
    return turns


def _next_turn(record: Row | None, policy: Policy, now: float) -> Turn:
    if record is None:
        return Turn("run", 1)
    state, number, started, finished, result, worker, seen, expires = record
    if state == "done":
        return Turn("done", number, result)
    if state == "running" and worker == "running" and expires > now:
        return Turn("wait")
    if state == "not_done" or policy.idempotent:
        return Turn("run", number + 1)
    if not policy.checked:
        return Turn("doubt")
    # A request from a dead process can still be on its way.
    settled = finished if state == "unknown" else max(started, seen or 0.0) + policy.settle
    return Turn("wait") if now < settled else Turn("check", number + 1)


def take(
    tx: Transaction, effect: EffectId, turn: int, handling: int | None, session: str | None
) -> None:
    tx.batch("take_effects", [(*effect, turn, handling, session)], owner=tx.owner, now=tx.now)


def confirm(tx: Transaction, turns: list[tuple[EffectId, int, Claim]]) -> list[float | None]:
    """A new `granted` for each turn that is still the caller's, with its claim."""
    granted = time.monotonic()
    works = outcomes.save(tx, [(claim, None) for *_, claim in turns])
    known = {row[:4]: row[4:6] for row in tx.batch("effect_states", [turn[0] for turn in turns])}
    return [
        granted if work and known.get(effect) == ("running", number) else None
        for (effect, number, _), work in zip(turns, works, strict=True)
    ]


def end(
    tx: Transaction, effect: EffectId, turn: int | None, state: State, result: bytes | None = None
) -> None:
    end_all(tx, [Ending(effect, turn, state, result)])


def end_all(tx: Transaction, endings: list[Ending]) -> list[None]:
    rows = [(*e.effect, e.turn, e.state, tx.now + e.settle, e.result) for e in endings]
    # One statement can change a row only once.
    distinct = len({ending.effect for ending in endings}) == len(endings)
    for batch in [rows] if distinct else [[row] for row in rows]:
        tx.batch("end_effects", batch)
    return [None] * len(endings)


def is_done(tx: Transaction, effect: EffectId) -> bool:
    return bool(tx.value("effect", **effect._asdict()) == "done")
