"""The record of acts on the outside world: written before each runs, and after."""

from typing import Literal, NamedTuple

from ..ledger.transaction import Transaction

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


class Policy(NamedTuple):
    idempotent: bool
    checked: bool
    settle: float


def begin(
    tx: Transaction, effect: EffectId, policy: Policy, handling: int | None, session: str | None
) -> Turn:
    """What the caller must do. With `run` or `check` the effect is now the caller's."""
    action: Literal["run", "check"] = "run"
    number = 0
    for state, number, started, finished, result, worker, seen, expires in tx.run(
        "effect", **effect._asdict()
    ):
        if state == "done":
            return Turn("done", number, result)
        if state == "running" and worker == "running" and expires > tx.now:
            return Turn("wait")
        if state == "not_done" or policy.idempotent:
            break
        if not policy.checked:
            return Turn("doubt")
        # A request from a dead process can still be on its way.
        settled = finished if state == "unknown" else max(started, seen or 0.0) + policy.settle
        if tx.now < settled:
            return Turn("wait")
        action = "check"
    take(tx, effect, number + 1, handling, session)
    return Turn(action, number + 1)


def take(
    tx: Transaction, effect: EffectId, turn: int, handling: int | None, session: str | None
) -> None:
    tx.run(
        "take_effect",
        **effect._asdict(),
        turn=turn,
        owner=tx.owner,
        handling=handling,
        session=session,
        now=tx.now,
    )


def is_mine(tx: Transaction, effect: EffectId, turn: int) -> bool:
    return any(row[:2] == ("running", turn) for row in tx.run("effect", **effect._asdict()))


def end(
    tx: Transaction,
    effect: EffectId,
    turn: int | None,
    state: State,
    result: bytes | None = None,
    settle: float = 0.0,
) -> None:
    """A `turn` of None is a person's word. `settle`: how long an unknown call may yet act."""
    tx.run(
        "end_effect",
        **effect._asdict(),
        turn=turn or 0,
        anyone=int(turn is None or state == "done"),
        state=state,
        finished=tx.now + settle,
        result=result,
    )


def is_done(tx: Transaction, effect: EffectId) -> bool:
    return bool(tx.value("effect", **effect._asdict()) == "done")
