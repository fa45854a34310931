"""Effects: acts on the outside world, repeated only when that is known to be safe."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.interruptions import ClaimLost
from fiamme.agents.attempt.operations import Operation, held_keys, inside
from fiamme.agents.attempt.stalls import reported_if_long
from fiamme.agents.attempt.visit import Visit
from fiamme.agents.invoking import invoke, store_effect_result
from fiamme.bus.background import unawaited
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.store import effects, tenants
from fiamme.bus.store.effects import EffectId, EffectState, EffectTurn, Policy
from fiamme.bus.store.incidents import Problem
from fiamme.protocols.codec.arguments import digest_arguments
from fiamme.protocols.codec.results import decode_effect_result
from fiamme.protocols.errors import UsageError
from fiamme.protocols.replay import EFFECT, Key, effect_name
from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.fingerprints import fingerprint

from .permit import Permit

log = logging.getLogger("fiamme")

HUNG_AFTER_SECONDS = 2.0
"""The least time that a thread gets to return after its attempt was cancelled."""

Errors = tuple[type[BaseException], ...]


def identify(attempt: Attempt, name: str, key: str | None) -> EffectId:
    claim = attempt.claim
    if key is not None:
        return EffectId(
            claim.agent, name, 1, tenants.effect_key(printable(key, 10_000), claim.envelope.tenant)
        )
    return EffectId(claim.agent, name, 0, f"{claim.envelope.id} {claim.envelope.time:.6f}")


def record_key(effect: EffectId) -> Key:
    return EFFECT, effect_name(effect.name, effect.key if effect.keyed else None)


def idempotency_key(attempt: Attempt, name: str, key: str | None) -> str:
    within = inside.get()
    if key is None and within and within[:2] == ("effect", name):
        key = within.key
    return _outside_key(attempt, identify(attempt, name, key))


def _outside_key(attempt: Attempt, effect: EffectId) -> str:
    return fingerprint("effect", attempt.services.settings.namespace, *map(str, effect))


@dataclass
class Effect:
    attempt: Attempt
    name: str
    key: str | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    check: Callable[..., Any] | None
    idempotent: bool
    not_done_on: Errors
    annotation: object
    permit: Permit
    cure: str = "if that proves it did not, add not_done_on={error}"

    def __post_init__(self) -> None:
        self._services = self.attempt.services
        self._id = identify(self.attempt, self.name, self.key)
        self._settle = self._services.settings.worker.settle
        self._turn = 0
        self._granted = 0.0
        self._abandoned = False

    async def perform(self) -> Any:
        attempt = self.attempt
        attempt.check_open("ctx.effect")
        with (
            attempt.operations.named("effect", self.name, keyed=self.key is not None),
            self._services.tracing.inner("effect", self.name) as span,
            self.permit.until_returned(),
        ):
            async with attempt.replay.visit(*record_key(self._id)) as visit:
                attempt.check_budget()
                arguments = digest_arguments(self.function, self.args) if self.args else None
                await attempt.replay.begin_act(visit, msgspec.json.encode(self._id), arguments)
                # The permit comes first: a crash while it waits must not leave the effect in doubt.
                needed = self.permit.is_explicit and not await self._is_done()
                async with self.permit if needed else contextlib.nullcontext():
                    turn = await self._await_turn()
                    span.set_attribute("fiamme.replayed", turn.action == "done")
                    result = await self._follow(visit, turn)
        attempt.journal.passed_step(replayed=turn.action == "done")
        return result

    async def _is_done(self) -> bool:
        if self.attempt.claim.fence == 1 and not self._id.keyed:
            return False
        state, _ = await self._services.ledger.write(partial(effects.state_of, effect=self._id))
        return state == "done"

    async def _follow(self, visit: Visit, turn: EffectTurn) -> Any:
        if turn.action == "doubt":
            cause = "its process stopped, its call was cut short, or its thread hangs"
            self._id = turn.shared or self._id
            self.attempt.interrupt(self._doubt(cause))
        if turn.action == "done":
            if self.key is not None:
                detail = {"name": self.name, "key": printable(self.key, 10_000)}
                self.attempt.journal.add_event(effects.SKIPPED_EVENT, detail)
            return decode_effect_result(turn.result, self.annotation)
        self._turn, self._granted = turn.number, turn.granted
        held = held_keys.set((*held_keys.get(), self._digest())) if self._id.keyed else None
        try:
            with self.attempt.operations.running(Operation("effect", self.name, self.key)):
                result = await self._take_turn(visit, ask_first=turn.action == "check")
        finally:
            if held:
                held_keys.reset(held)
        self._services.failpoint(Failpoint.EFFECT_STORED)
        return result

    async def _await_turn(self) -> EffectTurn:
        turn = await self._begin()
        if turn.action != "wait":
            return turn
        reason = f"effect {self.name!r} waits for the same effect in another attempt"
        with reported_if_long(self.attempt, reason, self._digest()):
            return await self._wait_for_other(turn)

    async def _wait_for_other(self, turn: EffectTurn) -> EffectTurn:
        pause = 0.02
        while turn.action == "wait":
            if self._digest() in self.attempt.claim.envelope.chain.holds:
                raise UsageError(
                    f"effect {self.name!r} (key {self.key}) is running in a caller that waits for "
                    "this sub-task, so neither could finish; give one of them another name or key"
                )
            # Nested effects can wait for each other's keys, so their timeout keeps running.
            nested = (within := inside.get()) and within.kind == "effect"
            async with contextlib.nullcontext() if nested else self.attempt.suspended():
                await asyncio.sleep(pause := min(pause * 1.5, 0.5))
            turn = await self._begin()
        return turn

    def _digest(self) -> str:
        return _outside_key(self.attempt, self._id)[:16]

    async def _begin(self) -> EffectTurn:
        attempt = self.attempt
        attempt.check_budget()
        policy = Policy(self.idempotent, self.check is not None, self._settle)
        request = effects.Request(self._id, policy, attempt.claim, attempt.journal.take())
        begun = self._services.ledger.submit(effects.begin, request)
        try:
            turn = await asyncio.shield(begun)
        except asyncio.CancelledError:
            begun.add_done_callback(self._hand_back)
            raise
        return turn or attempt.interrupt(ClaimLost())

    def _hand_back(self, begun: asyncio.Future[EffectTurn | None]) -> None:
        """The handler was cancelled just as it was granted the turn."""
        turn = None if begun.exception() else begun.result()
        if turn and turn.action in ("run", "check"):
            self._turn = turn.number
            self._record("not_done" if turn.action == "run" else "unknown")

    async def _take_turn(self, visit: Visit, *, ask_first: bool) -> Any:
        """Every path records an ending. Otherwise others would wait for this turn for ever."""
        state: EffectState = "unknown" if ask_first else "not_done"
        try:
            self.attempt.replay.begin_work(visit)
            if ask_first and self.check:
                found = await invoke(self.check, self.args)
                if found is not None and found is not False:
                    return await self._succeed(found)
                state = "not_done"
                self._services.failpoint(Failpoint.EFFECT_CHECKED)
            await self._confirm_turn()
            self._services.failpoint(Failpoint.BEFORE_EFFECT)
        except BaseException:
            self._record(state)
            raise
        self.attempt.begin_part(inside.get())
        self.permit.start_call()
        try:
            with self._may_hang():
                result = await invoke(self.function, self.args, self._watch_thread)
            self._services.failpoint(Failpoint.EFFECT_RAN)
        except BaseException as error:
            self._fail(error)
            raise
        return await self._succeed(result)

    @contextlib.contextmanager
    def _may_hang(self) -> Iterator[None]:
        """An async function can ignore its cancellation, and so outlive its attempt."""
        has_hung, running = False, self.attempt.operations.effects

        def record_as_hung() -> None:
            nonlocal has_hung
            has_hung = True
            self._record("running")

        running.add(record_as_hung)
        try:
            yield
        finally:
            running.discard(record_as_hung)
            if has_hung:  # after the ending has been recorded
                asyncio.get_running_loop().call_soon(self._release_doubt)

    def _release_doubt(self) -> None:
        unawaited(self._services.ledger.write(partial(effects.release_doubt, effect=self._id)))

    async def _confirm_turn(self) -> None:
        """If the turn was granted long ago, the lease may have lapsed and the turn passed on."""
        services, turn = self._services, (self._id, self._turn, self.attempt.claim)
        max_age = services.lease.seconds / 2
        while time.monotonic() - self._granted > max_age:
            granted = await services.ledger.submit(effects.confirm, turn)
            self._granted = granted or self.attempt.interrupt(ClaimLost())
            max_age *= 1.5  # so that an effect starts even if every write is slow

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, self.not_done_on):
            self._record("not_done")
            return
        if not self._abandoned:
            # After an exception the call is over. A cancelled one may still be on its way.
            self._record("unknown", settle=0.0 if isinstance(error, Exception) else self._settle)
            if not (self.idempotent or self.check):
                cure = "; " + self.cure.format(error=type(error).__name__)
                cause = describe_error(error) + (cure if isinstance(error, Exception) else "")
                self.attempt.set_doubt(self._doubt(cause))

    def _watch_thread(self, running: asyncio.Future[Any]) -> None:
        """The turn stays with this worker until the thread returns, even if the attempt ends.

        A thread that takes too long is recorded as hung, which puts the effect in doubt.
        """
        loop = running.get_loop()
        hung = loop.call_later(max(self._settle, HUNG_AFTER_SECONDS), self._record, "running")

        def returned(_: object) -> None:
            hung.cancel()
            if error := running.exception():
                self._record("not_done" if isinstance(error, self.not_done_on) else "unknown")
            elif inspect.isawaitable(result := running.result()):
                getattr(result, "close", lambda: None)()
                self._record("unknown", settle=self._settle)
            else:
                self._record("done", self._encode(result)[0])
            if loop.time() >= hung.when():
                self._release_doubt()

        self._abandoned = True
        self.permit.keep_for(running)
        running.add_done_callback(returned)

    async def _succeed(self, result: Any) -> Any:
        stored, result = self._encode(result)
        self.permit.release_if_reported()
        await asyncio.shield(self._record("done", stored))
        return result

    def _record(
        self, state: EffectState, result: bytes | None = None, settle: float = 0.0
    ) -> asyncio.Future[None]:
        """This write is not fenced: the effect has happened even if the claim is lost."""
        ending = effects.Ending(self._id, self._turn, state, result, settle)
        return unawaited(self._services.ledger.submit(effects.end_all, ending))

    def _encode(self, result: object) -> tuple[bytes | None, Any]:
        return store_effect_result(f"effect {self.name!r}", result, self.annotation)

    def _doubt(self, cause: str) -> Problem:
        keyed = f" (key {tenants.split_effect_key(self._id.key)[0]})" if self._id.keyed else ""
        reason = f"effect {self.name!r}{keyed} may or may not have happened: {cause}"
        key = _outside_key(self.attempt, self._id)
        return effects.doubt(self._id, reason, idempotency_key=key)
