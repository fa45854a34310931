"""What crashing the handlers showed."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, repr=False)
class CrashReport:
    """Each finding is a sentence. `assert_clean()` fails with all of them."""

    crashes: int
    doubled: tuple[str, ...] = ()
    """Outside writes that were made more than once for one message."""
    in_doubt: tuple[str, ...] = ()
    """Effects that a person would have had to resolve. The kit resolved them by what happened."""
    differences: tuple[str, ...] = ()
    """From `crash_test`: how the outcome differed from that of a run with no crashes."""
    repeated: tuple[str, ...] = ()
    """Other code that ran again. That is harmless, unless it writes to the outside world."""

    @property
    def clean(self) -> bool:
        """A run in which nothing was crashed shows nothing, so it is not clean."""
        return bool(self.crashes) and not (self.doubled or self.in_doubt or self.differences)

    def __bool__(self) -> bool:
        return self.clean

    def assert_clean(self, *, allow_doubt: bool = False) -> None:
        """With `allow_doubt`, an effect may wait for a person, as long as nothing doubles."""
        __tracebackhide__ = True
        faults = self.doubled or self.differences or (self.in_doubt and not allow_doubt)
        if faults or not self.crashes:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        sections = {
            "Would have doubled (move it into ctx.effect, or ctx.step if it only reads)": (
                self.doubled
            ),
            "In doubt, until a person says (give it check= or idempotent=True)": self.in_doubt,
            "Not as in a run with no crashes": self.differences,
            "Also ran again (harmless, unless it writes to the outside world)": self.repeated,
        }
        lines = [self._summary()]
        for title, findings in sections.items():
            if findings:
                lines += ["", f"{title}:"]
                lines += ["  - " + finding.replace("\n", "\n      ") for finding in findings]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _summary(self) -> str:
        if not self.crashes:
            return "No handler ran, so nothing was crashed; check the subject that you publish to"
        return (
            f"After {self.crashes} crash{'es' * (self.crashes != 1)}: {len(self.doubled)} doubled, "
            f"{len(self.in_doubt)} in doubt"
        ) + (f", {len(self.differences)} different" if self.differences else "")
