"""`ctx.wait` and `ctx.sleep`, and parking a handler that does nothing else."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import ClaimLost, Park
from fiamme.agents.attempt.operations import inside
from fiamme.agents.attempt.staged import PACED_SECONDS
from fiamme.agents.attempt.visit import Visit
from fiamme.bus.background import unawaited
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.transaction import Transaction
from fiamme.bus.store import attempts, waits
from fiamme.bus.store.incidents import Problem
from fiamme.bus.store.waits import Request, Status
from fiamme.bus.store.work import Work
from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.codec.json_writing import write_json
from fiamme.protocols.codec.payloads import decoder_for
from fiamme.protocols.errors import BrokerError, InvalidPayload, NoAnswer, UsageError
from fiamme.protocols.replay import WAIT, effect_name
from fiamme.protocols.wire.signals import Question

log = logging.getLogger("fiamme")

R = TypeVar("R")

MAX_ASK_BYTES = 256 * 1024
MOST_IN_MEMORY = 200
"""With more waits than this in the process, a handler is parked at once."""
NO_ASK = b"null"


class Waits:
    """The waits of one attempt."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._services = attempt, attempt.services
        self._counts: Counter[str] = Counter()
        self._earlier: asyncio.Task[dict[str, Status]] | None = None
        self._idle: dict[str, asyncio.Task[Any]] = {}
        """The waits that only a signal or their timeout can end, each with its task."""
        self._idle_since = 0.0

    async def wait(
        self, question: Question, ask: object, returns: object, timeout: float | None
    ) -> Any:
        decode, shown = decoder_for(Any if returns is None else returns), write_json(ask, "ask")
        if len(shown) > MAX_ASK_BYTES:
            raise UsageError(
                f"ask is {len(shown):,} bytes, over the limit of {MAX_ASK_BYTES:,}; "
                "show a summary and a link"
            )
        # The dashboard reads this from the wait's event, and offers Approve and Refuse.
        detail = {"yes_or_no": True} if returns in (bool, bool | None) else {}
        status = await self._run("wait", question.name, question, shown, timeout, **detail)
        where = f"{question.name!r} (key {question.key})"
        if status.state == "timeout":
            raise NoAnswer(f"nobody answered {where} in {format_duration(timeout or 0)}")
        try:
            return decode(status.answer or b"", status.content_type)
        except InvalidPayload as error:
            reason = f"the answer to {where} is invalid: {error}; resume, then answer again"
            evidence = {"question": question.id}
            self._attempt.interrupt(Problem("invalid", ("answer", question.id), reason, evidence))

    async def sleep(self, name: str, seconds: float) -> None:
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
            raise UsageError("ctx.sleep takes a name first: up to 200 printable characters")
        await self._run("sleep", name, None, NO_ASK, seconds)
        if seconds >= PACED_SECONDS:
            self._attempt.staged.mark_paced()

    async def _run(
        self,
        kind: str,
        name: str,
        question: Question | None,
        ask: bytes,
        seconds: float | None,
        **detail: bool,
    ) -> Status:
        attempt = self._attempt
        attempt.check_open(f"ctx.{kind}")
        if within := inside.get():
            raise UsageError(
                f"ctx.{kind} cannot be used inside the {within.kind} {within.name!r}, because a "
                f"waiting handler leaves its process; call it after the {within.kind}"
            )
        label = effect_name(name, question.key if question else None)
        self._counts[label] += 1
        label += f" #{self._counts[label]}" if self._counts[label] > 1 else ""
        retention = self._services.broker.streams.rules.default.retention
        request = Request(label, question, ask, seconds, retention)
        with self._services.tracing.inner("wait", name) as span:
            async with attempt.replay.visit(WAIT, label) as visit:
                status = (await self._earlier_waits()).get(label)
                replayed = status is not None and status.state in ("answered", "timeout")
                span.set_attribute("fiamme.replayed", replayed)
                if status is None or not replayed:
                    status = await self._until_ended(visit, request, detail)
                self._check_ask(visit, request, status)
        attempt.journal.passed_step(replayed=replayed)
        return status

    async def _earlier_waits(self) -> dict[str, Status]:
        if self._attempt.claim.fence == 1:
            return {}
        self._earlier = self._earlier or unawaited(asyncio.create_task(self._read_earlier()))
        return await asyncio.shield(self._earlier)

    async def _read_earlier(self) -> dict[str, Status]:
        """By name, in the order in which the open ones end."""
        read = partial(waits.of_message, seq=self._attempt.claim.seq)
        found = await self._services.ledger.write(read)
        still_open = [wait for wait in found if wait.state == "open"]
        if len(still_open) > 1 and await self._fetch(still_open):
            found = await self._services.ledger.write(read)
        return {wait.name: wait for wait in sorted(found, key=lambda wait: wait.ends)}

    async def _until_ended(self, visit: Visit, request: Request, detail: dict[str, bool]) -> Status:
        attempt = self._attempt
        attempt.check_budget()
        attempt.replay.begin_work(visit)
        if visit.record is None:
            attempt.add_event("waiting", name=request.name, seconds=request.seconds, **detail)
        await attempt.replay.begin_act(visit)
        question = request.question.id if request.question else ""
        try:
            await self._let_earlier_end(request.name)
            with self._services.signals.listening(question) as answered:
                status, now = await self._poll(request)
                self._check_ask(visit, request, status)
                self._services.failpoint(Failpoint.WAIT_OPENED)
                if status.state == "open":
                    async with attempt.suspended():
                        status = await self._follow(request, status, now, answered)
        except asyncio.CancelledError:
            if not attempt.interruption:
                unawaited(self._write(partial(waits.cancel, names=[request.name])))
            raise
        self._services.failpoint(Failpoint.WAIT_ENDED)
        return status

    async def _let_earlier_end(self, name: str) -> None:
        """Several waits may have ended while the handler was parked. The first returns first."""
        still_open = [w for w in (await self._earlier_waits()).values() if w.state == "open"]
        names = [wait.name for wait in still_open]
        if name in names[1:]:
            earlier = still_open[names.index(name) - 1]
            if earlier.ends <= time.time():
                await self._attempt.replay.until_returned((WAIT, earlier.name))

    async def _follow(
        self, request: Request, status: Status, now: float, answered: asyncio.Event
    ) -> Status:
        # A signal that comes after this first look finds the wait in the ledger.
        if await self._fetch([status]) or status.ends <= now:
            status, now = await self._poll(request, read_until=now)
        while status.state == "open":
            if status.ends <= now:
                await self._fetch([status])
                status, now = await self._poll(request, read_until=now)
            else:
                await self._stay_idle(request.name, answered, status.ends - now)
                status, now = await self._poll(request)
        return status

    async def _stay_idle(self, name: str, answered: asyncio.Event, longest: float) -> None:
        """Wait for a moment. Then park the handler, if waiting is all that it does."""
        attempt, task = self._attempt, asyncio.current_task()
        assert task
        if not self._idle:
            self._idle_since = time.monotonic()
        self._idle[name], before = task, attempt.replay.activity
        crowded = attempt.slot.crowded or self._services.signals.listener_count > MOST_IN_MEMORY
        moment = 0.0 if crowded else self._services.park_after
        try:
            # An attempt that cannot park must not poll the ledger in a tight loop.
            for pause in (min(moment, longest), min(self._services.park_after, longest - moment)):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(max(pause, 0.001)):
                        await answered.wait()
                if answered.is_set() or longest <= moment:
                    break
                if not attempt.in_handler:
                    raise asyncio.CancelledError  # the handler has left this task behind
                if attempt.replay.activity == before and attempt.replay.active == len(self._idle):
                    self._park()
                    await asyncio.sleep(0)  # raises the cancellation
        finally:
            answered.clear()
            del self._idle[name]
            if not self._idle:
                attempt.guard.add_waited(time.monotonic() - self._idle_since)

    def _park(self) -> None:
        attempt = self._attempt
        if not attempt.interruption:
            attempt.journal.mark_parked()
            waited = attempt.guard.waited + time.monotonic() - self._idle_since
            attempt.cancel(Park(list(self._idle), waited))
            for task in self._idle.values():
                if task is not attempt.task:
                    task.cancel()

    async def _fetch(self, open_waits: list[Status]) -> bool:
        """Read their signals from the broker. An outage is waited out, and costs no attempt."""
        signals = self._services.signals
        questions = {w.question: w.since for w in open_waits if w.question and not w.answered}
        while questions:
            try:
                await signals.follow(self._attempt.claim.agent)
                return await signals.fetch(questions)
            except BrokerError as error:
                log.warning("%s. A wait will look for its signal again", error)
                await self._services.broker.connection.pause(1)
        return False

    async def _poll(self, request: Request, read_until: float = 0.0) -> tuple[Status, float]:
        self._attempt.check_budget()
        polled = await self._write(partial(waits.poll, request=request, read_until=read_until))
        return polled or self._attempt.interrupt(ClaimLost())

    def _write(self, logic: Callable[[Transaction, Work], R]) -> asyncio.Future[R | None]:
        claim, entries = self._attempt.claim, self._attempt.journal.take()
        return self._services.ledger.write(lambda tx: attempts.fenced(tx, claim, entries, logic))

    def _check_ask(self, visit: Visit, request: Request, status: Status) -> None:
        accepted = visit.record and visit.record.resumed == "diverged"
        if accepted or request.ask in (NO_ASK, status.ask) or status.ask is None:
            return
        if msgspec.json.decode(request.ask) != msgspec.json.decode(status.ask):
            self._attempt.replay.diverge(
                f"wait {request.name!r} has another `ask` than its question was opened with, so "
                "one answer could approve something else; give each question its own key"
            )
