"""Keeping a later attempt on the path that earlier attempts recorded.

docs/deploys.md states the rules.
"""

import asyncio
import contextlib
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NoReturn, Protocol

from fiamme.agents.errors import Interrupted
from fiamme.bus.store.incidents import Problem
from fiamme.protocols import replay
from fiamme.protocols.replay import ACTS, FAILURE, STEP, Key, Record, describe, effect_name

from .caught import Caught
from .failures import Failure
from .interruptions import Interruption
from .journal import Journal
from .operations import Operations, inside
from .order import Order, Place, let_others_run
from .put_off import PutOff
from .turns import Turns, place_of
from .under_way import UnderWay
from .visit import Visit

GRACE_SECONDS = 1.0
LONGEST_LEAD = 30.0
SHOWN = 200


class Host(Protocol):
    """What a replay needs of its attempt."""

    journal: Journal
    interruption: Interruption | None
    started: float

    @property
    def operations(self) -> Operations: ...
    @property
    def in_handler(self) -> bool: ...

    def interrupt(self, why: Interruption) -> NoReturn: ...
    def suspended(self) -> AbstractAsyncContextManager[None]: ...
    def add_event(self, kind: str, /, **detail: Any) -> None: ...


class Replay:
    def __init__(self, host: Host, version: str, signature: tuple[str, ...]) -> None:
        self._host, self._version, self._signature = host, version, signature
        self._records: dict[Key, Record] = {}
        self._order = Order(self._until_set)
        self._reached: defaultdict[Key, asyncio.Event] = defaultdict(asyncio.Event)
        self._returned: defaultdict[Key, asyncio.Event] = defaultdict(asyncio.Event)
        self._path: list[Key] = []
        self.active = self.activity = 0
        """How many operations are under way, and how often one has begun or ended."""
        self._required: dict[Key, str] = {}
        """The recorded acts that must be reached before a new one begins, each with the reason."""
        self._enclosing: dict[Key, str] = {}
        self._inner_acts: defaultdict[str, list[Key]] = defaultdict(list)
        """The recorded acts inside each step or effect."""
        self._shifted_before: Record | None = None
        """The act that kept a step with changed arguments from running again."""
        self._caught = Caught(host.journal)
        self._moved_arguments: dict[tuple[str, str], Key] = {}
        """Effects that were reached with other arguments, by unnumbered name and old arguments."""
        self._inexact: Key | None = None
        """A step whose failure was not repeated exactly, so the handler may take another branch."""
        self._has_overtaken = False
        """A new outcome has passed a recorded one that an act was based on."""
        self._under_way = UnderWay(host.journal)
        self._put_off = PutOff()
        self._turns = Turns(self._order, self._under_way, self._put_off_at)
        self.has_delayed_failure = False
        """A failure was kept from the handler for a while, which a replay does not repeat."""

    @asynccontextmanager
    async def visit(self, kind: str, name: str) -> AsyncIterator[Visit]:
        """Surrounds a step or an act. Repeats a recorded failure, and keeps the recorded order."""
        key, outer, delivered = (kind, name), inside.get(), self._order.delivered
        await self._load_for(key)
        if not self._under_way.was(key):  # otherwise it began before what the load let through
            delivered = self._order.delivered
        follows = None if outer else delivered
        record, alone_at = self._records.get(key), None if self.active else len(self._path) + 1
        visit = Visit(key, record, time.time(), follows, alone_at, is_new=record is None)
        if outer:
            outer_key = outer.kind, effect_name(outer.name, outer.key)
            self._enclosing[key] = replay.enclosing(outer_key, self._enclosing.get(outer_key))
        self._path.append(key)
        self.reach(key)
        self.active, self.activity = self.active + 1, self.activity + 1
        self._put_off.enter_operation()
        try:
            failure = await self._repeat_failure(visit)
            if not (failure or outer) and visit.record and visit.record.position:
                visit.place = self._order.begin(place_of(visit.record))
            elif not (outer or visit.failure_place):
                self._under_way.add(visit)
            yield visit
            if failure:
                raise failure.rebuild() or self._diverge_from(key, failure)
            if visit.record and not outer:
                await self._deliver_result(visit, visit.record)
        except BaseException as error:
            self._order.leave(visit.place)
            await self._note_failure(visit, error)
            raise
        finally:
            self._order.leave(visit.failure_place)
            self._put_off.leave_operation()
            self._under_way.discard(visit)
            if visit.is_new and self._turns.is_behind_acts:
                self._has_overtaken = True
            self.active, self.activity = self.active - 1, self.activity + 1
            if key in self._records or key in self._caught.stored:
                self._returned[key].set()
                for act in self._inner_acts.get(describe(key), ()):
                    self.reach(act)

    def begin_work(self, visit: Visit, *, may_wait: bool = False) -> None:
        """The operation is not replayed. It `may_wait` for what a later outcome holds on to."""
        self._put_off.raise_if_any()
        visit.is_new = True
        if place := visit.place or visit.failure_place:
            visit.gave_way = may_wait
            (self._order.leave if may_wait else self._order.mark_slow)(place)

    def _needs_place(self, visit: Visit) -> bool:
        """An operation that overlaps no other needs no new position."""
        if visit.place and not visit.gave_way:
            return False
        return not self._is_alone(visit) or bool(self._under_way.comes_after(visit))

    def _is_alone(self, visit: Visit) -> bool:
        return visit.alone_at == len(self._path)

    async def _deliver_result(self, visit: Visit, record: Record) -> None:
        if record.kind in ACTS and not visit.place:
            if not visit.is_new and self._turns.is_behind_acts:
                await let_others_run()  # a stored answer is ready before other tasks have begun
            if self._needs_place(visit):
                self._save(visit, record._replace(position=self._next_position(visit)))
        if visit.place and (place := await self._turns.deliver(visit, visit.place)) != visit.place:
            # With nothing beside it, later attempts have no reason to wait for it.
            position = None if self._is_alone(visit) else place.position
            self._save(visit, record._replace(position=position))

    def times_failed(self, key: Key) -> int:
        return self._caught.times(key)

    def reach(self, key: Key) -> None:
        self._reached[key].set()

    async def must_run(self, visit: Visit, digest: str) -> bool:
        """Whether a step's function must run. Otherwise its stored result stands."""
        record, name = visit.record, visit.key[1]
        act = self._shifted_before
        is_known = visit.key in self._caught.stored or (act and record and act.is_after(record))
        if act and visit.follows is not None and not is_known:
            why = "an earlier step has other arguments, so the names have shifted"
            await self._require(act, f"{describe(visit.key)} was not recorded before", why)
        if record is None or record.digest in (None, digest):
            return record is None
        if self._may_revise(record) and (record.resumed or not self._host.journal.has_parked):
            if not (act := replay.first_act_after(record, self._records)):
                return True
            self._shifted_before = self._shifted_before or act
        if self._host.journal.mark("other arguments", name):
            self._host.add_event("other_arguments", step=name)
        return False

    def must_run_undecodable(self, record: Record, error: Exception) -> bool:
        """The same for a stored result that no longer decodes. If False, the attempt fails."""
        if record.resumed == "diverged":
            return True
        if self._may_revise(record) and (act := replay.first_act_after(record, self._records)):
            self.diverge(
                f"the stored result of {describe(record.key)} cannot be read ({error}), "
                f"and {describe(act.key)} was based on it"
            )
        return self._may_revise(record)

    def save_step(self, visit: Visit, value: bytes, digest: str) -> None:
        old = visit.record
        record = self._record(visit, value)._replace(digest=digest)
        if old and old.position and not self._needs_place(visit):  # it ran again in its place
            record = record._replace(position=old.position, follows=old.follows)
        elif visit.follows is not None:
            record = record._replace(position=self._next_position(visit))
        self._save(visit, record)

    async def begin_act(
        self, visit: Visit, value: bytes = b"", arguments: str | None = None
    ) -> None:
        """Call it before an act may happen. The caller must then save the journal."""
        if arguments:
            self._check_arguments(visit, arguments)
        if visit.record is None or visit.record.value != value:
            self._put_off.raise_if_any()
            if self._order.is_replaying:  # the handler may just have cancelled one of those
                await let_others_run()
            what = f"{describe(visit.key)} is new, and comes in place of"
            for key, why in [*self._required.items()]:
                await self._require(self._records[key], what, why)
            self._required.clear()
            digest = replay.act_digest(self._enclosing.get(visit.key), arguments)
            self._save(visit, self._record(visit, value)._replace(digest=digest))
            self._under_way.save_beside(visit)
        self._caught.save(visit.key, delayed=self.has_delayed_failure)

    def _check_arguments(self, visit: Visit, arguments: str) -> None:
        """A deploy or another order may give numbered effects each other's names."""
        unnumbered = re.sub(r"\d+", "", visit.key[1])
        if record := visit.record:
            may_shift = self._has_overtaken or self.is_from_other_code(record)
            if may_shift and record.arguments not in (None, arguments):
                self._moved_arguments[unnumbered, record.arguments or ""] = record.key
        elif moved := self._moved_arguments.get((unnumbered, arguments)):
            self.diverge(
                f"{describe(visit.key)} is new, but has the arguments that the recorded "
                f"{describe(moved)} had, so the names have shifted"
            )

    def is_from_other_code(self, record: Record) -> bool:
        return record.is_from_other_code(self._version)

    def diverge(self, reason: str) -> NoReturn:
        self._host.interrupt(self._divergence(reason))

    def check_branch(self) -> None:
        """The handler has returned. After an inexact failure, it must have made the same acts."""
        if key := self._inexact:
            failure = self._caught.stored[key]
            for act in map(self._records.__getitem__, self._required):
                is_removed = self.is_from_other_code(act) and act.key != failure.act
                if not (is_removed or self._reached[act.key].is_set()):
                    self._diverge_from(key, failure)

    def conclude(self, final: BaseException) -> Problem | None:
        """The attempt ends with `final`. A failure that it raised again is not repeated later."""
        given_up = self._caught.given_up_with(final)
        for key in given_up:
            if failure := self._caught.stored.get(key):
                if not self._reached[failure.act].is_set():
                    return self._divergence(_after_failure(key, failure))
                self._caught.forget(key)
                if key not in self._caught.unsaved:  # an act followed it
                    self._under_way.forget()
        if not given_up:
            self._under_way.forget()
        return None

    async def _load_for(self, key: Key) -> None:
        """The first attempt did not wait for this read, so a timeout must not end it."""
        try:
            await self._load()
        except asyncio.CancelledError:
            if not self._may_put_off:
                raise
            await self._load()
            record = self._records.get(key)
            if not (record and self._require_acts_after(record)):
                raise
            self._put_off.add()

    @property
    def _may_put_off(self) -> bool:
        return self._host.in_handler and not self._host.interruption

    def _put_off_at(self, visit: Visit, place: Place) -> bool:
        if self._may_put_off:
            self._put_off.add()
            self._require_acts(_cancelled(visit.key), lambda a: (a.follows or 0) >= place.position)
        return self._may_put_off

    def _require_acts_after(self, record: Record) -> bool:
        """Its operation has been cancelled. False if no act was based on its result."""
        if record.key in self._caught.stored:
            return False
        return self._require_acts(_cancelled(record.key), lambda act: act.is_after(record))

    async def _load(self) -> None:
        records = await self._host.journal.records()
        if records and not self._records:
            self._records = records
            for record in records.values():
                if record.kind in ACTS:
                    for outer in record.enclosing:
                        self._inner_acts[outer].append(record.key)
                    if self.is_from_other_code(record):
                        self._required[record.key] = "it may be the same act under a new name"
                elif record.kind == FAILURE and record.value:
                    self._caught.load(record)
            self._turns.load(records, self._caught.stored)

    def _may_revise(self, record: Record) -> bool:
        return self.is_from_other_code(record) or record.resumed == "failed"

    def _record(self, visit: Visit, value: bytes) -> Record:
        record = self._host.journal.new_record(*visit.key, value, visit.started)
        lead = visit.started - self._host.started
        return record._replace(version=self._version, follows=visit.follows, lead=lead)

    def _save(self, visit: Visit, record: Record) -> None:
        visit.record = record
        self._host.journal.add_record(record)

    def _next_position(self, visit: Visit) -> int:
        visit.place = self._order.new(visit.follows or 0, visit.started - self._host.started)
        return visit.place.position

    async def until_returned(self, key: Key) -> None:
        """Wait until the handler has a recorded operation's result, unless it never reaches it."""
        if key in self._records and await self._until_reached(self._records[key]):
            await self._returned[key].wait()
        await let_others_run()

    async def _require(self, act: Record, what: str, why: str) -> None:
        if not await self._until_reached(act):
            self.diverge(f"{what} the recorded {describe(act.key)}: {why}")

    async def _until_reached(self, record: Record) -> bool:
        return await self._until_set(self._reached[record.key], record.lead or 0)

    async def _until_set(self, reached: asyncio.Event, lead: float) -> bool:
        """False once the replay can go no further without having reached an operation.

        Another task of the handler may be on its way there. It gets as long as it took before.
        """
        await let_others_run(until=reached.is_set)
        if reached.is_set():
            return True
        deadline = self._host.started + min(1.5 * lead, LONGEST_LEAD) + GRACE_SECONDS
        async with self._host.suspended():
            while not reached.is_set() and time.time() < deadline:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(GRACE_SECONDS / 4):
                        await reached.wait()
                if self._host.operations.any_running and not inside.get():
                    deadline = max(deadline, time.time() + GRACE_SECONDS)
        return reached.is_set()

    async def _repeat_failure(self, visit: Visit) -> Failure | None:
        """Fail as the operation did before the handler acted on it.

        A step whose exception was not stored whole runs again, in case it raises a real one.
        Its failure is then returned. If a later try had succeeded before the act, that stands.
        """
        key, last = visit.key, self._caught.stored.get(visit.key)
        if last is None or self._caught.times(key) >= last.times:
            return None
        failure = last.of_try(self._caught.times(key))
        step, act = self._records.get(key), self._records.get(last.act)
        has_succeeded = key[0] == STEP and step and act and act.is_after(step)
        is_cancelled = failure.cancelled_after is not None
        is_skipped = has_succeeded and not (failure.whole or is_cancelled)
        for place in last.places[self._caught.times(key) :][: None if is_skipped else 1]:
            visit.failure_place = self._order.begin(place)
            if is_cancelled:
                self._put_off.raise_if_any()
                self._order.mark_slow(place)
                await self._order.wait_for_turn(place)
            else:
                await self._turns.wait_for_recorded(visit, place)
            if is_skipped:
                self._order.leave(place)
                visit.failure_place = None
        if failure.cancelled_after is not None:
            await asyncio.sleep(1.5 * failure.cancelled_after + GRACE_SECONDS)
            self._diverge_from(key, failure)
        if last.delayed or not failure.whole:
            self._require_all_acts(key)
        if key[0] == STEP and not failure.whole:
            return None if is_skipped else failure
        raise failure.rebuild() or self._diverge_from(key, failure)

    def _require_all_acts(self, failed: Key) -> None:
        if not self._inexact:
            self._inexact = failed
            self._require_acts(f"{describe(failed)} did not fail as it had before")

    def _require_acts(self, why: str, fits: Callable[[Record], bool] = lambda _: True) -> bool:
        acts = [r for r in self._records.values() if r.kind in ACTS and fits(r)]
        for act in acts:
            if act.resumed != "diverged":
                self._required.setdefault(act.key, why)
        return bool(acts)

    async def _note_failure(self, visit: Visit, error: BaseException) -> None:
        if self._host.interruption or isinstance(error, Interrupted):
            return
        key, task = visit.key, asyncio.current_task()
        cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        if cancelled and visit.record and not (visit.is_new or visit.failure_place):
            self._require_acts_after(visit.record)
        cancelled_after = max(time.time() - visit.started, 1e-6) if cancelled else None
        places = self._caught.add(key, error, cancelled_after).places
        if visit.follows is not None:
            is_new, lead = not visit.failure_place, visit.started - self._host.started
            queues = is_new and not cancelled
            place = visit.failure_place or self._order.new(visit.follows, lead, queues=queues)
            visit.failure_place = place
            places.append(place)
            may_move = not visit.place  # a later position shows that the result was not delivered
            if queues:
                places[-1] = await self._turns.deliver(visit, place, may_move=may_move)
            else:
                places[-1] = self._order.deliver(place, may_move=may_move)
            if places[-1] != place:  # an act may have saved it meanwhile
                self._caught.unsaved.add(key)

    def _diverge_from(self, key: Key, failure: Failure) -> NoReturn:
        self.diverge(_after_failure(key, failure))

    def _divergence(self, reason: str) -> Problem:
        versions = {record.version for record in self._records.values() if record.version}
        evidence = {
            "recorded": replay.path(self._records.values())[-SHOWN:],
            "attempted": [describe(key) for key in self._path[-SHOWN:]],
            "recorded_versions": sorted(versions),
            "version": self._version,
        }
        signature = ("diverged", *self._signature, self._version, "".join(reason.split("(")[:1]))
        return Problem("diverged", signature, reason, evidence)


def _after_failure(key: Key, failure: Failure) -> str:
    return (
        f"an earlier attempt went on to {describe(failure.act)} after {describe(key)} raised "
        f"{failure.name}, and this attempt does not take that branch"
    )


def _cancelled(key: Key) -> str:
    return f"{describe(key)} was cancelled, which it had not been before"
