"""`SyncBus`: the `Bus` for code that has no event loop."""

import functools
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from os import PathLike
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

from fiamme.agents.errors import Duration
from fiamme.bus import staging
from fiamme.bus.admin import Admin
from fiamme.bus.publish import PreparedTask
from fiamme.protocols.codec.payloads import encode_payload
from fiamme.protocols.wire.outgoing import Receipt

from .bus_thread import BusThread
from .client import Bus, Period, core_of, unopened_copy

P = ParamSpec("P")
T = TypeVar("T")


class _Asking(Protocol):
    """A method whose result has the type that `returns` names."""

    @overload
    def __call__(self, *args: Any, returns: type[T], **options: Any) -> T: ...
    @overload
    def __call__(self, *args: Any, **options: Any) -> Any: ...


def _blocking(
    method: Callable[Concatenate[Bus, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncBus", P], T]:
    @functools.wraps(method)
    def call(self: "SyncBus", /, *args: P.args, **options: P.kwargs) -> T:
        with self._thread.opened() as opened:
            return opened.call(lambda bus: method(bus, *args, **options))

    return call


def _iterating(
    method: Callable[Concatenate[Bus, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["SyncBus", P], Generator[T, None, None]]:
    @functools.wraps(method)
    def call(self: "SyncBus", /, *args: P.args, **options: P.kwargs) -> Generator[T, None, None]:
        async def start(bus: Bus) -> AsyncGenerator[T, None]:
            return method(bus, *args, **options)

        async def advance(_: Bus) -> list[T]:
            async for item in items:
                return [item]
            return []

        # If the reader leaves early, the event loop closes `items` once it is unreferenced.
        with self._thread.opened() as opened:
            items = opened.call(start)
            while batch := opened.call(advance):
                yield batch[0]

    return call


class SyncBus:
    """The methods of `Bus`, without `await`. Threads and forked processes can share one.

    It connects on first use in each process.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        ledger: str | PathLike[str] | None = None,
        config: str | PathLike[str] | Mapping[str, Any] | None = None,
    ) -> None:
        template = Bus(url, ledger=ledger, config=config)
        self._project = core_of(template).project
        self._thread = BusThread(lambda: unopened_copy(template))
        # At exit it is too late to start the threads that closing needs, and nothing is unsent.
        weakref.finalize(self, self._thread.close, wait=False).atexit = False

    def __enter__(self) -> Self:
        with self._thread.opened():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect. A later call connects again."""
        self._thread.close()

    publish = _blocking(Bus.publish)
    request = cast(_Asking, _blocking(Bus.request))
    signal = _blocking(Bus.signal)
    waits = _blocking(Bus.waits)
    stream = _iterating(Bus.stream)
    result = cast(_Asking, _blocking(Bus.result))
    session = _blocking(Bus.session)
    incidents = _blocking(Bus.incidents)
    resume = _blocking(Bus.resume)
    cancel = _blocking(Bus.cancel)
    pause = _blocking(Bus.pause)
    unpause = _blocking(Bus.unpause)

    def publish_many(
        self,
        subject: str,
        payloads: Iterable[T],
        *,
        key: Callable[[T], str | int] | None = None,
        **options: Any,
    ) -> list[Receipt]:
        """As `Bus.publish_many`. `payloads` and `key` run in this thread, as a queryset needs."""
        if not isinstance(payloads, str | bytes | dict):
            payloads = list(payloads)
        keys = iter([key(payload) for payload in payloads] if callable(key) else ())
        next_key = (lambda _: next(keys)) if callable(key) else key
        with self._thread.opened() as opened:
            return opened.call(
                lambda bus: bus.publish_many(subject, payloads, key=next_key, **options)
            )

    def stage(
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
        """As `Bus.stage`. The connection is used only in this thread."""

        async def prepare(bus: Bus) -> PreparedTask:
            make = core_of(bus).tasks.maker(
                subject,
                period=period,
                intent=intent,
                cause=cause,
                tenant=tenant,
                meta=meta,
                budget=budget,
                delay=delay,
            )
            return make(*encode_payload(payload), key)

        async def admin() -> Admin:
            return opened.call(lambda bus: core_of(bus).admin())

        with self._thread.opened() as opened:
            task = opened.call(prepare)
            staging.write_blocking(connection, self._project, task.message, admin)
        return task.receipt()
