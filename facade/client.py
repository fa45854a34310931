"""`Bus`: publish tasks, serve agents and resolve incidents, over one connection."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from copy import copy
from os import PathLike
from typing import Any, Literal, Self, TypeVar, overload

from fiamme.agents.agent import Agent
from fiamme.agents.errors import Duration
from fiamme.agents.worker.worker import Options
from fiamme.bus import staging
from fiamme.bus.broker.answers import result_of
from fiamme.bus.broker.signals import send_signal
from fiamme.bus.config import load_project
from fiamme.bus.meter import Embedder
from fiamme.bus.reports.progress import SessionInfo
from fiamme.bus.reports.session import named_incidents
from fiamme.bus.store import decisions, incidents
from fiamme.bus.store.incidents import Incident
from fiamme.bus.store.waits import Wait
from fiamme.protocols.calendar.durations import parse_duration
from fiamme.protocols.codec.payloads import decoder_for, encode_payload
from fiamme.protocols.errors import UsageError
from fiamme.protocols.wire.chunks import Chunk
from fiamme.protocols.wire.envelope import MAX_INTENT_BYTES, check_text
from fiamme.protocols.wire.outgoing import Receipt
from fiamme.protocols.wire.signals import Question

from .core import Core

T = TypeVar("T")

Period = Literal["hour", "day", "week"]

MAX_INCIDENTS = 10_000


class Bus:
    """A connection to the broker, for `async with`. With no URL set, it runs a local broker.

    `ledger` is a SQLite path or a PostgreSQL URL, opened only when needed. `config` is a settings
    file, or the same settings as a mapping. `embed` measures drift for every agent served.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        ledger: str | PathLike[str] | None = None,
        config: str | PathLike[str] | Mapping[str, Any] | None = None,
        embed: Embedder | None = None,
    ) -> None:
        self._core = Core(load_project(url, ledger, config))
        self._embed = embed

    async def __aenter__(self) -> Self:
        await self._core.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._core.__aexit__()

    async def publish(
        self,
        subject: str,
        payload: object = None,
        *,
        key: str | int | None = None,
        period: Period | None = None,
        intent: str | None = None,
        cause: str | None = None,
        dedup: bool = True,
        tenant: str | int | None = None,
        meta: Mapping[str, str] | None = None,
        budget: Mapping[str, float] | None = None,
        delay: Duration | None = None,
    ) -> Receipt:
        """Publish a task, and return once the broker has stored it.

        A task is a duplicate if it repeats content within the subject's dedup window, a `key`
        within retention, or either within one `period`. `intent` is the session's objective.
        `cause` is a handler's `ctx.token`; the task then continues that handler's chain.
        Every descendant has the `tenant`, `meta` and `budget`, and tenants share no duplicates.
        No agent starts the task until `delay` has passed.
        """
        make = self._core.tasks.maker(
            subject,
            period=period,
            intent=intent,
            cause=cause,
            dedup=dedup,
            tenant=tenant,
            meta=meta,
            budget=budget,
            delay=delay,
        )
        return (await self._core.tasks.send([make(*encode_payload(payload), key)]))[0]

    async def publish_many(
        self,
        subject: str,
        payloads: Iterable[T],
        *,
        key: Callable[[T], str | int] | None = None,
        period: Period | None = None,
        intent: str | None = None,
        cause: str | None = None,
        dedup: bool = True,
        tenant: str | int | None = None,
        meta: Mapping[str, str] | None = None,
        budget: Mapping[str, float] | None = None,
        delay: Duration | None = None,
    ) -> list[Receipt]:
        """`publish` for each payload, in order and pipelined. `key` is a function of a payload."""
        if isinstance(payloads, str | bytes | dict):
            raise UsageError("publish_many takes a list of payloads; use publish for a single one")
        if key is not None and not callable(key):
            raise UsageError("publish_many takes key= as a function, such as lambda task: task.id")
        make = self._core.tasks.maker(
            subject,
            period=period,
            intent=intent,
            cause=cause,
            dedup=dedup,
            tenant=tenant,
            meta=meta,
            budget=budget,
            delay=delay,
        )
        tasks = (make(*encode_payload(each), key(each) if key else None) for each in payloads)
        async with aclosing(self._core.tasks.stream(tasks)) as rounds:
            return [receipt async for receipts in rounds for receipt in receipts]

    @overload
    async def request(
        self,
        subject: str,
        payload: object = None,
        *,
        returns: type[T],
        timeout: Duration | None = ...,
        key: str | int | None = None,
        period: Period | None = None,
        intent: str | None = None,
        cause: str | None = None,
        tenant: str | int | None = None,
        meta: Mapping[str, str] | None = None,
        budget: Mapping[str, float] | None = None,
        delay: Duration | None = None,
    ) -> T: ...
    @overload
    async def request(
        self,
        subject: str,
        payload: object = None,
        *,
        returns: object = None,
        timeout: Duration | None = ...,
        key: str | int | None = None,
        period: Period | None = None,
        intent: str | None = None,
        cause: str | None = None,
        tenant: str | int | None = None,
        meta: Mapping[str, str] | None = None,
        budget: Mapping[str, float] | None = None,
        delay: Duration | None = None,
    ) -> Any: ...
    async def request(
        self,
        subject: str,
        payload: object = None,
        *,
        returns: object = None,
        timeout: Duration | None = "1m",
        key: str | int | None = None,
        period: Period | None = None,
        intent: str | None = None,
        cause: str | None = None,
        tenant: str | int | None = None,
        meta: Mapping[str, str] | None = None,
        budget: Mapping[str, float] | None = None,
        delay: Duration | None = None,
    ) -> Any:
        """Publish a task, and return what its handler returned, decoded as `returns`.

        Raises `TaskFailed` if it is held or skipped, and `NoAnswer` after `timeout`. Only `key`
        and `period` deduplicate, and a duplicate gets the stored answer.
        """
        decode = decoder_for(Any if returns is None else returns)
        seconds = None if timeout is None else parse_duration(timeout, "timeout")
        make = self._core.tasks.maker(
            subject,
            period=period,
            intent=intent,
            cause=cause,
            reply=True,
            tenant=tenant,
            meta=meta,
            budget=budget,
            delay=delay,
        )
        answer = await self._core.tasks.ask(make(*encode_payload(payload), key), seconds)
        return result_of(subject, answer, decode)

    async def stage(
        self,
        connection: object,
        subject: str,
        payload: object = None,
        *,
        key: str | int | None = None,
        period: Period | None = None,
        intent: str | None = None,
        cause: str | None = None,
        tenant: str | int | None = None,
        meta: Mapping[str, str] | None = None,
        budget: Mapping[str, float] | None = None,
        delay: Duration | None = None,
    ) -> Receipt:
        """Publish if, and only if, your open transaction on the ledger's database commits.

        Any process that serves agents on that ledger then sends the task. The broker has not seen
        it yet, so the receipt's `duplicate` is always False.
        """
        make = self._core.tasks.maker(
            subject,
            period=period,
            intent=intent,
            cause=cause,
            tenant=tenant,
            meta=meta,
            budget=budget,
            delay=delay,
        )
        task = make(*encode_payload(payload), key)
        await staging.write(connection, self._core.project, task.message, self._core.admin)
        return task.receipt()

    async def signal(
        self, name: str, key: str | int, payload: object = None, *, tenant: str | None = None
    ) -> Receipt:
        """Answer the question that `ctx.wait(name, key)` asks. It needs no worker and no ledger.

        The first signal counts, and a later one is a `duplicate`. It may come before the wait.
        """
        return await send_signal(self._core.broker, Question.of(tenant, name, key), payload)

    async def waits(self) -> list[Wait]:
        """The unanswered questions that this ledger's handlers wait on, oldest first."""
        return await (await self._core.admin()).open_waits()

    async def stream(self, session: str, after: str | None = None) -> AsyncGenerator[Chunk, None]:
        """What a session's handlers emit, until it is over, held or parked.

        It starts at the first chunk, or `after` a chunk's cursor.
        """
        async with aclosing(self._core.follower.stream(session, after, {})) as chunks:
            async for chunk in chunks:
                yield chunk

    @overload
    async def result(
        self, session: str, *, returns: type[T], timeout: Duration | None = ...
    ) -> T: ...
    @overload
    async def result(
        self, session: str, *, returns: object = None, timeout: Duration | None = ...
    ) -> Any: ...
    async def result(
        self, session: str, *, returns: object = None, timeout: Duration | None = "1m"
    ) -> Any:
        """What the handler of a keyed, periodic or requested task returned. Raises as `request`."""
        decode = decoder_for(Any if returns is None else returns)
        seconds = None if timeout is None else parse_duration(timeout, "timeout")
        answer = await self._core.follower.result(session, seconds)
        return result_of(f"session {session[:12]}", answer, decode)

    async def session(self, id: str) -> SessionInfo | None:
        """A session as this ledger knows it, or None if it does not."""
        return await self._core.follower.info(id)

    async def serve(self, *agents: Agent, until_idle: bool = False) -> None:
        """Run agents until cancelled, and then let their handlers finish.

        With `until_idle`, return once nothing is running, waiting, unsent or due within a minute.
        """
        async with self._core.worker(agents, Options(embed=self._embed)) as worker:
            await worker.until_finished(or_idle=until_idle)

    @asynccontextmanager
    async def running(self, *agents: Agent) -> AsyncIterator[Self]:
        """Run agents inside an `async with`. It enters when they are ready, and drains on exit."""
        async with self._core.worker(agents, Options(embed=self._embed)):
            yield self

    async def incidents(
        self, id: str | None = None, *, include_settled: bool = False
    ) -> list[Incident]:
        """The open and observed incidents, newest first.

        An `id` selects one incident, or those of one session, in any state and with whole payloads.
        """
        admin = await self._core.admin()
        if id is not None:
            prefix = decisions.check_prefix(id)
            return await admin.ledger.read(lambda tx: named_incidents(tx, prefix))
        return await admin.ledger.read(
            lambda tx: incidents.listing(tx, closed=include_settled, limit=MAX_INCIDENTS)
        )

    async def resume(
        self,
        id: str,
        *,
        happened: bool | None = None,
        intent: str | None = None,
        forget: Iterable[str] = (),
    ) -> list[Incident]:
        """Let the messages of an incident, or a session, continue with their limits reset.

        `happened` says whether an effect that is in doubt took place. `intent` corrects a held
        session's objective. `forget` names stored steps that must run again.
        Returns the incidents concerned, as they were before.
        """
        if intent is not None:
            check_text(intent, "intent", MAX_INTENT_BYTES)
        steps = [forget] if isinstance(forget, str) else list(forget)
        admin = await self._core.admin(caught_up=True)
        target = await admin.find(id)
        return await admin.decide(lambda tx: decisions.resume(tx, target, happened, intent, steps))

    async def pause(self, agent: str) -> None:
        """Keep every replica of an agent from starting messages, until `unpause`."""
        await (await self._core.admin()).pause(agent)

    async def unpause(self, agent: str) -> None:
        await (await self._core.admin()).unpause(agent)

    async def cancel(self, id: str) -> list[Incident]:
        """Skip the messages of an incident, or end a session. The result is as for `resume`."""
        admin = await self._core.admin(caught_up=True)
        target = await admin.find(id)
        return await admin.decide(lambda tx: decisions.cancel(tx, target))


def unopened_copy(bus: Bus) -> Bus:
    """Another `Bus` with the same settings. It is not public."""
    other = copy(bus)
    other._core = Core(bus._core.project)
    return other


def core_of(bus: Bus) -> Core:
    """The internal API behind a `Bus`. It is not public."""
    return bus._core
