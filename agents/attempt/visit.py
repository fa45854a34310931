"""One step or act, as one attempt meets it."""

from dataclasses import dataclass

from fiamme.protocols.replay import Key, Record

from .order import Place


@dataclass
class Visit:
    key: Key
    record: Record | None
    """What the journal has of it."""
    started: float
    follows: int | None
    """None inside a step or an effect. A replay may skip those, so they have no position."""
    alone_at: int | None
    """How many operations had begun by then, if no other was under way."""
    is_new: bool
    """Whether its outcome comes about in this attempt."""
    place: Place | None = None
    """Its result's."""
    failure_place: Place | None = None
    gave_way: bool = False
    """It runs again, and has let later outcomes pass its recorded place."""
