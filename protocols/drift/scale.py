"""Put any embedder's similarities on one scale, where unrelated texts score about 0.

Some models give every pair of texts a cosine of 0.7 or more, because all their vectors share one
large component. The mean vector of some unrelated sentences estimates that component.
"""

from collections.abc import Sequence

from .measurement import Vector, blend, dot, unit

UNRELATED_TEXTS = (
    "The ferry leaves the harbour at dawn.",
    "Knead the dough until it is smooth.",
    "Interest rates rose by half a point.",
    "Why does the compiler reject this loop?",
    "She scored twice in the second half.",
    "Take one tablet after each meal.",
    "The treaty was signed in 1648.",
    "Moss grows on the north side of trees.",
    "Please send the invoice by Friday.",
    "A violin has four strings.",
    "The tenant must give notice in writing.",
    "Neutron stars spin very fast.",
    "My daughter starts school next week.",
    "Tighten the bolts on the rear wheel.",
    "This jacket also comes in blue.",
    "Heavy snow is expected overnight.",
    "Every prime above two is odd.",
    "The senator lost the election.",
    "Owls hunt mice in the dark.",
    "I forgot my password again.",
    "The novel's ending made him cry.",
    "Concrete takes a month to cure.",
    "Monks pray before sunrise.",
    "French nouns have a gender.",
)

_SHARED_FROM, _IDENTICAL = 0.15, 0.999


def common_part(unrelated: Sequence[Vector]) -> Vector | None:
    """Return the component that the vectors of `UNRELATED_TEXTS` share, or None if it is small."""
    count = len(unrelated)
    mean = [sum(column) / count for column in zip(*unrelated, strict=True)]
    usual_cosine = (count * dot(mean, mean) - 1) / (count - 1)
    return mean if _SHARED_FROM < usual_cosine < _IDENTICAL else None


def direction(passages: Sequence[Vector], common: Vector | None) -> Vector:
    """One unit vector for a text, from those of its passages."""
    if common is None:
        return blend(passages)
    return blend(unit(a - b for a, b in zip(passage, common, strict=True)) for passage in passages)
