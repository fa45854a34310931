"""Runs of `once`: effects that belong to no message, and the incidents that they leave."""

import os
import socket
from typing import Literal, NamedTuple, Self

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.text import printable

from . import effects, incidents, processes
from .effects import EffectId
from .incidents import Incident

AGENT = "(once)"  # no agent can have this name


class Process(NamedTuple):
    host: str
    machine: str
    """Includes the process's start time, as ids are reused. Empty where there is no /proc."""
    pid: int

    @classmethod
    def local(cls, pid: int) -> Self:
        birth = processes.birth(pid) if processes.this_machine() else None
        return cls(
            socket.gethostname(), f"{processes.this_machine()} {birth}" if birth else "", pid
        )

    def __str__(self) -> str:
        where = "" if self.host == socket.gethostname() else f" on {printable(self.host)}"
        return f"process {self.pid}{where}"


class Run(NamedTuple):
    period: str
    state: str
    turn: int
    owner: str
    started: float
    finished: float | None
    result: bytes | None


class RunStatus(NamedTuple):
    """What a caller of `once` must do. `run` and `process` are its own, or those in its way."""

    action: Literal["run", "done", "running", "doubt"]
    period: str
    run: Run
    process: Process | None = None
    incident: Incident | None = None


def begin(tx: Transaction, key: str, period: str, lease: float, *, retry: bool) -> RunStatus:
    """With `run`, the effect is now the caller's."""
    review(tx)  # takes the lock
    runs = [Run(*row) for row in tx.run("once_runs", agent=AGENT, name=key, period=period)]
    own = next((run for run in runs if run.period == period), None)
    if own and own.state == "done":
        return RunStatus("done", period, own)
    doubts = []
    for run in runs:
        if run.state == "running":
            return RunStatus("running", period, run, _living(tx, run.owner))
        effect = EffectId(AGENT, key, 1, run.period)
        if run is own and run.state == "unknown":  # cancelling does not say what happened
            _doubt(tx, effect, "its last incident was cancelled, which does not say")
        incident, orphan = _incident(tx, effect), _living(tx, _command_of(run.owner))
        if incident and (orphan or not retry):
            return RunStatus("doubt", period, run, orphan, incidents.load(tx, incident))
        if orphan:
            return RunStatus("running", period, run, orphan)
        if incident:
            doubts.append((incident, run is own))
    for incident, is_own in doubts:
        incidents.close(tx, incident, "resumed" if is_own else "cancelled")
    turn = own.turn + 1 if own else 1
    effects.take(tx, EffectId(AGENT, key, 1, period), turn, None, None)
    beat(tx, lease)
    return RunStatus("run", period, Run(period, "running", turn, str(tx.owner), tx.now, None, None))


def beat(tx: Transaction, lease: float, command: Process | None = None) -> None:
    living = {str(tx.owner): Process.local(os.getpid()), _command_of(str(tx.owner)): command}
    for id, process in living.items():
        if process:
            tx.run("once_heartbeat", id=id, **process._asdict(), now=tx.now, expires=tx.now + lease)


def end(
    tx: Transaction,
    key: str,
    run: Run,
    state: effects.EffectState,
    result: bytes | None,
    cause: str,
) -> Incident | None:
    """Returns the incident, if the outcome is unknown."""
    effect = EffectId(AGENT, key, 1, run.period)
    _lock(tx)
    for id in (run.owner, _command_of(run.owner)):
        tx.run("once_forget_process", id=id)
    was, turn = effects.state_of(tx, effect)
    if state != "done" and (turn != run.turn or was not in ("running", "unknown")):
        return None  # it was given up for dead, and a person or a later run has taken over
    effects.end(tx, effect, run.turn, state, result)
    if state == "unknown":
        return incidents.load(tx, _doubt(tx, effect, cause))
    if incident := _incident(tx, effect):
        incidents.close(tx, incident, "resumed")
    return None


def abandoned(tx: Transaction) -> list[tuple[EffectId, int, str]]:
    return [
        (EffectId(AGENT, key, 1, period), turn, owner)
        for key, period, turn, owner in tx.run("once_running", agent=AGENT)
        if not _living(tx, owner)
    ]


def review(tx: Transaction) -> None:
    """Put in doubt every run whose process is gone."""
    _lock(tx)
    for effect, turn, owner in abandoned(tx):
        effects.end(tx, effect, turn, "unknown")
        tx.run("once_forget_process", id=owner)
        _doubt(tx, effect, "its process was killed, or fell silent")


def describe(key: str, period: str) -> str:
    return f"{key!r} for {period}" if period else repr(key)


def _lock(tx: Transaction) -> None:
    """Runs are few, and a review concerns them all, so they share one lock."""
    tx.lock("once", "")


def _command_of(owner: str) -> str:
    """A command can outlive the process that started it, so it has a row of its own."""
    return f"{owner}-command"


def _living(tx: Transaction, id: str) -> Process | None:
    """A process on this machine is checked directly. Any other lives while its lease does."""
    for host, machine, pid, expires in tx.run("once_process", id=id):
        process = Process(host, machine, pid)
        if processes.this_machine() and machine.rpartition(" ")[0] == processes.this_machine():
            birth = processes.birth(pid)
            if birth is not None:
                return (
                    process if birth != processes.ENDED and machine.endswith(f" {birth}") else None
                )
            if processes.is_dead(processes.this_machine(), pid):  # /proc can hide a process
                return None
        if expires > tx.now:
            return process
    return None


def _incident(tx: Transaction, effect: EffectId) -> str | None:
    return incidents.find_open(tx, effects.signature(effect))


def _doubt(tx: Transaction, effect: EffectId, cause: str) -> str:
    reason = f"{describe(effect.name, effect.key)} may or may not have acted: {cause}"
    return incidents.open_incident(tx, effects.doubt(effect, reason), AGENT, None)
