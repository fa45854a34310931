"""What one message's vectors say about its distance from the objective."""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import SupportsFloat

from msgspec import Struct

Vector = Sequence[float]


class Reading(Struct, frozen=True):
    similarity: float


def read(message: Sequence[Vector], objective: Sequence[Vector], words: int) -> Reading:
    return Reading(max(dot(passage, aim) for passage in message for aim in objective))


def dot(a: Vector, b: Vector) -> float:
    return float(sum(map(mul, a, b)))


def unit(vector: Iterable[SupportsFloat]) -> list[float]:
    values = [float(value) for value in vector]
    length = math.hypot(*values)
    return [value / length for value in values] if length else values
