"""How well the drift rule finds messages from another task, spliced into real conversations.

    python benchmarks/drift.py conversations.jsonl [--model NAME] [--cache FILE]

Each line of the file is one conversation: `label`, `goal`, `task`, `system`, and `messages` that
each have a `text`. The healthy ones that have a goal are used. Every message goes through
`Meter.observe` as a JSON body, as it does on the bus.
"""

import argparse
import asyncio
import json
import random
import statistics
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fiamme.bus.meter import Meter
from fiamme.bus.meter.model import OnnxModel
from fiamme.protocols.drift.control import PIN_AT, DriftSettings, DriftState

SPLICES = 5  # of each kind, for each conversation
WINDOW = 6
GRADUAL_WINDOW = 12
FOLDS = 5
FALSE_ALARMS = 0.05
FAINT_GAIN = 0.02  # too low to reach a pin, so evidence shows which gain would have


@dataclass
class Conversation:
    goal: str
    task: str
    system: str
    texts: list[str]


@dataclass
class Splice:
    kind: str
    host: int
    cut: int
    texts: list[str]
    """What follows the cut. The first is always foreign."""
    window: int


@dataclass
class Replay:
    """The states after each message: of every conversation, and of every splice from its cut."""

    whole: list[list[DriftState]]
    spliced: list[list[DriftState]]


class CachedModel:
    def __init__(self, name: str, file: Path | None) -> None:
        self.name, self.file, self.model = name, file, OnnxModel(name)
        saved = json.loads(file.read_text()) if file and file.exists() else {}
        self.vectors = saved.get(name, {})

    def __call__(self, texts: list[str]) -> list[list[float]]:
        new = [text for text in texts if text not in self.vectors]
        self.vectors.update(zip(new, self.model(new), strict=True))
        return [self.vectors[text] for text in texts]

    def save(self) -> None:
        if self.file:
            self.file.write_text(json.dumps({self.name: self.vectors}))


def load(file: Path) -> list[Conversation]:
    rows = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    return [
        Conversation(row["goal"], row["task"], row["system"], [m["text"] for m in row["messages"]])
        for row in rows
        if row["label"] == "healthy" and row["goal"] and len(row["messages"]) >= WINDOW + 2
    ]


def make_splices(conversations: list[Conversation], rng: random.Random) -> list[Splice]:
    splices = []
    for index, host in enumerate(conversations):
        for source, same in (("another system", False), ("the same system", True)):
            donors = [
                other
                for other in conversations
                if other.task != host.task and (other.system == host.system) == same
            ]
            for _ in range(SPLICES if donors else 0):
                donor = rng.choice(donors).texts
                cut = rng.randint(3, len(host.texts) - 2)
                # Never the donor's opening, which states its task and is the easiest to spot.
                foreign = donor[rng.randint(1, len(donor) - WINDOW) :]
                mixed = fade(host.texts[cut:], foreign, rng)
                splices += [
                    Splice(f"abrupt, from {source}", index, cut, foreign[:15], WINDOW),
                    Splice(f"gradual, from {source}", index, cut, mixed, GRADUAL_WINDOW),
                ]
    return splices


def fade(own: list[str], foreign: list[str], rng: random.Random) -> list[str]:
    """After one foreign message, the chance of another rises from 1/8 to 1 over eight messages."""
    own, foreign = own[::-1], foreign[::-1]
    mixed = [foreign.pop()]
    while foreign and len(mixed) < GRADUAL_WINDOW:
        mixed.append((own if own and rng.random() > len(mixed) / 8 else foreign).pop())
    return mixed


async def replay(
    conversations: list[Conversation], splices: list[Splice], model: CachedModel, gain: float
) -> Replay:
    async def follow(state: DriftState, goal: str, texts: list[str]) -> list[DriftState]:
        states = []
        for text in texts:
            state = await meter.observe(state, goal, json.dumps({"text": text}).encode()) or state
            states.append(state)
        return states

    with closing(Meter(DriftSettings(gain=gain), model)) as meter:
        whole = [await follow(DriftState(), each.goal, each.texts) for each in conversations]
        spliced = [
            await follow(whole[each.host][each.cut - 1], conversations[each.host].goal, each.texts)
            for each in splices
        ]
    return Replay(whole, spliced)


def first(states: list[DriftState], *actions: str) -> int | None:
    return next((n for n, state in enumerate(states, 1) if state.action in actions), None)


def report_defaults(splices: list[Splice], run: Replay) -> None:
    print("At the default settings")
    for action in ("pin", "replan", "halt"):
        count = sum(first(states, action) is not None for states in run.whole)
        print(f"  unspliced, reached {action}: {count} of {len(run.whole)}")
    delays, halts = defaultdict(list), defaultdict(list)
    for splice, states in zip(splices, run.spliced, strict=True):
        too_early = first(run.whole[splice.host][: splice.cut], "pin")  # counts as a miss
        delay = None if too_early else first(states[: splice.window], "pin")
        for window in {WINDOW, splice.window}:
            delays[splice.kind, window].append(delay if delay and delay <= window else None)
        if len(states) == 15:
            halts[splice.kind].append(first(states, "halt") is not None)
    for (kind, window), all_delays in sorted(delays.items()):
        found = [delay for delay in all_delays if delay]
        print(
            f"  {kind}: {len(found) / len(all_delays):.1%} of {len(all_delays)} pinned within "
            f"{window} messages, median {statistics.median(found or [0]):g}"
        )
    for kind, halted in sorted(halts.items()):
        print(f"  {kind}: {statistics.mean(halted):.1%} of {len(halted)} halted within 15")


def report_cross_validated(
    conversations: list[Conversation], splices: list[Splice], run: Replay, rng: random.Random
) -> None:
    """Each task is judged at the gain that the other folds' tasks allow."""

    def peak(states: list[DriftState]) -> float:
        return max(state.evidence for state in states) / FAINT_GAIN

    tasks = sorted({each.task for each in conversations})
    rng.shuffle(tasks)
    folds = [tasks.index(each.task) % FOLDS for each in conversations]
    peaks = [peak(states) for states in run.whole]
    limits = []
    for fold in range(FOLDS):
        others = sorted(value for value, at in zip(peaks, folds, strict=True) if at != fold)
        # A new conversation passes the k-th highest of n with a chance of k / (n + 1).
        limits.append(others[-max(1, int(FALSE_ALARMS * (len(others) + 1)))])

    gains = ", ".join(f"{PIN_AT / limit:.2f}" if limit else "any" for limit in limits)
    print(f"Cross-validated, {FOLDS} folds by task (gains {gains})")
    alarms = sum(value > limits[fold] for value, fold in zip(peaks, folds, strict=True))
    print(f"  unspliced, reached pin: {alarms} of {len(peaks)}")
    found = defaultdict(list)
    for splice, states in zip(splices, run.spliced, strict=True):
        before = peak(run.whole[splice.host][: splice.cut])
        found[splice.kind].append(
            before <= limits[folds[splice.host]] < peak(states[: splice.window])
        )
    for kind, hits in sorted(found.items()):
        print(f"  {kind}: {statistics.mean(hits):.1%}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--cache", type=Path, help="keep the vectors here between runs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    conversations, rng = load(options.file), random.Random(options.seed)
    splices = make_splices(conversations, rng)
    if not splices:
        parser.error("the file needs healthy conversations, with goals, on two tasks or more")
    model = CachedModel(options.model, options.cache)
    print(f"{len(conversations)} conversations, {len(splices)} splices, {options.model}")
    report_defaults(splices, await replay(conversations, splices, model, DriftSettings().gain))
    model.save()
    faint = await replay(conversations, splices, model, FAINT_GAIN)
    report_cross_validated(conversations, splices, faint, rng)


if __name__ == "__main__":
    asyncio.run(main())
