"""The lifecycle of a message in the ledger: its states, and every way between them."""

from enum import StrEnum
from typing import Literal, NamedTuple

IncidentKind = Literal[
    "failed", "invalid", "loop", "budget", "drift", "stale", "in_doubt", "unattended", "overdue"
]


class State(StrEnum):
    """The values are stored in the ledger."""

    NEW = "new"
    """Not in the ledger yet."""
    READY = "ready"
    """Any worker may claim it once it is due."""
    CLAIMED = "claimed"
    """One worker owns it, under a fence."""
    BLOCKED = "blocked"
    """An earlier message has its `serial` key."""
    HELD = "held"
    """It waits in an incident for a person."""
    DONE = "done"
    SKIPPED = "skipped"


class Transition(NamedTuple):
    """A write that moves a message. It changes nothing unless the message is in a source state."""

    sources: tuple[State, ...]
    targets: tuple[State, ...]
    cause: str


NEW, READY, CLAIMED, BLOCKED, HELD, DONE, SKIPPED = State

TRANSITIONS = {
    "admit": Transition((NEW,), (CLAIMED, READY, BLOCKED), "intake or a tick"),
    "claim": Transition((READY,), (CLAIMED,), "a worker polls"),
    "commit": Transition((CLAIMED,), (DONE,), "the handler returned"),
    "postpone": Transition((CLAIMED,), (READY,), "a failure or Retry"),
    "queue_behind": Transition((CLAIMED,), (BLOCKED, READY), "a serial key found late"),
    "give_back": Transition((CLAIMED,), (READY,), "eviction or shutdown"),
    "take_back": Transition((CLAIMED,), (READY,), "its worker is gone"),
    "hold": Transition((CLAIMED, READY, BLOCKED), (HELD,), "an incident"),
    "resume": Transition((HELD,), (READY, BLOCKED), "a person resumes"),
    "unblock": Transition((BLOCKED,), (READY,), "the serial key is free"),
    "skip": Transition((CLAIMED, READY, BLOCKED, HELD), (SKIPPED,), "ended or cancelled"),
}
"""Each has a function of the same name in `bus/store/work.py`."""


class Outcome(StrEnum):
    """How one attempt ended. The values appear in spans and metrics."""

    DONE = "done"
    RETRYING = "retrying"
    POSTPONED = "postponed"
    HELD = "held"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    """The worker stopped, and gave the message back."""
    TAKEN_OVER = "taken over"
    """Another worker owns the message now, so this attempt changed nothing."""
    UNRECORDED = "unsettled"
    """The ledger refused the write. The message passes on when this worker has gone."""


def diagram() -> str:
    """The table as a Mermaid diagram. A test keeps the one in docs/architecture.md equal to it."""
    edges: dict[tuple[State, State], list[str]] = {}
    for name, transition in TRANSITIONS.items():
        for source in transition.sources:
            for target in transition.targets:
                edges.setdefault((source, target), []).append(name)
    lines = [f"    {a} --> {b}: {', '.join(names)}" for (a, b), names in edges.items()]
    return "\n".join(["stateDiagram-v2", *lines])
