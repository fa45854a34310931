"""Who sends what to whom: a graph of agents and subjects, from the newest messages."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec

from fiamme.bus.ledger.transaction import Transaction
from fiamme.protocols.subjects import by_specificity, matches
from fiamme.protocols.text import printable

NEWEST = 5000
"""The graph reads this many finished messages, and as many unfinished ones."""
MOST_EDGES = 80
MOST_CYCLES = 10
MOST_CLIENTS = 4
MOST_ALIKE = 3
"""If more unhandled subjects than this share a first token, they are drawn as one node."""
LONGEST_SENT = 2000


class Node(msgspec.Struct, frozen=True, order=True):
    kind: Literal["client", "agent", "subject"]
    name: str


class Edge(msgspec.Struct, frozen=True):
    start: Node
    end: Node
    messages: int
    stopped: bool


class Traffic(msgspec.Struct, frozen=True):
    edges: list[Edge]
    messages: int
    since: float | None
    left_out: int
    """How many of the least busy edges were dropped to keep within MOST_EDGES."""


class _Flow(NamedTuple):
    source: str
    subject: str
    agent: str | None
    """None if no known agent handles the subject."""


def traffic(tx: Transaction, patterns: Mapping[str, Iterable[str]]) -> Traffic:
    """`patterns` are each agent's. A subject is drawn as the pattern that took it."""
    rows = tx.run("newest_finished", limit=NEWEST, longest=LONGEST_SENT)
    rows += tx.run("newest_unfinished", limit=NEWEST)
    flows = Counter(_Flow(*row[:3]) for row in rows)
    handlers = _Handlers(patterns, {flow.subject for flow in flows})
    for _, _, agent, _, sent in rows:
        for _, subject in msgspec.json.decode(sent or "[]"):
            if not handlers.any_for(subject):
                flows[_Flow(agent, subject, None)] += 1
    stopped = set(_stopped_flows(tx))
    flows.update(dict.fromkeys(stopped, 0))
    edges = _edges(flows, stopped, handlers)
    edges.sort(key=lambda edge: (not edge.stopped, -edge.messages))
    # Sort by name, so that the layout is stable while the counts change.
    shown = sorted(edges[:MOST_EDGES], key=lambda edge: (edge.start, edge.end))
    since = min((row[3] for row in rows), default=None)
    return Traffic(shown, len(rows), since, len(edges) - len(shown))


class _Handlers:
    def __init__(self, patterns: Mapping[str, Iterable[str]], handled: set[str]) -> None:
        self.patterns = {agent: by_specificity(each) for agent, each in patterns.items()}
        everyones = {pattern for each in self.patterns.values() for pattern in each}
        self._wildcards = [pattern for pattern in everyones if "*" in pattern or ">" in pattern]
        self._exact = handled | everyones
        self.any_for = cache(self._any_for)

    def _any_for(self, subject: str) -> bool:
        return subject in self._exact or any(matches(each, subject) for each in self._wildcards)

    def pattern_of(self, flow: _Flow) -> str | None:
        candidates = self.patterns.get(flow.agent or "", ())
        return next((each for each in candidates if matches(each, flow.subject)), None)


def _edges(flows: Counter[_Flow], stopped: set[_Flow], handlers: _Handlers) -> list[Edge]:
    senders, subjects = _senders(flows, handlers.patterns), _subjects(flows, handlers)
    by_recipient: dict[tuple[Node, Node], Counter[str | None]] = defaultdict(Counter)
    in_cycle = set()
    for flow, count in flows.items():
        path = [senders[flow.source], subjects[flow]]
        if flow.agent:
            path.append(Node("agent", flow.agent))
        for ends in pairwise(path):
            by_recipient[ends][flow.agent] += count
            if flow in stopped:
                in_cycle.add(ends)
    # A message that two agents received was still sent once.
    return [Edge(*ends, max(n.values()), ends in in_cycle) for ends, n in by_recipient.items()]


def _senders(flows: Counter[_Flow], known_agents: Iterable[str]) -> dict[str, Node]:
    agents = {*known_agents, *(flow.agent for flow in flows if flow.agent)}
    clients = {flow.source for flow in flows} - agents
    nodes = {name: Node("agent", name) for name in agents}
    for name in clients:
        nodes[name] = Node("client", printable(name) if len(clients) <= MOST_CLIENTS else "clients")
    return nodes


def _subjects(flows: Counter[_Flow], handlers: _Handlers) -> dict[_Flow, Node]:
    patterns = {flow: handlers.pattern_of(flow) for flow in flows}
    unclaimed = {flow.subject for flow, pattern in patterns.items() if not pattern}
    alike = Counter(subject.partition(".")[0] for subject in unclaimed)

    def folded(subject: str) -> str:
        first = subject.partition(".")[0]
        return f"{first}.>" if alike[first] > MOST_ALIKE else printable(subject)

    return {flow: Node("subject", patterns[flow] or folded(flow.subject)) for flow in flows}


def _stopped_flows(tx: Transaction) -> Iterator[_Flow]:
    """Read from the held sessions themselves, which may be older than the newest messages."""
    for session, evidence in tx.run("stopped_cycles", limit=MOST_CYCLES):
        cycle = msgspec.json.decode(evidence).get("cycle", "").split(" → ")
        steps = set(pairwise(cycle))
        for source, subject, agent in tx.run("flows_of_session", session=session, limit=200):
            if (source, agent) in steps:
                yield _Flow(source, subject, agent)
