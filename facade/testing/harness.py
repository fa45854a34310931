"""`Harness`: agents on a broker and a ledger that last for one test."""

import asyncio
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from msgspec.structs import replace

from fiamme.agents.agent import Agent
from fiamme.agents.errors import Duration
from fiamme.agents.worker.schedules import Ticker
from fiamme.agents.worker.worker import Options, Worker
from fiamme.bus.background import shielded
from fiamme.bus.config import Project, load_project
from fiamme.bus.failpoints import Failpoint
from fiamme.bus.ledger.user_sql import statement
from fiamme.bus.local.broker import LocalBroker
from fiamme.bus.meter import Embedder
from fiamme.bus.store.incidents import Incident
from fiamme.client import Bus, core_of
from fiamme.protocols.calendar.durations import format_duration, parse_duration
from fiamme.protocols.calendar.periods import time_zone
from fiamme.protocols.errors import FiammeError, UsageError
from fiamme.protocols.settings.model import BrokerSettings
from fiamme.protocols.wire.outgoing import Receipt

from .clock import Clock
from .crashes import Crasher
from .messages import Messages
from .report import CrashReport

T = TypeVar("T")

Config = str | os.PathLike[str] | Mapping[str, Any] | None


class Unsettled(FiammeError, TimeoutError):
    """The agents were still at work when `settle` gave up."""


class Harness:
    """Use it with `async with`. It never touches the broker or the ledger of your settings.

    `config` is a settings file or a mapping; without it the defaults apply. With `crash`, each
    handler is crashed at every boundary that it reaches, and `crash_report` says what doubled.
    `spare_steps` leaves out the one crash that makes a step run again.
    """

    def __init__(
        self,
        *agents: Agent,
        config: Config = None,
        embed: Embedder | None = None,
        crash: bool = False,
        spare_steps: bool = False,
    ) -> None:
        self._agents, self._config, self._embed = agents, config, embed
        self._crasher = Crasher(agents, spare_steps=spare_steps) if crash else None
        self._shared_url: str | None = None
        self._parts: tuple[Bus, Worker] | None = None
        self._messages = Messages()
        self._is_settled = False
        self._last_ticks: dict[Ticker, float] = {}
        self._stack = AsyncExitStack()
        self._used = False

    async def __aenter__(self) -> Self:
        if self._used:
            raise UsageError("a Harness is used once; make another for a fresh broker and ledger")
        self._used = True
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fiamme-test-")))
            bus = self._make_bus(folder)
            await stack.enter_async_context(bus)
            worker = await self._start(bus, stack)
            self._clock = Clock(worker)
            self._parts, self._stack = (bus, worker), stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._parts = None
        await shielded(self._stack.aclose)

    @property
    def bus(self) -> Bus:
        """The open `Bus`, for the code under test."""
        return self._opened()[0]

    async def publish(self, subject: str, payload: object = None, **options: Any) -> Receipt:
        """As `Bus.publish`."""
        self._is_settled = False
        return await self.bus.publish(subject, payload, **options)

    async def signal(
        self, name: str, key: str | int, payload: object = None, **options: Any
    ) -> Receipt:
        """As `Bus.signal`."""
        self._is_settled = False
        return await self.bus.signal(name, key, payload, **options)

    async def request(self, subject: str, payload: object = None, **options: Any) -> Any:
        """As `Bus.request`, with time moving on for as long as the answer needs it."""
        bus, clock = self.bus, self._clock
        options.setdefault("timeout", "30s")
        answer = asyncio.ensure_future(bus.request(subject, payload, **options))
        try:
            while not (await asyncio.wait([answer], timeout=0.05))[0]:
                gap = await clock.until_due()
                if gap is not None and gap < math.inf and not answer.done():
                    await clock.advance(gap)
        finally:
            answer.cancel()
        await self._messages.collect(core_of(bus).broker)
        self._is_settled = not self._crasher  # a crash report needs the whole cascade
        return answer.result()

    async def tick(
        self, schedule: Agent | Callable[..., Any], at: datetime | None = None
    ) -> datetime:
        """Fire a scheduled handler, or an agent's only one, for `at` or else its next tick."""
        ticker = self._ticker(schedule)
        cron = ticker.cron
        if at is None:
            moment = cron.after(self._last_ticks.get(ticker, time.time()))
        else:
            moment = (at if at.tzinfo else at.replace(tzinfo=time_zone(cron.timezone))).timestamp()
        self._last_ticks[ticker], self._is_settled = moment, False
        await ticker.fire(moment)
        return cron.local(moment)

    async def settle(self, *, advance: Duration | None = None, timeout: Duration = "30s") -> None:
        """Wait for the whole cascade. Delays are not waited for, but they end in their order.

        `advance` lets only that much of the agents' time pass, and leaves what is due later.
        `timeout` is real time, after which this raises `Unsettled`.
        """
        bus = self.bus
        allowed = math.inf if advance is None else parse_duration(advance, "advance")
        limit, clock = parse_duration(timeout, "timeout"), self._clock
        deadline = time.monotonic() + limit
        while True:
            gap = await clock.until_due(or_unheard=advance is not None)
            if gap is None:
                await asyncio.sleep(0.003)
            elif self._crasher and await self._crasher.settle_doubts(bus):
                pass
            elif min(gap, allowed) < math.inf and allowed > 0:
                await clock.advance(min(gap, allowed))
                allowed -= gap
            else:
                break
            if time.monotonic() > deadline:
                raise Unsettled(
                    f"the agents did not settle in {format_duration(limit)}: "
                    f"{await clock.unfinished()}. Give a slow handler a longer timeout=, "
                    'or stop work that repeats for ever with advance=, such as advance="1h"'
                )
        await self._messages.collect(core_of(bus).broker)
        self._is_settled = True

    @overload
    def published(self, pattern: str, returns: type[T]) -> list[T]: ...
    @overload
    def published(self, pattern: str, returns: object = None) -> list[Any]: ...
    def published(self, pattern: str, returns: object = None) -> list[Any]:
        """The payloads that the broker had stored by the last `settle`, oldest first."""
        if not self._is_settled:
            raise UsageError("the agents may still be at work; `await harness.settle()` first")
        return self._messages.payloads(pattern, returns)

    async def emitted(self, session: str) -> list[Any]:
        """The data that the session has emitted, less what a reset has dropped."""
        return await core_of(self.bus).follower.emitted(session)

    async def incidents(
        self, id: str | None = None, *, include_settled: bool = False
    ) -> list[Incident]:
        """As `Bus.incidents`."""
        return await self.bus.incidents(id, include_settled=include_settled)

    async def fetch(
        self, sql: str, params: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Read the agents' own tables, as `ctx.db.fetch` does."""
        return await self._opened()[1].services.user_reads.fetch(statement(sql, params, None), "")

    def crash_report(self) -> CrashReport:
        if not self._crasher:
            raise UsageError("nothing was crashed; make it with Harness(..., crash=True)")
        if not self._is_settled:
            raise UsageError("the agents may still be at work; `await harness.settle()` first")
        return self._crasher.report()

    async def _start(self, bus: Bus, stack: AsyncExitStack) -> Worker:
        crasher = self._crasher
        options = self._options(crasher.on_failpoint if crasher else None)
        serving = stack.enter_async_context(core_of(bus).worker(self._agents, options))
        return await (crasher.watcher.around(serving, stack) if crasher else serving)

    def _options(self, hook: Callable[[Failpoint], None] | None) -> Options:
        return Options(embed=self._embed, on_failpoint=hook, run_schedules=False, park_after=0.02)

    def _opened(self) -> tuple[Bus, Worker]:
        if self._parts is None:
            raise UsageError("this Harness is not open; use it inside `async with Harness(...)`")
        return self._parts

    def _make_bus(self, folder: Path) -> Bus:
        # Naming both keeps the environment's from being read. The URL is dropped below.
        url, ledger, config = "nats://unused", str(folder / "ledger.db"), self._config
        if config is None or isinstance(config, Mapping):
            config = {**(config or {}), "url": url, "ledger": ledger}
        bus = Bus(url, ledger=ledger, config=config)
        settings = core_of(bus).project.settings
        settings = replace(
            settings,
            urls=(self._shared_url,) if self._shared_url else (),
            namespace=f"test{os.urandom(6).hex()}" if self._shared_url else settings.namespace,
            rules=replace(settings.rules, plain=()),  # no other service is here, nor its streams
            broker=BrokerSettings(fetch=settings.broker.fetch),
            worker=replace(settings.worker, first_retry=0.0, settle=0.0, grace=1.0),
        )
        core_of(bus).project = Project(settings, None, folder, has_rules=True)
        return bus

    def _ticker(self, schedule: Agent | Callable[..., Any]) -> Ticker:
        name = schedule.name if isinstance(schedule, Agent) else None
        tickers = [
            ticker
            for ticker in self._opened()[1].tickers
            if ticker.agent == name or ticker.handler.function == schedule
        ]
        if len(tickers) != 1:
            raise UsageError(
                f"{getattr(schedule, '__name__', schedule)} has {len(tickers)} schedules in this "
                "harness; give tick() a function that has one @agent.every"
            )
        return tickers[0]


class SharedBroker:
    """One server for many harnesses, each in a namespace of its own."""

    def __init__(self, folder: Path) -> None:
        self._broker = LocalBroker(folder, fetch=_may_fetch())
        self._url = self._broker.join()

    def harness(self, *agents: Agent, **options: Any) -> Harness:
        return self.share_with(Harness(*agents, **options))

    def share_with(self, harness: Harness) -> Harness:
        harness._shared_url = self._url
        return harness

    def close(self) -> None:
        self._broker.leave()


def _may_fetch() -> bool:
    return load_project(config={"url": "nats://unused", "ledger": "unused"}).settings.broker.fetch
