"""The records that attempts leave, and what their order means for a later attempt."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .wire.fingerprints import fingerprint

STEP, EFFECT, CALLS, WAIT, FAILURE = "step", "effect", "calls", "wait", "failure"
ACTS = frozenset({EFFECT, CALLS, WAIT})
"""The kinds of record that stand for something that cannot be taken back."""
AWAITING = "awaiting"
"""A record for reports: the subject of a call while it is awaited, and empty afterwards."""
UNDER_WAY = "under way"
"""A record that an operation was unfinished when an act began. Empty once it no longer counts."""
SPACING = 2**30
"""Between positions, so that a later attempt can put outcomes between recorded ones."""

Key = tuple[str, str]
"""A record's kind and name."""


class Record(NamedTuple):
    seq: int
    """The message's number in the ledger."""
    kind: str
    name: str
    started: float
    finished: float
    value: bytes
    version: str | None = None
    """Of the code that wrote it. None counts as the current one."""
    digest: str | None = None
    """Of a step's arguments. For an act, see `act_digest`."""
    position: int | None = None
    """Its place in the order in which results reached the handler."""
    follows: int | None = None
    """The highest position that had reached the handler when this began."""
    lead: float | None = None
    """How many seconds into its attempt it began."""
    resumed: str | None = None
    """The kind of the incident that was resumed after it was written."""

    @property
    def key(self) -> Key:
        return self.kind, self.name

    @property
    def arguments(self) -> str | None:
        """The digest of an effect's arguments."""
        last = (self.digest or "").rpartition("\n")[2]
        return last[1:] if last.startswith("=") else None

    def is_after(self, other: "Record") -> bool:
        """Whether it began when the handler already had the other's result."""
        # A position between two others was given later, so an older act may seem to follow it.
        if self.follows is None or other.position is None or other.position % SPACING:
            return self.started >= other.finished
        return self.follows >= other.position

    @property
    def enclosing(self) -> list[str]:
        return [line for line in (self.digest or "").split("\n") if line and line[0] != "="]

    def is_inside(self, outer: Key) -> bool:
        return describe(outer) in self.enclosing

    def is_from_other_code(self, version: str) -> bool:
        return self.version not in (None, version)


def effect_name(name: str, key: str | None) -> str:
    """The name of an effect's record. A long key would not fit in an index."""
    if key is None:
        return name
    return f"{name} (key {key if len(key) <= 100 else fingerprint(key)})"


def enclosing(outer: Key, beyond: str | None) -> str:
    """What `Record.is_inside` reads: one operation, and those that enclose it in turn."""
    return f"{beyond}\n{describe(outer)}" if beyond else describe(outer)


def act_digest(enclosing: str | None, arguments: str | None) -> str | None:
    """A line for each step or effect that the act is inside, and one for its arguments."""
    return "\n".join(filter(None, [enclosing, arguments and f"={arguments}"])) or None


def first_act_after(step: Record, records: Mapping[Key, Record]) -> Record | None:
    """An act inside the step counts too, since it was based on part of the step's work."""
    acts = [act for act in records.values() if act.kind in ACTS]
    acts = [act for act in acts if act.is_after(step) or act.is_inside(step.key)]
    return min(acts, key=lambda act: (act.follows or 0, act.started), default=None)


def describe(key: Key) -> str:
    kind, name = key
    return f"{'call' if kind == CALLS else kind} {name!r}"


def path(records: Iterable[Record]) -> list[str]:
    """The steps and acts, in the order in which they began."""
    shown = [record for record in records if record.kind == STEP or record.kind in ACTS]
    return [describe(record.key) for record in sorted(shown, key=lambda r: r.started)]
