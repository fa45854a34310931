"""What `fiamme doctor` says."""

from typing import Literal

from msgspec import Struct

from fiamme.protocols.calendar.durations import format_duration

Level = Literal["ok", "warning", "problem"]

NOTABLE_SKEW, HARMFUL_SKEW = 1.0, 30.0


class Finding(Struct, frozen=True):
    check: str
    level: Level
    """A problem loses or stops work now. A warning may be what was meant."""
    text: str
    cure: str = ""


def from_sentence(check: str, level: Level, sentence: object) -> Finding:
    """Our errors and warnings read "cause; cure"."""
    cause, _, cure = str(sentence).partition("; ")
    return Finding(check, level, cause, cure or "mend that, and run `fiamme doctor` again")


def skew(whose: str, theirs: float, before: float, after: float) -> Finding:
    """`theirs` was read between `before` and `after`, so a slow answer is not taken for skew."""
    seconds = max(before - theirs, theirs - after, 0.0)
    if seconds < NOTABLE_SKEW:
        return Finding("clock", "ok", f"this host's clock agrees with {whose}'s")
    return Finding(
        "clock",
        "problem" if seconds >= HARMFUL_SKEW else "warning",
        f"this host's clock is {format_duration(round(seconds))} "
        f"{'behind' if theirs > after else 'ahead of'} {whose}'s",
        "run NTP on both: periods, delays and the inbox's memory go by these clocks",
    )
