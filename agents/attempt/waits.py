"""A handler's wait for other work, as the worker's watchdog sees it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fiamme.bus.store.stalls import Stall
from fiamme.bus.store.work import Claim

from .interruptions import Interruption


@dataclass(eq=False, kw_only=True, slots=True)
class Wait:
    """The watchdog looks at all of them in one pass, so a wait needs no task or timer for that."""

    claim: Claim
    subject: str
    """Where the call went."""
    unheard: Stall
    """What to report if no agent subscribes to the subject."""
    obstacle: Callable[[], Interruption | None]
    """The verdict or limit that forbids the handler to go on, if there is one."""
    send_again: Callable[[bool], None]
    """Its argument is True if the broker is known to have lost the call."""
    timeout: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    """The handler waits inside it."""
    since: float = field(default_factory=time.monotonic)
    stopped_by: Interruption | None = None
    is_open: bool = True
    is_sent: bool = False
    is_unheard: bool = False
    stream: tuple[str, int] | None = None
    """When the call's stream was created, and a sequence in it that is not before the call."""

    def check(self) -> None:
        if self.is_open and not self.timeout.expired() and (why := self.obstacle()):
            self.stopped_by = why
            self.end_in(0.0)

    def end_in(self, seconds: float) -> None:
        if self.is_open and not self.timeout.expired():
            self.timeout.reschedule(asyncio.get_running_loop().time() + seconds)

    def seconds_left(self) -> float | None:
        at = self.timeout.when()
        return None if at is None else at - asyncio.get_running_loop().time()
