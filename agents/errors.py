"""What a handler raises to choose its outcome, and what Fiamme raises to stop a handler."""

from datetime import timedelta

from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.errors import FiammeError, Postponement

Duration = str | float | timedelta


class Reject(FiammeError):
    """Raise it to give up on a message at once. It is held in a `failed` incident."""


class Retry(Postponement):
    """Raise it to be called again later, as for a rate limit. It costs no attempt.

    With `limit`, every user of that limit waits as long.
    """

    limit: str | None = None

    def __init__(self, after: Duration = 1.0, limit: str | None = None) -> None:
        self.limit = limit
        self.after = parse_duration(after, "after")
        super().__init__(f"try again in {self.after:g} s")


class HandlerTimeout(FiammeError, TimeoutError):
    pass


class Interrupted(BaseException):
    """Stops a handler whose outcome is already decided. `except Exception` does not stop it."""
