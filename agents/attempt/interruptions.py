"""The reasons for which Fiamme stops an attempt. The first one decides the outcome."""

import msgspec

from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.verdicts import Stop


class SessionHeld(msgspec.Struct):
    """A verdict blocks the message, or this worker has `found` cause for one."""

    found: Stop | None = None


class SessionEnded(msgspec.Struct):
    """The message descends from `ctx.end_session`, and has re-entered a handler."""


class Postpone(msgspec.Struct):
    delay: float = 0.0
    failure: str | None = None
    """Set if the attempt failed, and so counts against the handler's `attempts`."""


class Park(msgspec.Struct):
    waits: list[str]
    waited: float
    """The seconds that the message has spent in waits so far."""


class QueueBehind(msgspec.Struct):
    serial: str


class ClaimLost(msgspec.Struct):
    pass


class TimedOut(msgspec.Struct):
    pass


class ShuttingDown(msgspec.Struct):
    pass


Interruption = (
    SessionHeld
    | SessionEnded
    | Postpone
    | Park
    | QueueBehind
    | Problem
    | ClaimLost
    | TimedOut
    | ShuttingDown
)
