"""Which consumers an agent needs for a pattern, under the rules in force."""

from typing import NamedTuple

from fiamme.protocols.settings.rules import PlainRule, Rule, Rules
from fiamme.protocols.subjects import intersection, overlaps

from .names import Names
from .registry import AgentRecord


class Binding(NamedTuple):
    """One consumer, on a rule's stream or on a stream of plain subjects."""

    stream: str
    consumer: str
    filter: str
    since: float | None
    """Where the consumer starts when it is created. None is the start of the stream."""
    rule: Rule
    """For plain subjects this is only a typical rule: each subject has its own."""
    plain: PlainRule | None = None
    description: str | None = None
    v2: bool = False


def bindings(names: Names, rules: Rules, agent: AgentRecord, pattern: str) -> list[Binding]:
    found = [
        Binding(
            names.stream(rule.name),
            names.consumer(agent.name, pattern, v2=v2),
            names.subject(rule.name, pattern, v2=v2),
            agent.since,
            rule,
            v2=v2,
        )
        for rule in rules.holding(pattern)
        for v2 in rules.variants()
    ]
    for plain in rules.plain:
        if overlaps(plain.pattern, pattern):
            filter = intersection(plain.pattern, pattern)
            rule = rules.for_subject(filter)
            consumer = names.consumer(agent.name, f"{plain.pattern} {pattern}")
            found.append(
                Binding(
                    plain.stream or names.plain_stream,
                    f"{names.namespace}_{consumer}",
                    filter,
                    _start(agent, pattern, plain, rule),
                    rule,
                    plain,
                    names.owner(plain.pattern),
                )
            )
    return found


def _start(agent: AgentRecord, pattern: str, plain: PlainRule, rule: Rule) -> float | None:
    if plain.stream is None:
        start = max(plain.since, agent.since or 0.0)
    else:
        start = 0.0 if agent.history else max(plain.since, agent.launched)
    # The stream may hold messages that the inbox has forgotten. A new pattern leaves those alone.
    return max(start, dict(agent.added).get(pattern, 0.0) - rule.retention) or None
