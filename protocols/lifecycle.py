"""The lifecycle of a message in the ledger: its states, and every way between them."""

from enum import StrEnum
from typing import Literal, NamedTuple

IncidentKind = Literal[
    "failed",
    "invalid",
    "loop",
    "budget",
    "drift",
    "stale",
    "in_doubt",
    "diverged",
    "unattended",
    "overdue",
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
    PARKED = "parked"
    """Its handler waits for a signal or a time, and has left its process."""
    HELD = "held"
    """It waits in an incident for a person."""
    DONE = "done"
    SKIPPED = "skipped"


class Transition(NamedTuple):
    """A write that moves a message. It changes nothing unless the message is in a source state."""

    sources: tuple[State, ...]
    targets: tuple[State, ...]


TRANSITIONS = {
    "admit": Transition((State.NEW,), (State.CLAIMED, State.READY, State.BLOCKED)),
    "claim": Transition((State.READY,), (State.CLAIMED,)),
    "commit": Transition((State.CLAIMED,), (State.DONE,)),
    "postpone": Transition((State.CLAIMED,), (State.READY,)),
    "queue_behind": Transition((State.CLAIMED,), (State.BLOCKED, State.READY)),
    "give_back": Transition((State.CLAIMED,), (State.READY,)),
    "take_back": Transition((State.CLAIMED,), (State.READY,)),
    "park": Transition((State.CLAIMED,), (State.PARKED,)),
    "unpark": Transition((State.PARKED,), (State.READY,)),
    "hold": Transition((State.CLAIMED, State.READY, State.BLOCKED, State.PARKED), (State.HELD,)),
    "resume": Transition((State.HELD,), (State.READY, State.BLOCKED)),
    "unblock": Transition((State.BLOCKED,), (State.READY,)),
    "step_back": Transition((State.READY,), (State.BLOCKED,)),
    "promote": Transition((State.BLOCKED,), (State.READY,)),
    "commit_with": Transition((State.READY, State.BLOCKED), (State.DONE,)),
    "skip": Transition(
        (State.CLAIMED, State.READY, State.BLOCKED, State.PARKED, State.HELD), (State.SKIPPED,)
    ),
}
"""Each has a function of the same name in `bus/store/work.py`."""


class Outcome(StrEnum):
    """How one attempt ended. The values appear in spans and metrics."""

    DONE = "done"
    RETRYING = "retrying"
    POSTPONED = "postponed"
    PARKED = "parked"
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
