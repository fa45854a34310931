"""The findings of `fiamme doctor`."""

from typing import Literal

from msgspec import Struct

from fiamme.protocols.calendar.durations import format_duration

Level = Literal["ok", "warning", "problem"]

NOTABLE_SKEW, HARMFUL_SKEW = 1.0, 30.0


class Finding(Struct, frozen=True):
    check: str
    level: Level
    """A problem loses or stops work now. A warning may be intended."""
    text: str
    cure: str = ""


def from_sentence(check: str, level: Level, sentence: object) -> Finding:
    """Split one of Fiamme's errors or warnings, which all have the form "cause; cure"."""
    cause, _, cure = str(sentence).partition("; ")
    return Finding(check, level, cause, cure or "fix that, and run `fiamme doctor` again")


def skew(whose: str, theirs: float, before: float, after: float) -> Finding:
    """`theirs` was read between `before` and `after`, so latency does not count as skew."""
    seconds = max(before - theirs, theirs - after, 0.0)
    if seconds < NOTABLE_SKEW:
        return Finding("clock", "ok", f"this host's clock agrees with {whose}'s")
    return Finding(
        "clock",
        "problem" if seconds >= HARMFUL_SKEW else "warning",
        f"this host's clock is {format_duration(round(seconds))} "
        f"{'behind' if theirs > after else 'ahead of'} {whose}'s",
        "run NTP on both: periods, delays and the inbox's retention depend on these clocks",
    )
