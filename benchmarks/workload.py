"""What every contender is asked to do."""

import random
from collections.abc import Awaitable, Callable

import msgspec

# Peers use the stream and subjects that Fiamme does.
STREAM = "fiamme_default"
PREFIX = "fiamme.default."
TASKS, OUTPUTS = "tasks", "outputs"
BATCH = 256

SLOTS, STEP_SECONDS = 16, 0.2
"""An agent runs this many handlers at once, each with one step of this length."""
QUICK_STEPS = 20

Ready = Callable[[], Awaitable[None]]
"""A contender awaits this once it is connected and has its tables. The clock starts then."""


class Task(msgspec.Struct):
    number: int
    text: str


class Job(msgspec.Struct, kw_only=True):
    contender: str
    """`module.function` in `contenders`."""
    url: str
    ledger: str
    count: int
    concurrency: int | None = None
    rules: dict = {}
    collector: str | None = None


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Task).decode


def task(number: int, size: int = 256) -> Task:
    """A task whose JSON is `size` bytes long."""
    room = size - len(encode(Task(number, "")))
    sentence = "Summarise this report for the morning. "
    return Task(number, (sentence * (room // len(sentence) + 1))[:room])


def next_hop(previous: Task) -> Task:
    """Each hop of a chain says something new, or the loop-breaker would rightly stop it."""
    letters = random.Random(previous.number).choices("etaoinshrdlucm   ", k=len(previous.text))
    return Task(previous.number + 1, "".join(letters))
