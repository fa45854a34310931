"""Effects: acts on the outside world, repeated only when that is known to be safe."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fiamme.agents.attempt.attempt import ClaimLost, Handling, inside
from fiamme.agents.invoking import invoke
from fiamme.bus.store import effects
from fiamme.bus.store.effects import EffectId, Policy, State, Turn
from fiamme.bus.store.incidents import Problem
from fiamme.protocols.codec.json_writing import write_json
from fiamme.protocols.codec.payloads import decode_result, encode_result
from fiamme.protocols.errors import InvalidPayload, UsageError
from fiamme.protocols.text import describe_error, printable
from fiamme.protocols.wire.fingerprints import fingerprint

log = logging.getLogger("fiamme")

Errors = tuple[type[BaseException], ...]


def identify(handling: Handling, name: str, key: str | None) -> EffectId:
    claim = handling.claim
    if key is not None:
        return EffectId(claim.agent, name, 1, printable(key, 10_000))
    return EffectId(claim.agent, name, 0, f"{claim.envelope.id} {claim.envelope.time:.6f}")


def idempotency_key(handling: Handling, name: str, key: str | None) -> str:
    within = inside.get()
    if key is None and within and within[:2] == ("effect", name):
        key = within[2]
    return _outside_key(handling, identify(handling, name, key))


def _outside_key(handling: Handling, effect: EffectId) -> str:
    return fingerprint("effect", handling.runtime.settings.namespace, *map(str, effect))


@dataclass
class Effect:
    handling: Handling
    name: str
    key: str | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    check: Callable[..., Any] | None
    idempotent: bool
    not_done_on: Errors
    annotation: object

    def __post_init__(self) -> None:
        self._runtime = self.handling.runtime
        self._id = identify(self.handling, self.name, self.key)
        self._settle = self._runtime.settings.worker.settle
        self._turn = 0
        self._granted = 0.0
        self._abandoned = False

    async def perform(self) -> Any:
        handling = self.handling
        with (
            handling.named("effect", self.name, keyed=self.key is not None),
            self._runtime.tracing.inner("effect", self.name) as span,
        ):
            await handling.recorded()
            turn = await self._await_turn()
            span.set_attribute("fiamme.replayed", turn.action == "done")
            if turn.action == "doubt":
                handling.interrupt(self._doubt("its process stopped, or it was cut short"))
            if turn.action == "done":
                result = self._thaw(turn.result)
            else:
                self._turn, self._granted = turn.number, turn.granted
                with handling.working("effect", self.name, self.key):
                    result = await self._take_turn(ask_first=turn.action == "check")
                self._runtime.reach("effect", handling)
        handling.after_step(replayed=turn.action == "done")
        return result

    async def _await_turn(self) -> Turn:
        turn = await self._begin()
        pause = 0.02
        while turn.action == "wait":
            async with self.handling.standing_aside():
                await asyncio.sleep(pause := min(pause * 1.5, 0.5))
            turn = await self._begin()
        return turn

    async def _begin(self) -> Turn:
        handling = self.handling
        handling.course.check_budget()
        policy = Policy(self.idempotent, self.check is not None, self._settle)
        request = effects.Request(self._id, policy, handling.claim, handling.take_notes())
        begun = self._runtime.ledger.submit(effects.begin, request)
        try:
            turn = await asyncio.shield(begun)
        except asyncio.CancelledError:
            begun.add_done_callback(self._hand_back)
            raise
        return turn or handling.interrupt(ClaimLost())

    def _hand_back(self, begun: asyncio.Future[Turn | None]) -> None:
        """The handler was cancelled just as the effect became its own."""
        turn = None if begun.exception() else begun.result()
        if turn and turn.action in ("run", "check"):
            self._turn = turn.number
            self._record("not_done" if turn.action == "run" else "unknown")

    async def _take_turn(self, *, ask_first: bool) -> Any:
        """Every way out records something, or others would wait for this worker for ever."""
        state: State = "unknown" if ask_first else "not_done"
        try:
            if ask_first and self.check:
                found = await invoke(self.check, self.args)
                if found is not None and found is not False:
                    return await self._succeed(found)
                state = "not_done"
                self._runtime.reach("checked", self.handling)
            await self._confirm_turn()
            self._runtime.reach("before effect", self.handling)
        except BaseException:
            self._record(state)
            raise
        try:
            result = await invoke(self.function, self.args, self._watch_thread)
            self._runtime.reach("after effect", self.handling)
        except BaseException as error:
            self._fail(error)
            raise
        return await self._succeed(result)

    async def _confirm_turn(self) -> None:
        """A turn that was granted long ago may have passed on, with this worker's lease."""
        runtime, turn = self._runtime, (self._id, self._turn, self.handling.claim)
        patience = runtime.lease.seconds / 2
        while time.monotonic() - self._granted > patience:
            granted = await runtime.ledger.submit(effects.confirm, turn)
            self._granted = granted or self.handling.interrupt(ClaimLost())
            patience *= 1.5  # or a ledger on which every write is slow would let no effect start

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, self.not_done_on):
            self._record("not_done")
            return
        if not self._abandoned:
            # After an exception the call is over. A cancelled one may still be on its way.
            self._record("unknown", settle=0.0 if isinstance(error, Exception) else self._settle)
            if not (self.idempotent or self.check):
                cure = f"; if that proves it did not, add not_done_on={type(error).__name__}"
                cause = describe_error(error) + (cure if isinstance(error, Exception) else "")
                self.handling.doubt = self._doubt(cause)

    def _watch_thread(self, running: asyncio.Future[Any]) -> None:
        """The effect stays ours until its thread returns, whatever became of the handler."""

        def returned(_: object) -> None:
            if error := running.exception():
                self._record("not_done" if isinstance(error, self.not_done_on) else "unknown")
            elif inspect.isawaitable(result := running.result()):
                getattr(result, "close", lambda: None)()
                self._record("unknown", settle=self._settle)
            else:
                self._record("done", self._freeze(result))

        self._abandoned = True
        running.add_done_callback(returned)

    async def _succeed(self, result: Any) -> Any:
        await asyncio.shield(self._record("done", self._freeze(result)))
        return result

    def _record(
        self, state: State, result: bytes | None = None, settle: float = 0.0
    ) -> asyncio.Future[None]:
        """Not fenced by the claim: what happened outside is true whoever reports it."""
        ending = effects.Ending(self._id, self._turn, state, result, settle)
        written = self._runtime.ledger.submit(effects.end_all, ending)
        written.add_done_callback(lambda done: done.exception())
        return written

    def _freeze(self, result: object) -> bytes | None:
        for annotation in (self.annotation, Any):
            with contextlib.suppress(UsageError):
                return encode_result(result, annotation)
        nearest = None
        with contextlib.suppress(UsageError):
            nearest = write_json(result, "result")
        log.warning(
            "effect %r happened, but its %s result cannot be stored as it is, so a replay will "
            "get %s; return plain data, or name the type with returns=",
            self.name,
            type(result).__name__,
            "it as plain JSON values" if nearest else "None",
        )
        return nearest

    def _thaw(self, stored: bytes | None) -> Any:
        if stored is None:
            return None
        try:
            return decode_result(stored, self.annotation)
        except (InvalidPayload, UsageError):
            return decode_result(stored, Any)  # it came from `check`

    def _doubt(self, cause: str) -> Problem:
        keyed = f" (key {self._id.key})" if self._id.keyed else ""
        reason = f"effect {self.name!r}{keyed} may or may not have happened: {cause}"
        signature = ("effect", *map(str, self._id))
        key = _outside_key(self.handling, self._id)
        evidence = {"effect": self._id._asdict(), "idempotency_key": key}
        return Problem("in_doubt", signature, reason, evidence)
