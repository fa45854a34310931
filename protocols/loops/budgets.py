"""A session's limits: hops, messages, amplification, age, tokens and cost."""

from msgspec import Struct

from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.lifecycle import IncidentKind

from .limits import LoopLimits


class Usage(Struct):
    """What a session has used since it started or was last resumed."""

    messages: int = 0
    reentries: int = 0
    """Handlings that re-entered a handler by a new route and published, less the depth."""
    tokens: int = 0
    cost: float = 0.0


class Breach(Struct, frozen=True):
    kind: IncidentKind
    rule: str
    reason: str
    setting: str
    repeats: int = 0


def check_chain(limits: LoopLimits, usage: Usage, hops: int, reentry: bool) -> Breach | None:
    """Asked before each message."""
    if reentry and usage.reentries >= limits.max_reentries:
        reason = f"messages multiply: {usage.reentries} re-entries that published, beyond its depth"
        return Breach("loop", "max_reentries", reason, f"max_reentries = {usage.reentries * 10}")
    if hops >= limits.max_hops:
        return _over("max_hops", f"the chain is {hops} hops long", limits.max_hops * 2)
    if usage.messages >= limits.max_messages:
        reason = f"the session has had {usage.messages} messages"
        return _over("max_messages", reason, limits.max_messages * 2)
    return None


def check_spending(limits: LoopLimits, usage: Usage, age: float) -> Breach | None:
    """Asked before each message, and before each new step, effect or call."""
    if limits.max_age is not None and age > limits.max_age:
        reason = f"the session is older than {format_duration(limits.max_age)}"
        return _over("max_age", reason, f'"{format_duration(round(age * 2) + 1)}"')
    if limits.max_tokens is not None and usage.tokens >= limits.max_tokens:
        return _over("max_tokens", f"the session has spent {usage.tokens} tokens", usage.tokens * 2)
    if limits.max_cost is not None and usage.cost >= limits.max_cost:
        return _over("max_cost", f"the session has cost {usage.cost:g}", f"{usage.cost * 2:g}")
    return None


def over_with_reservation(
    rule: str, limit: float, used: float, wanted: float | None, reserved: float
) -> Breach:
    """For a step that does not fit `max_cost` or `max_tokens`."""
    reason = f"cost {used:g}" if rule == "max_cost" else f"spent {used:.0f} tokens"
    if wanted and used < limit:
        reason += f" of {limit:.10g}, {reservations(wanted, reserved)}"
    allowed = (used + reserved + (wanted or 0)) * 2
    return _over(rule, f"the session has {reason}", f"{allowed:.10g}")


def reservations(wanted: float, reserved: float) -> str:
    outer = f"steps that wait for others reserve {reserved:.10g}, " if reserved else ""
    return f"{outer}and a step reserves {wanted:.10g} more"


def _over(rule: str, reason: str, allowed: object) -> Breach:
    return Breach("budget", rule, f"{reason} ({rule})", f"{rule} = {allowed}")
