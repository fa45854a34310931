"""What a handler holds: where its message stands, and all that it can do exactly once."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar, overload

from fiamme.agents.attempt.attempt import Attempt
from fiamme.agents.attempt.staged import StagedMessage
from fiamme.agents.errors import Duration
from fiamme.agents.handler import check_timeout
from fiamme.agents.invoking import ErrorTypes, check_callable, check_not_done_on
from fiamme.bus.store.effects import is_done
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.codec.canonical import canonical
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.codec.signatures import result_type
from fiamme.protocols.drift.fit import AsyncSummarize, Count, Summarize, fit
from fiamme.protocols.drift.pins import pin
from fiamme.protocols.drift.plan import Plan
from fiamme.protocols.errors import UsageError
from fiamme.protocols.text import printable
from fiamme.protocols.wire import identity
from fiamme.protocols.wire.envelope import check_key
from fiamme.protocols.wire.fingerprints import fingerprint
from fiamme.protocols.wire.signals import Question, signal_message
from fiamme.protocols.wire.terms import read_meta

from . import effects, steps
from .calls import CallGroup
from .db import Db
from .drift import Drift
from .permit import Permit
from .turns import Turns
from .waits import Waits

T = TypeVar("T")


class Context:
    """Made by Fiamme for each attempt at a message. It works until the handler returns."""

    __slots__ = ("_attempt", "_drift", "_earlier", "_loops", "_turns", "_waits")

    def __init__(self, attempt: Attempt, earlier: Sequence[Any] = ()) -> None:
        self._attempt, self._earlier = attempt, earlier
        self._drift: Drift | None = None
        self._loops: Turns | None = None
        self._turns = 0
        self._waits: Waits | None = None

    @property
    def id(self) -> str:
        return self._attempt.claim.envelope.id

    @property
    def session(self) -> str:
        """The fingerprint of everything that the same published task causes."""
        return self._attempt.claim.envelope.session

    @property
    def subject(self) -> str:
        return self._attempt.claim.envelope.subject

    @property
    def agent(self) -> str:
        return self._attempt.claim.agent

    @property
    def tenant(self) -> str | None:
        """Whose work this is, as the session's first publisher said."""
        return self._attempt.claim.envelope.tenant

    @property
    def meta(self) -> Mapping[str, str]:
        """The publisher's text pairs, which no report shows. They cannot be changed."""
        return MappingProxyType(read_meta(self._attempt.claim.envelope.meta))

    @property
    def hop(self) -> int:
        """0 for a published task, 1 for what its handler published, and so on."""
        return self._attempt.claim.envelope.chain.hop

    @property
    def attempt(self) -> int:
        """1, plus earlier failures and crashes."""
        return self._attempt.number

    @property
    def retries(self) -> int:
        """How often `Retry` has postponed this message."""
        return self._attempt.claim.retries

    @property
    def period(self) -> str | None:
        """Such as "2026-12-25". Fixed at publish, so a retry after midnight sees the same."""
        return self._attempt.claim.envelope.period

    @property
    def intent(self) -> str | None:
        """The session's objective."""
        return self._attempt.guard.intent

    @property
    def goal(self) -> str | None:
        """In a sub-task, the part of the objective that its caller gave it."""
        return self._attempt.claim.envelope.goal

    @property
    def stalled(self) -> bool:
        """The chain, or the latest turn's loop, goes round without progress, and may be held."""
        return self._attempt.guard.examination.stalled or bool(self._loops and self._loops.stalled)

    @property
    def token(self) -> str:
        """Send it to an outside system. Given back as `cause=`, it continues this chain."""
        parent = self._attempt.staged.child_envelope()
        self._attempt.services.tracing.carry(parent, self._attempt.span)
        return identity.to_token(parent)

    @property
    def earlier(self) -> list[Any]:
        """With `debounce`, the payloads that came before this one in its batch, oldest first."""
        return list(self._earlier)

    @property
    def state(self) -> Any:
        """The value of the agent's lifespan."""
        return self._attempt.agent.state

    @property
    def db(self) -> Db:
        return Db(self._attempt)

    @property
    def plan(self) -> Plan:
        """The chain's to-do list. Changes pass to what this handler publishes."""
        return self._attempt.guard.plan

    @property
    def drift(self) -> Drift:
        self._drift = self._drift or Drift(self._attempt)
        return self._drift

    def publish(
        self,
        subject: str,
        payload: object = None,
        *,
        key: str | int | None = None,
        delay: Duration | None = None,
        progress: object = None,
    ) -> None:
        """Stage a message. It leaves if, and only if, this handler commits.

        With `key`, it is handled once across sessions. `progress` stands in for the content when
        the loop-breaker looks for repeats: a cursor, say, or True for "this is progress".
        """
        self._attempt.check_can_stage("ctx.publish")
        self._attempt.services.broker.streams.route(subject)
        body, content_type = encode_payload(payload)
        if progress is not None and not isinstance(progress, bool):
            progress = fingerprint(canonical(*encode_payload(progress)))[:16]
        seconds = 0.0 if delay is None else parse_duration(delay, "delay")
        message = StagedMessage(subject, body, content_type, check_key(key), seconds, progress)
        self._attempt.staged.add(message)

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        *args: Any,
        returns: object = None,
        limit: str | None = None,
        reserve: Mapping[str, float] | None = None,
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., T],
        *args: Any,
        returns: object = None,
        limit: str | None = None,
        reserve: Mapping[str, float] | None = None,
    ) -> T: ...
    async def step(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: Any,
        returns: object = None,
        limit: str | None = None,
        reserve: Mapping[str, float] | None = None,
    ) -> Any:
        """Run `fn(*args)` and store its result, which a later attempt gets instead.

        A sync function runs in a thread. The result's type is `returns`, or its annotation.
        `limit` names a shared limit to wait for. `reserve` sets `cost` and `tokens` aside first.
        """
        permit = Permit(self._attempt, limit, reserve)
        return await steps.step(self._attempt, name, fn, args, returns, permit)

    async def effect(
        self,
        name: str,
        fn: Callable[..., Any],
        *args: Any,
        key: str | int | None = None,
        check: Callable[..., Any] | None = None,
        idempotent: bool = False,
        not_done_on: ErrorTypes = (),
        returns: object = None,
        limit: str | None = None,
        reserve: Mapping[str, float] | None = None,
    ) -> Any:
        """Act on the outside world once for this message or, with `key`, once for good.

        When the outcome is unknown, `fn` runs again only if it is `idempotent`, or if
        `check(*args)` returns None or False. Otherwise the message waits for a person.
        `not_done_on` names the exceptions which prove that nothing happened.
        """
        check_callable("effect", fn)
        if check is not None and not callable(check):
            raise UsageError("check= takes a function, which gets the effect's arguments")
        errors = check_not_done_on(not_done_on)
        annotation = result_type(fn, returns)
        effect = effects.Effect(
            self._attempt,
            name,
            check_key(key),
            fn,
            args,
            check,
            idempotent,
            errors,
            annotation,
            Permit(self._attempt, limit, reserve),
        )
        return await effect.perform()

    def effect_key(self, name: str, key: str | int | None = None) -> str:
        """An idempotency key for the other side: the same at every attempt at that effect."""
        return effects.idempotency_key(self._attempt, name, check_key(key))

    async def already(self, name: str, key: str | int | None = None) -> bool:
        """Whether this agent's effect of that name and key is known to have happened."""
        effect = effects.identify(self._attempt, name, check_key(key))
        done = await self._attempt.services.ledger.write(lambda tx: is_done(tx, effect))
        if done:  # one whose outcome is unknown must not run under a new name
            self._attempt.replay.reach(effects.record_key(effect))
        return done

    async def call(
        self,
        name: str,
        subject: str,
        payload: object = None,
        *,
        goal: str | None = None,
        returns: object = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Run a sub-task on another agent, once, and return its result or raise `TaskFailed`.

        After `timeout` the sub-task is cancelled, and this raises `NoAnswer`.
        """
        results = self.gather(name, subject, [payload], goal=goal, returns=returns, timeout=timeout)
        return (await results)[0]

    async def gather(
        self,
        name: str,
        subject: str,
        payloads: Iterable[object],
        *,
        goal: str | None = None,
        returns: object = None,
        return_exceptions: bool = False,
        timeout: Duration | None = None,
    ) -> list[Any]:
        """`call` for many payloads at once. Results come in the payloads' order."""
        if isinstance(payloads, str | bytes | dict):
            raise UsageError("ctx.gather takes a list of payloads; use ctx.call for a single one")
        group = CallGroup(self._attempt, name, subject, goal, check_timeout(timeout))
        return await group.gather(payloads, returns, return_exceptions=return_exceptions)

    async def wait(
        self,
        name: str,
        key: str | int,
        *,
        ask: object = None,
        returns: object = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Return the answer that a signal gives to a question, or raise `NoAnswer`.

        `ask` is shown to whoever decides. After a moment the handler leaves its process. It
        starts again from its first line when the wait ends.
        """
        seconds = None if timeout is None else parse_duration(timeout, "timeout")
        self._waits = self._waits or Waits(self._attempt)
        return await self._waits.wait(Question.of(self.tenant, name, key), ask, returns, seconds)

    async def sleep(self, name: str, duration: Duration) -> None:
        """Sleep across restarts and deploys. The handler leaves its process, as in `wait`."""
        self._waits = self._waits or Waits(self._attempt)
        await self._waits.sleep(name, parse_duration(duration, "duration"))

    def signal(
        self, name: str, key: str | int, payload: object = None, *, tenant: str | None = None
    ) -> None:
        """Stage an answer to a question of this message's tenant, or of `tenant`."""
        self._attempt.check_can_stage("ctx.signal")
        question = Question.of(self.tenant if tenant is None else tenant, name, key)
        limit = self._attempt.services.broker.connection.max_payload
        message = signal_message(question, payload, os.urandom(16).hex(), limit)
        self._attempt.staged.add_signal(message)

    def emit(self, data: object) -> None:
        """Send a chunk to the readers of `bus.stream` now. It works in steps and their threads."""
        self._attempt.emit(data)

    async def turn(self, speaker: str, content: object, *, loop: str = "") -> None:
        """Show the loop-breaker one turn of a loop inside this handler. It may hold the session.

        `loop` tells apart the loops of one handler.
        """
        self._loops = self._loops or Turns(self._attempt)
        await self._loops.take(speaker, content, loop)

    def spend(self, *, tokens: int = 0, cost: float = 0.0) -> None:
        """Count against the session's budget. A replayed step's spending is not counted again."""
        steps.spend(self._attempt, tokens, cost)

    def end_session(self, reason: str = "") -> None:
        """End the session, or this sub-task, when the handler commits. Its messages go on."""
        self._attempt.check_can_stage("ctx.end_session")
        self._attempt.staged.ending = printable(str(reason), 1000)

    def pin(
        self, messages: Iterable[Any], *, every: int | None = None, restate: bool = False
    ) -> list[Any]:
        """The chat with the objective and plan as its newest message, when a reminder is due."""
        settings = self._attempt.services.settings.drift
        action = self.drift.action if settings.mode == "enforce" else "none"
        given = list(messages)
        chat = pin(
            given,
            intent=self.intent,
            goal=self.goal,
            plan=self.plan,
            every=settings.pin_every if every is None else every,
            urgent=action != "none" or self.stalled,
            replan=action in ("replan", "halt"),
            restate=restate,
            hop=self.hop,
        )
        self._turns += 1
        # A fresh pin is the only message that can be new.
        if self._attempt.in_handler and set(map(id, chat)) - set(map(id, given)):
            reason = "drift" if action != "none" else "stalled" if self.stalled else "routine"
            self._attempt.add_event("pinned", reason=reason, turn=self._turns)
        return chat

    @overload
    def fit(
        self,
        messages: Iterable[Any],
        max_tokens: int,
        *,
        count: Count | None = None,
        summarize: Summarize | None = None,
    ) -> list[Any]: ...
    @overload
    def fit(
        self,
        messages: Iterable[Any],
        max_tokens: int,
        *,
        count: Count | None = None,
        summarize: AsyncSummarize,
    ) -> Awaitable[list[Any]]: ...
    def fit(
        self,
        messages: Iterable[Any],
        max_tokens: int,
        *,
        count: Count | None = None,
        summarize: Any = None,
    ) -> Any:
        """The system prompt, the pin and the newest turns, within `max_tokens`.

        `summarize` turns the dropped messages into text. If it is async, await the result.
        """
        return fit(messages, max_tokens, count=count, summarize=summarize)
