"""Shared limits and budgets: their settings, and the rules for who may go next."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from .calendar.units import Allowance, Rate
from .errors import UsageError
from .hints import closest, quoted

T = TypeVar("T")

_ROUNDING = 1e-9


class Limit(Struct, frozen=True, kw_only=True):
    """A `[limits.NAME]` table."""

    rate: Rate | None = None
    tokens: Rate | None = None
    concurrency: int | None = None


class TenantLimits(Struct, frozen=True, kw_only=True):
    """A `[tenants.NAME]` table."""

    concurrency: int | None = None
    max_cost: Allowance | None = None


class Reservation(NamedTuple):
    """What a step expects to spend. None is unknown."""

    cost: float | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, float] | None) -> "Reservation":
        if given is None:
            return cls()
        if not isinstance(given, Mapping) or given.keys() - {"cost", "tokens"}:
            raise UsageError('reserve= takes a dict such as {"cost": 0.20, "tokens": 4000}')
        for name, amount in given.items():
            if amount is not None and not (isinstance(amount, int | float) and 0 <= amount < 2**50):
                raise UsageError(f"reserve= has {name} {quoted(amount)}; give a number, 0 or more")
        cost, tokens = given.get("cost"), given.get("tokens")
        return cls(
            None if cost is None else float(cost), None if tokens is None else math.ceil(tokens)
        )


def find_limit(limits: Mapping[str, Limit], name: object) -> Limit:
    if isinstance(name, str) and name in limits:
        return limits[name]
    guess = closest(str(name), limits)
    cure = f"did you mean {quoted(guess)}?" if guess else f"add [limits.{name}] to the settings"
    raise UsageError(f"there is no limit {quoted(name)}; {cure}")


class Account(Struct):
    """One measure of a session's or a tenant's budget, with the steps that are under way."""

    used: float = 0.0
    reserved: float = 0.0
    """By the steps that gave a reservation."""
    unknown: int = 0
    """How many steps gave none."""
    working: int = 0
    waiting: int = 0
    """How many steps wait for inner steps or sub-tasks."""
    estimate: float = 0.0
    """The most that one step has reported. It stands in for an unknown reservation."""

    def judge(
        self, limit: float, wanted: float | None, is_nested: bool = False
    ) -> Literal["go", "wait", "over"]:
        """An estimate can make steps take turns, but only real figures put a step over.

        A nested step does not wait for steps that may be waiting for it.
        """
        under_way = self.reserved + self.unknown * self.estimate
        total = self.used + under_way + (self.estimate if wanted is None else wanted)
        if self.used < limit and total <= limit * (1 + _ROUNDING):
            return "go"
        if self.working or (self.waiting and not is_nested):
            return "wait"
        known = self.used + self.reserved + (wanted or 0.0)
        return "go" if self.used < limit and known <= limit * (1 + _ROUNDING) else "over"

    def add(self, wanted: float | None, is_waiting: bool = False) -> None:
        self.waiting += is_waiting
        self.working += not is_waiting
        self.unknown += wanted is None
        self.reserved += wanted or 0.0


class Room(NamedTuple):
    """What a limit has left."""

    calls: float
    tokens: float


def fitting(queue: Sequence[tuple[T, int]], room: Room, limit: Limit) -> Iterator[T]:
    """The front of a queue of (item, tokens) that fits. Nothing overtakes a large item."""
    calls, tokens = room
    for item, wanted in queue:
        wanted = min(wanted, limit.tokens.count) if limit.tokens else 0
        if calls < 1 or tokens < max(wanted, 1):
            return
        calls, tokens = calls - 1, tokens - wanted
        yield item
