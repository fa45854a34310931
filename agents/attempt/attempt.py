"""One attempt at one message: its phase, and the first reason that stopped it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Literal, NoReturn, cast

from opentelemetry.trace import Span

from fiamme.agents.errors import Interrupted
from fiamme.agents.handler import Handler
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.work import Claim
from fiamme.bus.telemetry import logs
from fiamme.bus.telemetry.tracing import Processing
from fiamme.protocols.errors import UsageError
from fiamme.protocols.lifecycle import Outcome

from .call_timeouts import CallTimeouts
from .deadline import Deadline
from .emitter import Emitter
from .interruptions import ClaimLost, Interruption, TimedOut
from .journal import Journal
from .loop_guard import LoopGuard
from .operations import Operation, Operations, inside, not_working
from .replay import Replay
from .services import RunningAgent, Services, Slot
from .staged import Staged

current_attempt = cast(ContextVar["Attempt | None"], logs.current_attempt)


class Attempt:
    task: asyncio.Task[None]
    guard: LoopGuard
    staged: Staged
    phase: Literal["starting", "in_handler", "returned", "recording"] = "starting"
    """While the outcome is being recorded, nothing cancels the attempt any more."""
    interruption: Interruption | None = None
    """Decides the outcome, whatever the handler does afterwards."""
    doubt: Problem | None = None
    """An effect that cannot be checked ended with an unknown outcome."""
    failed_calls: tuple[BaseException, ...] = ()
    """Each `TaskFailed` of a sub-task. If the handler lets one through, a retry cannot help."""
    _operations: Operations | None = None
    span: Span | None = None
    _replay: Replay | None = None
    _emitter: Emitter | None = None
    call_timeouts: CallTimeouts | None = None
    abandoned: Outcome | None = None
    """What was recorded for a handler that went on past its timeout."""
    _waits = 0

    def __init__(
        self, claim: Claim, handler: Handler, agent: RunningAgent, services: Services, slot: Slot
    ) -> None:
        self.claim, self.handler, self.agent = claim, handler, agent
        self.services, self.slot = services, slot
        self.started = time.time()
        self.number = claim.failures + claim.crashes + 1
        self.journal = Journal(claim, services.ledger, agent.version)
        if services.tracing.tracer:
            place = claim.agent, handler.pattern, self.number, claim.seq, claim.fence
            self.span = services.tracing.process(Processing(claim.envelope, *place), claim.body)
        self._deadline = Deadline(handler.timeout, services.timers)

    @property
    def operations(self) -> Operations:
        self._operations = self._operations or Operations()
        return self._operations

    @property
    def replay(self) -> Replay:
        signature = self.claim.agent, self.handler.pattern
        self._replay = self._replay or Replay(self, self.agent.version, signature)
        return self._replay

    def emit(self, data: object) -> None:
        """A step's thread may go on after its attempt, since the next attempt takes its result."""
        if not (part := inside.get()):
            self.check_open("ctx.emit")
        self._chunks().emit(part, data)

    def begin_part(self, part: Operation | None) -> None:
        if self._emitter or self.claim.fence > 1:
            self._chunks().begin(part)

    def _chunks(self) -> Emitter:
        """Two threads may emit their first chunks at once, and `setdefault` is atomic."""
        return self._emitter or vars(self).setdefault(
            "_emitter", Emitter(self.claim, self.services.chunks)
        )

    @property
    def has_unsent_chunks(self) -> bool:
        return self._emitter is not None and self.services.chunks.is_sending(self._session)

    async def send_chunks(self) -> None:
        """Chunks are stored before the outcome, because a replay does not emit them again."""
        await self.services.chunks.sent(self._session)

    @property
    def _session(self) -> str:
        return self.claim.envelope.session

    def note_error(self, error: BaseException) -> None:
        """The attempt ends with this error."""
        if self._replay and not self.interruption:
            self.interruption = self._replay.conclude(error)
        if self.call_timeouts and not self.interruption:
            self.call_timeouts.conclude(error)

    def check_branch(self) -> None:
        """The handler has returned."""
        if self._replay:
            self._replay.check_branch()

    def check_chain(self) -> None:
        """Ask the loop-breaker whether the handler may start."""
        services = self.services
        self.guard = guard = LoopGuard(
            self.claim, self.handler.pattern, services.settings, services.sessions
        )
        self.staged = Staged(self.claim.agent, services, guard, self.span)
        if why := self.interruption or guard.check_message():
            self.interrupt(why)
        if guard.examination.stalled:
            self.add_event("stalled", cycle=guard.examination.cycle)

    def check_budget(self) -> None:
        """Call it before a new step, effect or call."""
        self.check_uninterrupted()
        if why := self.guard.check_budget(self.journal.unsaved):
            self.interrupt(why)

    def enter_handler(self) -> None:
        self.phase = "in_handler"
        self.begin_part(None)

    def start_timeout(self) -> None:
        self._deadline.run(self._time_out)

    def leave_handler(self) -> None:
        self.phase = "returned"
        self._deadline.pause()

    def start_recording(self) -> None:
        self.phase = "recording"

    def close(self) -> None:
        """Drop the bodies, which a traceback or a task of the handler's could keep alive."""
        self.slot.close()
        del self.task  # its context refers to this attempt, and a cycle waits for the collector
        self.failed_calls, self._replay, self.claim.body = (), None, b""
        self.call_timeouts = None
        if hasattr(self, "staged"):
            self.staged.clear()

    def interrupt(self, why: Interruption) -> NoReturn:
        self.interruption = self.interruption or why
        raise Interrupted

    def check_uninterrupted(self) -> None:
        """A handler, or a framework inside it, may have swallowed `Interrupted`."""
        if why := self.interruption or self.doubt:
            self.interrupt(why)

    def cancel(self, why: Interruption) -> None:
        if self.phase != "recording":
            self.interruption = self.interruption or why
            self.task.cancel()

    def check_steps(self) -> None:
        """One branch's wait stops the handler's clock, so a step beside it is timed by itself."""
        timeout, operations = self.handler.timeout, self._operations
        is_paused = self._waits and not self.interruption
        if is_paused and timeout and operations and operations.has_overrun(timeout):
            self._time_out()

    def _time_out(self) -> None:
        self.cancel(TimedOut())

    def set_doubt(self, doubt: Problem) -> None:
        self.doubt = doubt

    def set_failed_call(self, error: BaseException) -> None:
        self.failed_calls += (error,)

    @property
    def in_handler(self) -> bool:
        return self.phase == "in_handler"

    @property
    def has_entered_handler(self) -> bool:
        return self.phase != "starting"

    def check_open(self, what: str) -> None:
        if self.phase != "in_handler":
            raise UsageError(
                f"{what} came after its handler had ended, so it can no longer commit; "
                "await the task inside the handler, or use bus.publish(cause=ctx.token)"
            )

    def check_can_stage(self, what: str) -> None:
        self.check_open(what)
        if within := inside.get():
            raise UsageError(
                f"{what} inside the {within.kind} {within.name!r} would be lost when that is "
                f"replayed; return a value from the {within.kind}, and call {what} after it"
            )

    def add_event(self, kind: str, /, **detail: Any) -> None:
        """Record something for `fiamme trace` and the span."""
        self.journal.add_event(kind, detail)
        if self.span:
            shown = {name: value for name, value in detail.items() if value is not None}
            self.span.add_event(f"fiamme.{kind}", shown)

    async def save(self) -> None:
        if not await self.journal.save():
            self.interrupt(ClaimLost())

    async def acquire_slot(self) -> None:
        if not await self.slot.acquire():
            self.interrupt(ClaimLost())

    @property
    def waiting(self) -> bool:
        return self._waits > 0

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        """Wait for other work with no slot and no timeout, so that the other work can run."""
        self._waits += 1
        if self._waits == 1:
            self._deadline.pause()
            self.slot.suspend()
        with not_working():
            try:
                yield
            finally:
                try:
                    if self._waits == 1 and self.in_handler and not self.interruption:
                        await self.acquire_slot()
                finally:
                    self._waits -= 1
                    if self._waits:  # another wait began while this one queued for a slot
                        self.slot.suspend()
                    elif self.in_handler:
                        self.start_timeout()
