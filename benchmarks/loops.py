"""The loop detector's cost, and its quality on labelled conversations.

    python benchmarks/loops.py [FILE.jsonl ...]

The files have the format that `fiamme scan` reads, with `label`, `onset` and `system`.
"""

import json
import random
import sys
import time
from collections import defaultdict
from itertools import product
from math import inf
from pathlib import Path
from statistics import median
from unittest.mock import patch

from fiamme.cli.actions.replay import ScanResult, Scorecard, replay
from fiamme.cli.actions.scan_report import holds_table, warnings_table
from fiamme.cli.input.conversations import Conversation, read_conversations
from fiamme.cli.render.terminal import say
from fiamme.protocols.loops import detector
from fiamme.protocols.loops.content import READ_BYTES
from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.trail import Trail

# What cross-validation may choose from: the score at which each of the three rules holds.
GRID = ((5.5, 7.5, 9.5), (8.0, 10.0, 12.0, 14.0), (6.0, 7.0, 8.0, 10.0))
FALSE_HOLDS_ALLOWED = 0.005
"""Half of what a user should see, which leaves a margin for the system that is left out."""

Results = list[tuple[Conversation, ScanResult]]


def judge(conversations: list[Conversation]) -> Results:
    return [(each, replay(each.turns, LoopLimits())) for each in conversations]


def tally(results: Results) -> Scorecard:
    total = Scorecard()
    for conversation, result in results:
        total.add(conversation, result)
    return total


def by_system(results: Results) -> list[tuple[str, Scorecard]]:
    systems: defaultdict[str, Scorecard] = defaultdict(Scorecard)
    for conversation, result in results:
        systems[conversation.system].add(conversation, result)
    return [*sorted(systems.items()), ("all", tally(results))]


def stops_of_one_rule(conversations: list[Conversation], rule: int, limit: float) -> list[float]:
    limits = tuple(limit if each == rule else inf for each in range(len(GRID)))
    with patch.object(detector, "HOLD_AT", limits):
        stops = [result.stopped_at for _, result in judge(conversations)]
    return [inf if stop is None else stop for stop in stops]


def leave_one_system_out(conversations: list[Conversation]) -> Results:
    """Judge each system with the point of the grid that does best on the others."""
    # The rules keep separate scores, so a point of the grid stops where its first rule does.
    rules = [
        [(limit, stops_of_one_rule(conversations, rule, limit)) for limit in limits]
        for rule, limits in enumerate(GRID)
    ]
    candidates: dict[tuple[float, ...], Results] = {}
    for point in product(*rules):
        limits, stops = zip(*point, strict=True)
        firsts = [ScanResult(None if at == inf else int(at)) for at in map(min, *stops)]
        candidates[limits] = list(zip(conversations, firsts, strict=True))

    def merit(limits: tuple[float, ...], without: str) -> tuple[float, ...]:
        rest = tally([each for each in candidates[limits] if each[0].system != without])
        excess = max(0.0, rest.false_holds - FALSE_HOLDS_ALLOWED * rest.healthy)
        return -excess, rest.lasting_held, -rest.false_holds, len(rest.hold_delays), sum(limits)

    held_out: Results = []
    for system in sorted({each.system for each in conversations}):
        best = max(candidates, key=lambda limits: merit(limits, system))
        say(f"without {system}: hold at {best}")
        held_out += [each for each in candidates[best] if each[0].system == system]
    return held_out


def cost(bodies: list[bytes], agents: int = 2) -> float:
    """The median microseconds of CPU for a message, as `agents` pass these round."""
    trail, limits, times = Trail(), LoopLimits(), []
    for hop, body in enumerate(bodies):
        agent = f"agent-{hop % agents}"
        start = time.process_time()
        trail = examine(trail, agent, "work", body, limits).trail
        times.append(time.process_time() - start)
    return median(times) * 1e6


def report_cost() -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(2000)]

    def prose(size: int) -> bytes:
        text = ". ".join(" ".join(rng.choices(words, k=12)) for _ in range(size // 40))
        return json.dumps({"text": text[: size - 12]}).encode()

    def rows(size: int) -> bytes:
        listed = [{"id": f"{rng.getrandbits(64):x}", "n": n} for n in range(size // 30)]
        return json.dumps(listed).encode()[:size]

    megabyte = prose(1 << 20)
    cases = {
        "no re-entry": cost([megabyte] * 2000, agents=100),
        "256 bytes": cost([prose(256) for _ in range(500)]),
        f"{READ_BYTES:,} bytes of text": cost([prose(READ_BYTES) for _ in range(50)]),
        f"{READ_BYTES:,} bytes of rows with ids": cost([rows(READ_BYTES) for _ in range(50)]),
        "1 MB of text": cost([megabyte] * 50),
        "1 MB of rows with ids": cost([rows(1 << 20)] * 50),
    }
    for name, microseconds in cases.items():
        say(f"{name:<40}{microseconds:>8.1f} µs")


if __name__ == "__main__":
    report_cost()
    files = map(Path, sys.argv[1:])
    if labelled := [each for file in files for each in read_conversations(file) if each.label]:
        systems = by_system(judge(labelled))
        say("", "Default settings", *holds_table(systems), "", *warnings_table(systems))
        say("", "Tuned on the other systems")
        say(*holds_table(by_system(leave_one_system_out(labelled))))
