"""The loop detector's cost, and its quality on labelled conversations.

    python benchmarks/loops.py [FILE.jsonl]

FILE has the format that `fiamme scan` reads, with `label`, `onset` and `system`.
"""

import json
import random
import sys
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median
from unittest.mock import patch

from fiamme.cli.input.conversations import Conversation, read_conversations
from fiamme.protocols.loops import novelty
from fiamme.protocols.loops.cycles import examine
from fiamme.protocols.loops.limits import LoopLimits
from fiamme.protocols.loops.replay import SCORE_HEADING, Score, replay
from fiamme.protocols.loops.sketch import READ_BYTES
from fiamme.protocols.loops.trail import Trail

# What cross-validation may choose from: patience, and the three weights that matter most.
GRID = {
    "patience": (5, 6, 7),
    "ECHO": (1.8, 2.2, 2.6),
    "REPEAT_AGAIN": (2.0, 4.0),
    "NEW_VALUE": (-0.25, -0.5, -1.0),
}
FALSE_STOPS_ALLOWED = 0.02

Verdicts = list[tuple[Conversation, int | None]]


def judge(conversations: list[Conversation], limits: LoopLimits) -> Verdicts:
    stops = ((each, replay(each.turns(), limits)) for each in conversations)
    return [(each, stop.index if stop else None) for each, stop in stops]


def score(verdicts: Verdicts) -> Score:
    total = Score()
    for conversation, index in verdicts:
        total.add(index, conversation.onset)
    return total


def report(title: str, verdicts: Verdicts) -> None:
    by_system: defaultdict[str, Verdicts] = defaultdict(list)
    for verdict in verdicts:
        by_system[str(verdict[0].system)].append(verdict)
    print(f"\n{title}\n{SCORE_HEADING}")
    for system, own in sorted(by_system.items()):
        print(score(own).row(system))
    print(score(verdicts).row("all"))


def leave_one_system_out(conversations: list[Conversation]) -> Verdicts:
    """Judge each system with the point of the grid that does best on the others."""
    candidates = []
    for point in product(*GRID.values()):
        weights = dict(zip(GRID, point, strict=True))
        limits = LoopLimits(patience=weights.pop("patience"))
        with patch.multiple(novelty, **weights):
            candidates.append(judge(conversations, limits))

    def merit(verdicts: Verdicts, without: str) -> tuple[bool, int, int]:
        rest = score([verdict for verdict in verdicts if str(verdict[0].system) != without])
        allowed = rest.false_stops <= FALSE_STOPS_ALLOWED * rest.healthy
        return allowed, len(rest.delays), -rest.false_stops

    held_out: Verdicts = []
    for system in sorted({str(each.system) for each in conversations}):
        best = max(candidates, key=lambda verdicts: merit(verdicts, system))
        held_out += [verdict for verdict in best if str(verdict[0].system) == system]
    return held_out


def cost(bodies: list[bytes], agents: int = 2) -> float:
    """The median microseconds for a message, as `agents` pass these round."""
    trail, limits, times = Trail(), LoopLimits(), []
    for hop, body in enumerate(bodies):
        agent = f"agent-{hop % agents}"
        start = time.perf_counter()
        trail = examine(trail, agent, "work", body, limits).trail
        times.append(time.perf_counter() - start)
    return median(times) * 1e6


def report_cost() -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(2000)]

    def prose(size: int) -> bytes:
        text = ". ".join(" ".join(rng.choices(words, k=12)) for _ in range(size // 40))
        return json.dumps({"text": text[: size - 12]}).encode()

    megabyte = prose(1 << 20)
    rows = json.dumps([{"id": f"{rng.getrandbits(64):x}", "n": n} for n in range(30_000)])
    cases = {
        "no re-entry": cost([megabyte] * 2000, agents=100),
        "256 bytes": cost([prose(256) for _ in range(500)]),
        f"{READ_BYTES:,} bytes, the most that is read": cost(
            [prose(READ_BYTES) for _ in range(50)]
        ),
        "1 MB of text": cost([megabyte] * 50),
        "1 MB of rows with ids": cost([rows.encode()[: 1 << 20]] * 50),
    }
    for name, microseconds in cases.items():
        print(f"{name:<40}{microseconds:>8.1f} µs")


if __name__ == "__main__":
    report_cost()
    if len(sys.argv) > 1:
        labelled = [each for each in read_conversations(Path(sys.argv[1])) if each.label]
        report("Default settings", judge(labelled, LoopLimits()))
        report("Tuned on the other systems", leave_one_system_out(labelled))
