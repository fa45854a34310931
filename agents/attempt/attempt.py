"""One attempt at one message: its slot, its clock, what it has staged and what it has noted."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec
from opentelemetry.trace import Span

from fiamme.agents.errors import Interrupted
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.ledger.user_sql import Statement
from fiamme.bus.store import attempts as outcomes
from fiamme.bus.store.attempts import Notes
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.verdicts import Stop
from fiamme.bus.store.work import Claim, Work
from fiamme.protocols.errors import UsageError

if TYPE_CHECKING:
    from fiamme.agents.worker.quarantine import Trial
    from fiamme.agents.worker.queue import Lane

    from .loop_guard import Course
    from .staged import Child

R = TypeVar("R")

inside: ContextVar[tuple[str, str, str | None] | None] = ContextVar("fiamme_inside", default=None)
"""The kind, name and key of the step or effect whose function is running."""


class Blocked(msgspec.Struct):
    """A verdict is in the way, or this worker has found cause for one."""

    found: Stop | None = None


class Later(msgspec.Struct):
    delay: float = 0.0
    serial: str | None = None


class ClaimLost(msgspec.Struct):
    pass


class Outstayed(msgspec.Struct):
    """It descends from an ending, and has come round to a handler again."""


class TimedOut(msgspec.Struct):
    pass


class ShuttingDown(msgspec.Struct):
    pass


Interruption = Blocked | Later | Problem | ClaimLost | Outstayed | TimedOut | ShuttingDown


class Handling:
    # Class-level defaults keep the usual message, which needs none of these, cheap.
    task: asyncio.Task[None]
    course: "Course"
    span: Span | None = None
    interruption: Interruption | None = None
    """Decides the outcome, whatever the handler does after it."""
    in_handler = False
    settling = False
    has_slot = True
    is_aside = False
    has_called = False
    failed_call: BaseException | None = None
    failure: BaseException | None = None
    ending: str | None = None
    doubt: Problem | None = None
    """An effect of this attempt that nobody can ask about ended with an unknown outcome."""
    notes: Notes | None = None
    spends: Counter[str] | None = None
    """How often each amount has been spent since the first step."""
    has_replayed = False
    trial: "Trial | None" = None
    _timer: asyncio.TimerHandle | None = None
    _deadline: float | None = None
    _time_left: float | None = None
    _waits = 0
    _working = 0
    _winding_down: asyncio.Event | None = None
    _recorded: "asyncio.Task[dict[tuple[str, str], bytes]] | None" = None
    _names: set[tuple[str, ...]] | None = None

    def __init__(self, lane: "Lane", claim: Claim) -> None:
        self.lane, self.claim, self.runtime = lane, claim, lane.runtime
        self.started = time.time()
        self.attempt = claim.failures + claim.crashes + 1
        self.children: list[Child] = []
        self.statements: list[Statement] = []

    def interrupt(self, why: Interruption) -> NoReturn:
        self.interruption = self.interruption or why
        raise Interrupted

    def check_uninterrupted(self) -> None:
        """A handler, or a framework inside it, may have swallowed the exception."""
        if why := self.interruption or self.doubt:
            self.interrupt(why)

    def cancel(self, why: TimedOut | ShuttingDown) -> None:
        if not self.settling:
            self.interruption = self.interruption or why
            self.task.cancel()

    def release(self) -> None:
        """A traceback, or a task that the handler left behind, would keep a large body alive."""
        self.failure = self.failed_call = None
        self.children.clear()
        self.claim.body = b""

    def check_open(self, what: str) -> None:
        if not self.in_handler:
            raise UsageError(
                f"{what} came after its handler had ended, so it can no longer commit; "
                "await the task inside the handler, or use bus.publish(cause=ctx.token)"
            )

    def check_can_stage(self, what: str) -> None:
        self.check_open(what)
        if within := inside.get():
            raise UsageError(
                f"{what} inside the {within[0]} {within[1]!r} would be lost when that is replayed; "
                f"return a value from the {within[0]}, and call {what} after it"
            )

    @contextmanager
    def named(self, kind: str, name: str, *, keyed: bool = False) -> Iterator[None]:
        """A name is used once in a handling, unless its use failed or it comes with a key."""
        self.check_open(f"ctx.{kind}")
        if self._winding_down and not inside.get():
            raise Interrupted
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
            raise UsageError(f"ctx.{kind} takes a name first: up to 200 printable characters")
        self._names = self._names or set()
        if not keyed and (kind, name) in self._names:
            raise UsageError(
                f"the {kind} name {name!r} is used twice in one handling; "
                f'give each its own, such as f"{name}-{{i}}"'
            )
        if not keyed:
            self._names.add((kind, name))
        try:
            yield
        except BaseException:
            if not keyed:
                self._names.discard((kind, name))
            raise

    @contextmanager
    def working(self, kind: str, name: str, key: str | None = None) -> Iterator[None]:
        """Around a step's or an effect's function, and the storing of its result."""
        token = inside.set((kind, name, key))
        self._working += 1
        try:
            yield
        finally:
            inside.reset(token)
            self._working -= 1
            if self._winding_down and not self._working:
                self._winding_down.set()

    async def wind_down(self) -> None:
        """Let steps that ran beside the one that failed finish, or they would be paid for again."""
        if self._working:
            self._winding_down = asyncio.Event()
            await self._winding_down.wait()

    async def recorded(self) -> dict[tuple[str, str], bytes]:
        """What earlier attempts stored, by kind and name."""
        if self.claim.fence == 1:
            return {}
        self._recorded = self._recorded or asyncio.create_task(self._read_steps())
        return await asyncio.shield(self._recorded)

    def known(self, kind: str, name: str) -> bool:
        """Whether an earlier attempt stored this. Only for use after `recorded`."""
        read = self._recorded
        return read is not None and read.done() and (kind, name) in read.result()

    async def _read_steps(self) -> dict[tuple[str, str], bytes]:
        rows = await self.runtime.ledger.write(
            lambda tx: tx.run("steps_of", handling=self.claim.seq)
        )
        return {(kind, name): value for kind, name, value in rows}

    @property
    def reentry_counted(self) -> bool:
        return self.has_called or self.known("spend", "reentry")

    def after_step(self, *, replayed: bool) -> None:
        self.has_replayed |= replayed
        if self.spends is None:
            self.spends = Counter()

    def note(self) -> Notes:
        self.notes = self.notes or Notes()
        return self.notes

    def note_step(self, kind: str, name: str, value: bytes, started: float | None = None) -> None:
        now = time.time()
        self.note().steps.append((self.claim.seq, kind, name, started or now, now, value))

    def note_event(self, kind: str, /, **detail: Any) -> None:
        text = msgspec.json.encode(detail).decode()
        self.note().events.append((self.claim.seq, kind, time.time(), text))
        if self.span:
            shown = {name: value for name, value in detail.items() if value is not None}
            self.span.add_event(f"fiamme.{kind}", shown)

    def take_notes(self) -> Notes | None:
        notes, self.notes = self.notes, None
        return notes

    def try_write(self, logic: Callable[[Transaction, Work], R]) -> asyncio.Future[R | None]:
        """Write the notes, and run `logic` if the claim is still ours. If not, give None."""
        notes = self.take_notes()
        return self.runtime.ledger.write(
            lambda tx: outcomes.fenced(tx, self.claim, notes, lambda work: logic(tx, work))
        )

    async def save(self) -> None:
        if not await self.runtime.ledger.submit(outcomes.save, (self.claim, self.take_notes())):
            self.interrupt(ClaimLost())

    async def write(self, logic: Callable[[Transaction, Work], R]) -> R:
        """The same from inside the handler, which stops if the claim is lost."""
        result = await self.try_write(logic)
        if result is None:
            self.interrupt(ClaimLost())
        return result

    def start_clock(self, seconds: float | None) -> None:
        if seconds is not None:
            self._deadline = time.monotonic() + seconds
            self.lane.set_alarm_soon(self)

    def set_alarm(self) -> None:
        if self._deadline is not None and self._timer is None:
            left = self._deadline - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(left, self.cancel, TimedOut())

    def stop_clock(self) -> float | None:
        """Returns the deadline that it had."""
        deadline, self._deadline = self._deadline, None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        return deadline

    @property
    def waiting(self) -> bool:
        return self._waits > 0

    @asynccontextmanager
    async def standing_aside(self) -> AsyncIterator[None]:
        """Wait for others with no slot and no timeout, so that they can always run."""
        self._waits += 1
        if self._waits == 1:
            deadline = self.stop_clock()
            self._time_left = deadline and deadline - time.monotonic()
            self.lane.step_aside(self)
        try:
            yield
        finally:
            try:
                if self._waits == 1 and self.in_handler and not self.interruption:
                    await self.lane.step_back(self)
                    if self.trial:
                        await self.trial.begin()
            finally:
                self._waits -= 1
                if self._waits:  # another wait began while this one queued for a slot
                    self.lane.step_aside(self)
                elif self.in_handler:
                    self.start_clock(self._time_left)
