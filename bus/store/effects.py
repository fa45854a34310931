"""The record of acts on the outside world: written before each runs, and after."""

import time
from typing import Literal, NamedTuple

from fiamme.bus.ledger.database import Later, Row
from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.wire.fingerprints import fingerprint

from . import attempts, incidents
from .incidents import Problem
from .journal import Entries
from .tenants import TENANT_MARK, split_effect_key
from .work import Claim

SKIPPED_EVENT = "effect_skipped"
"""A keyed effect was found done. It is for the trace; spans have `fiamme.replayed`."""

EffectState = Literal["done", "not_done", "unknown", "running"]
"""An effect that is still running when it is recorded as ended has a thread that hangs."""


class EffectId(NamedTuple):
    agent: str
    name: str
    keyed: int
    key: str


class EffectTurn(NamedTuple):
    action: Literal["run", "check", "wait", "doubt", "done"]
    number: int = 0
    result: bytes | None = None
    granted: float = 0.0
    """When the turn was granted, by this process's monotonic clock."""
    shared: EffectId | None = None
    """The same effect with no tenant, if that is the one in doubt."""


class Policy(NamedTuple):
    idempotent: bool
    checked: bool
    settle: float


class Request(NamedTuple):
    effect: EffectId
    policy: Policy
    claim: Claim
    entries: Entries | None


class Ending(NamedTuple):
    effect: EffectId
    turn: int | None
    """None if a person says how the effect ended."""
    state: EffectState
    result: bytes | None = None
    settle: float = 0.0
    """For how long a call with an unknown outcome may still reach the other side."""


def begin(tx: Transaction, requests: list[Request]) -> list[EffectTurn | None]:
    """What each caller must do, or None if it has lost its claim.

    With `run` or `check` the effect is now the caller's.
    """
    granted = time.monotonic()
    shared = {r.effect: other for r in requests if (other := _without_tenant(r.effect))}
    states = _lock_and_read(tx, [*(request.effect for request in requests), *shared.values()])
    works = attempts.save(tx, [(request.claim, request.entries) for request in requests])
    known = {row[:4]: row[4:] for row in states()}
    taken: dict[EffectId, Row] = {}
    turns: list[EffectTurn | None] = []
    for (effect, policy, *_), work in zip(requests, works, strict=True):
        turn = (
            EffectTurn("wait") if effect in taken else _next_turn(known.get(effect), policy, tx.now)
        )
        if turn.action == "run" and (other := shared.get(effect)):
            # The other side knew that effect by another idempotency key, so a repeat is not safe.
            first = _next_turn(known.get(other), policy._replace(idempotent=False), tx.now)
            turn = first._replace(number=turn.number, shared=other)
            turn = EffectTurn("wait") if other in taken else turn
        if work and turn.action in ("run", "check"):
            taken[effect] = (*effect, turn.number, work.seq, work.session)
        turns.append(turn._replace(granted=granted) if work else None)
    tx.batch("take_effects", list(taken.values()), owner=tx.owner, now=tx.now)
    return turns


def _lock_and_read(tx: Transaction, effects: list[EffectId]) -> Later:
    _lock(tx, effects)
    return tx.send("effect_states", effects)


def _lock(tx: Transaction, effects: list[EffectId]) -> None:
    if tx.concurrent:
        tx.lock("effect", *(fingerprint(*signature(effect)) for effect in effects))


def _without_tenant(effect: EffectId) -> EffectId | None:
    """A keyed effect that was done with no tenant counts for every tenant."""
    if TENANT_MARK not in effect.key:
        return None
    return effect._replace(key=split_effect_key(effect.key)[0])


def is_done(tx: Transaction, effect: EffectId) -> bool:
    return any(state_of(tx, e)[0] == "done" for e in (effect, _without_tenant(effect)) if e)


def _next_turn(record: Row | None, policy: Policy, now: float) -> EffectTurn:
    if record is None:
        return EffectTurn("run", 1)
    state, number, started, finished, result, worker, seen = record
    if state == "done":
        return EffectTurn("done", number, result)
    # A lapsed lease is not enough, as an outage lapses them all. Only a takeover ends a turn.
    if state == "running" and worker == "running":
        if finished is None:
            return EffectTurn("wait")
        if not policy.idempotent:  # its thread hangs, and may yet act, so `check` proves nothing
            return EffectTurn("doubt")
    if state == "not_done" or policy.idempotent:
        return EffectTurn("run", number + 1)
    if not policy.checked:
        return EffectTurn("doubt")
    # A request from a dead process can still be on its way.
    settled = finished if state == "unknown" else max(started, seen or 0.0) + policy.settle
    return EffectTurn("wait") if now < settled else EffectTurn("check", number + 1)


def take(
    tx: Transaction, effect: EffectId, turn: int, handling: int | None, session: str | None
) -> None:
    tx.batch("take_effects", [(*effect, turn, handling, session)], owner=tx.owner, now=tx.now)


def confirm(tx: Transaction, turns: list[tuple[EffectId, int, Claim]]) -> list[float | None]:
    """A new `granted` for each caller that still has its turn and its claim, else None."""
    granted = time.monotonic()
    states = _lock_and_read(tx, [effect for effect, *_ in turns])
    works = attempts.save(tx, [(claim, None) for *_, claim in turns])
    known = {row[:4]: row[4:6] for row in states()}
    return [
        granted if work and known.get(effect) == ("running", number) else None
        for (effect, number, _), work in zip(turns, works, strict=True)
    ]


def end(
    tx: Transaction,
    effect: EffectId,
    turn: int | None,
    state: EffectState,
    result: bytes | None = None,
) -> None:
    end_all(tx, [Ending(effect, turn, state, result)])


def end_all(tx: Transaction, endings: list[Ending]) -> list[None]:
    _lock(tx, [ending.effect for ending in endings])
    rows = [(*e.effect, e.turn, e.state, tx.now + e.settle, e.result) for e in endings]
    # One statement can change a row only once.
    distinct = len({ending.effect for ending in endings}) == len(endings)
    for batch in [rows] if distinct else [[row] for row in rows]:
        tx.batch("end_effects", batch)
    return [None] * len(endings)


def release_doubt(tx: Transaction, effect: EffectId) -> None:
    """Let the messages go on that were held while the effect's thread hung."""
    if incident := incidents.find_open(tx, signature(effect)):
        incidents.release(tx, incident)


def state_of(tx: Transaction, effect: EffectId) -> tuple[str | None, int]:
    """The effect's state, or None if it has never begun, and its turn."""
    rows = tx.batch("effect_states", [effect])
    return rows[0][4:6] if rows else (None, 0)


def doubt(effect: EffectId, reason: str, **evidence: str) -> Problem:
    return Problem("in_doubt", signature(effect), reason, {"effect": effect._asdict(), **evidence})


def signature(effect: EffectId) -> tuple[str, ...]:
    return ("effect", *map(str, effect))
