"""Runs of `once`: effects that belong to no message, and the incidents that they leave."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.text import printable
from fiamme.protocols.wire.fingerprints import fingerprint

from . import effects, incidents
from .effects import EffectId
from .incidents import Incident
from .leases import this_machine

AGENT = "(once)"  # no agent can have this name
_ENDED = "ended"


class Process(NamedTuple):
    host: str
    machine: str
    """With the moment of its birth, since process ids are reused. Empty where there is no /proc."""
    pid: int

    @classmethod
    def local(cls, pid: int) -> Self:
        birth = _birth(pid) if this_machine() else None
        return cls(socket.gethostname(), f"{this_machine()} {birth}" if birth else "", pid)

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


class Standing(NamedTuple):
    """What a caller finds. `run` and `process` are the ones that it has to know about."""

    action: Literal["run", "done", "running", "doubt"]
    period: str
    run: Run
    process: Process | None = None
    incident: Incident | None = None


def begin(tx: Transaction, key: str, period: str, lease: float, *, retry: bool) -> Standing:
    """With `run`, the effect is now the caller's."""
    review(tx)
    runs = [Run(*row) for row in tx.run("once_runs", agent=AGENT, name=key, period=period)]
    own = next((run for run in runs if run.period == period), None)
    if own and own.state == "done":
        return Standing("done", period, own)
    doubts = []
    for run in runs:
        if run.state == "running":
            return Standing("running", period, run, _living(tx, run.owner))
        effect = EffectId(AGENT, key, 1, run.period)
        if run is own and run.state == "unknown":  # cancelling does not say what happened
            _doubt(tx, effect, "its last incident was cancelled, which does not say")
        incident, orphan = _incident(tx, effect), _living(tx, _command_of(run.owner))
        if incident and (orphan or not retry):
            return Standing("doubt", period, run, orphan, incidents.load(tx, incident))
        if orphan:
            return Standing("running", period, run, orphan)
        if incident:
            doubts.append((incident, "resumed" if run is own else "cancelled"))
    for incident, state in doubts:
        tx.run("close_incident", id=incident, state=state, now=tx.now)
    turn = own.turn + 1 if own else 1
    effects.take(tx, EffectId(AGENT, key, 1, period), turn, None, None)
    beat(tx, lease)
    return Standing("run", period, Run(period, "running", turn, str(tx.owner), tx.now, None, None))


def beat(tx: Transaction, lease: float, command: Process | None = None) -> None:
    living = {str(tx.owner): Process.local(os.getpid()), _command_of(str(tx.owner)): command}
    for id, process in living.items():
        if process:
            tx.run("once_heartbeat", id=id, **process._asdict(), now=tx.now, expires=tx.now + lease)


def end(
    tx: Transaction, key: str, run: Run, state: effects.State, result: bytes | None, cause: str
) -> Incident | None:
    """Returns the incident, if the outcome is unknown."""
    effect = EffectId(AGENT, key, 1, run.period)
    for id in (run.owner, _command_of(run.owner)):
        tx.run("once_forget_process", id=id)
    [(was, turn, *_)] = tx.run("effect", **effect._asdict())
    if state != "done" and (turn != run.turn or was not in ("running", "unknown")):
        return None  # it was given up for dead, and a person or a later run has taken over
    effects.end(tx, effect, run.turn, state, result)
    if state == "unknown":
        return incidents.load(tx, _doubt(tx, effect, cause))
    if incident := _incident(tx, effect):
        tx.run("close_incident", id=incident, state="resumed", now=tx.now)
    return None


def abandoned(tx: Transaction) -> list[tuple[EffectId, int, str]]:
    return [
        (EffectId(AGENT, key, 1, period), turn, owner)
        for key, period, turn, owner in tx.run("once_running", agent=AGENT)
        if not _living(tx, owner)
    ]


def review(tx: Transaction) -> None:
    """Put in doubt every run whose process is gone."""
    for effect, turn, owner in abandoned(tx):
        effects.end(tx, effect, turn, "unknown")
        tx.run("once_forget_process", id=owner)
        _doubt(tx, effect, "its process was killed, or fell silent")


def describe(key: str, period: str) -> str:
    return f"{key!r} for {period}" if period else repr(key)


def _command_of(owner: str) -> str:
    """A command can outlive the process that started it, so it has a row of its own."""
    return f"{owner}-command"


def _living(tx: Transaction, id: str) -> Process | None:
    """A neighbour is looked at, however long it has been silent. Others have a lease."""
    for host, machine, pid, expires in tx.run("once_process", id=id):
        process = Process(host, machine, pid)
        if this_machine() and machine.rpartition(" ")[0] == this_machine():
            birth = _birth(pid)
            if birth is not None:
                return process if birth != _ENDED and machine.endswith(f" {birth}") else None
            if not _exists(pid):
                return None
        if expires > tx.now:
            return process
    return None


def _birth(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return _ENDED if fields[0] in "ZX" else fields[19]
    return None


def _exists(pid: int) -> bool:
    """/proc can hide another user's processes."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _signature(effect: EffectId) -> str:
    return fingerprint("open", "effect", *map(str, effect))


def _incident(tx: Transaction, effect: EffectId) -> str | None:
    found: str | None = tx.value("open_incident_with", signature=_signature(effect))
    return found


def _doubt(tx: Transaction, effect: EffectId, cause: str) -> str:
    if existing := _incident(tx, effect):
        return existing
    id = os.urandom(16).hex()
    tx.run(
        "insert_incident",
        id=id,
        signature=_signature(effect),
        kind="in_doubt",
        state="open",
        whole_session=0,
        session=None,
        agent=AGENT,
        subject=None,
        reason=printable(f"{describe(effect.name, effect.key)} may or may not have acted: {cause}"),
        evidence=msgspec.json.encode({"effect": effect._asdict()}).decode(),
        now=tx.now,
    )
    return id
