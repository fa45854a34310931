"""Measure how close a message's vector is to the objective.

An objective is a sentence or two, and work that is on task soon mentions other things. So a message
is also compared with a sketch, which is a decaying sum of earlier messages' vectors. Only messages
near the objective itself are added, so a series of small steps cannot move the sketch off topic.
"""

import base64
import math
import random
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import mul
from typing import SupportsFloat

from msgspec import Struct

Vector = Sequence[float]

SKETCH_SIZE = 384
_SKETCH_MAX_LENGTH = 3.0  # the objective's vector has length 1
_SKETCH_DECAY = 0.97
_ADMIT_FROM, _ADMIT_FULLY = 0.2, 0.45
_FULL_WEIGHT_WORDS = 4


class Measurement(Struct, frozen=True):
    closeness: float
    """A cosine: about 0 for an unrelated message, 1 for the objective's own words."""
    weight: float = 1.0
    """Below 1 for a message of very few words."""
    sketch: str = ""
    """The sketch after this message was added."""


def measure(message: Vector, objectives: Sequence[Vector], words: int, sketch: str) -> Measurement:
    """Compare a message with the nearest objective and the sketch. Vectors have length 1."""
    direct, objective = max(
        ((dot(message, objective), objective) for objective in objectives), key=lambda pair: pair[0]
    )
    message, objective = _project(message), _project(objective)
    earlier = _unpack(sketch, len(message))
    in_context = dot(message, blend([objective, earlier]))

    weight = min(1.0, words / _FULL_WEIGHT_WORDS)
    share = weight * min(1.0, max(0.0, (direct - _ADMIT_FROM) / (_ADMIT_FULLY - _ADMIT_FROM)))
    updated = [_SKETCH_DECAY * old + share * new for old, new in zip(earlier, message, strict=True)]
    return Measurement(max(direct, in_context), weight, _pack(updated))


def dot(a: Vector, b: Vector) -> float:
    if len(a) != len(b):
        raise ValueError(f"vectors of {len(a)} and {len(b)} numbers cannot be compared")
    return float(sum(map(mul, a, b)))


def unit(vector: Iterable[SupportsFloat]) -> list[float]:
    values = [float(value) for value in vector]
    length = math.hypot(*values)
    return [value / length for value in values] if length else values


def blend(vectors: Iterable[Vector]) -> list[float]:
    return unit(map(sum, zip(*vectors, strict=True)))


def _project(vector: Vector) -> Vector:
    """A random projection to the sketch's size, which keeps angles roughly as they were."""
    if len(vector) <= SKETCH_SIZE:
        return vector
    signed = list(map(mul, vector, _signs(len(vector))))
    return unit(sum(signed[start::SKETCH_SIZE]) for start in range(SKETCH_SIZE))


@lru_cache(maxsize=4)
def _signs(count: int) -> list[int]:
    draw = random.Random(0).random  # the same in every process and Python version
    return [1 if draw() < 0.5 else -1 for _ in range(count)]


def _pack(vector: Vector) -> str:
    """Base64 of signed bytes: the vector's length, then its direction."""
    length = round(127 * min(1.0, math.hypot(*vector) / _SKETCH_MAX_LENGTH))
    if not length:
        return ""
    scale = 127 / max(map(abs, vector))
    packed = array("b", [length, *(round(value * scale) for value in vector)])
    return base64.b64encode(packed).decode()


def _unpack(sketch: str, size: int) -> list[float]:
    """A sketch that is garbled, or of another size, counts as none."""
    try:
        packed = array("b", base64.b64decode(sketch))
    except (ValueError, TypeError):
        return [0.0] * size
    if len(packed) != size + 1:
        return [0.0] * size
    length = _SKETCH_MAX_LENGTH * packed[0] / 127
    return [length * value for value in unit(packed[1:])]
