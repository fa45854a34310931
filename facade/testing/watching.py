"""Detect what handlers do more than once for one message.

There are three sources: functions that the user has marked with `watch`, Python's audit events for
files, processes and connections, and the calls in a handler's own body.
"""

import functools
import inspect
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Literal, NamedTuple, TypeVar, cast

from fiamme.agents.agent import Agent, spec_of
from fiamme.agents.attempt.operations import inside
from fiamme.agents.handler import is_async
from fiamme.bus.telemetry.logs import current_claim
from fiamme.protocols.errors import UsageError

from .places import Place, is_ours, users_place

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Evidence = Literal["watched", "audited", "body"]

_WRITING = os.O_WRONLY | os.O_RDWR
_AUDITED = {
    "open": "writes a file",
    "os.remove": "deletes a file",
    "os.rename": "moves a file",
    "os.system": "runs a command",
    "os.posix_spawn": "runs a command",
    "subprocess.Popen": "runs a command",
    "smtplib.send": "sends mail",
    "http.client.send": "uses the network",
    "socket.connect": "uses the network",
    "socket.sendto": "uses the network",
}
_PURE_TYPES = (str, bytes, int, float, tuple, frozenset)

_watcher: ContextVar["Watcher | None"] = ContextVar("fiamme_watcher", default=None)


class Act(NamedTuple):
    source: Evidence
    what: str
    who: str
    place: Place | None
    step: str | None
    message: int


def watch(function: F) -> F:
    """Mark a function as an outside write, for crash and deploy tests. It changes nothing else."""
    if not callable(function):
        raise UsageError("watch takes the function itself, as in watch(send_email)")
    what = f"calls {getattr(function, '__qualname__', type(function).__name__)}"

    def note() -> None:
        if watcher := _watcher.get():
            watcher.note("watched", what)

    def watched(*args: Any, **kwargs: Any) -> Any:
        note()
        return function(*args, **kwargs)

    async def watched_async(*args: Any, **kwargs: Any) -> Any:
        note()
        return await function(*args, **kwargs)

    return cast(F, functools.wraps(function)(watched_async if is_async(function) else watched))


class Watcher:
    def __init__(self, agents: Sequence[Agent]) -> None:
        functions = [
            inspect.unwrap(handler.function)
            for agent in agents
            if isinstance(agent, Agent)
            for handler in spec_of(agent).handlers.values()
        ]
        self.handlers = frozenset(f.__code__ for f in functions if hasattr(f, "__code__"))
        self._attempts: defaultdict[Act, set[int]] = defaultdict(set)

    async def around(self, starting: Awaitable[T], stack: AsyncExitStack) -> T:
        """Watch the handlers of the worker that is starting, which inherit this context."""
        _listen_to_audit_events()
        if sys.getprofile() is None:  # a profiler that is running keeps its place
            sys.setprofile(_on_call)
            stack.callback(sys.setprofile, None)
        token = _watcher.set(self)
        try:
            return await starting
        finally:
            _watcher.reset(token)

    def note(self, source: Evidence, what: str, place: Place | None = None) -> None:
        claim, within = current_claim(), inside.get()
        if claim and not (within and within.kind == "effect"):
            who = f"{claim.agent} on {claim.envelope.subject}"
            place = place or users_place(self.handlers)
            act = Act(source, what, who, place, within.name if within else None, claim.seq)
            self._attempts[act].add(claim.fence)

    def repeats(self) -> Iterator[tuple[Act, int]]:
        """Each act that came in several attempts at one message, and in how many."""
        return ((act, len(seen)) for act, seen in list(self._attempts.items()) if len(seen) > 1)


class WatchedCalls(Watcher):
    """Counts every call of a function that is marked with `watch`, also inside effects."""

    def __init__(self) -> None:
        super().__init__(())
        self.calls: Counter[str] = Counter()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count in the tasks that start within this block."""
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def note(self, source: Evidence, what: str, place: Place | None = None) -> None:
        if source == "watched" and current_claim():
            self.calls[what] += 1


@functools.cache  # a hook cannot be removed, so there is one for all harnesses
def _listen_to_audit_events() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDITED and (watcher := _watcher.get()):
        only_reads = event == "open" and not (isinstance(args[2], int) and args[2] & _WRITING)
        if not only_reads:
            watcher.note("audited", _AUDITED[event])


def _on_call(frame: FrameType, event: str, callee: Any) -> None:
    caller = frame.f_back if event == "call" else frame if event == "c_call" else None
    watcher = _watcher.get()
    if not (caller and watcher and caller.f_code in watcher.handlers):
        return
    if event == "call":
        is_harmless = is_ours(frame) or frame.f_code.co_name.startswith(("<", "__"))
    else:
        owner = getattr(callee, "__self__", None)
        is_harmless = isinstance(owner, _PURE_TYPES) or getattr(owner, "__name__", "") == "builtins"
    if not is_harmless:
        watcher.note("body", "ran this line", Place(caller.f_code.co_filename, caller.f_lineno))
