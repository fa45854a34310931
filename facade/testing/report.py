"""What crashing the handlers, or deploying over them, showed."""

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
        return _text(self._summary(), sections)

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _summary(self) -> str:
        if not self.crashes:
            return "No handler ran, so nothing was crashed; check the subject that you publish to"
        return (
            f"After {self.crashes} crash{'es' * (self.crashes != 1)}: {len(self.doubled)} doubled, "
            f"{len(self.in_doubt)} in doubt"
        ) + (f", {len(self.differences)} different" if self.differences else "")


@dataclass(frozen=True, kw_only=True, repr=False)
class DeployReport:
    """Each finding is a sentence, and the first boundary at which a deploy caused it."""

    deploys: int
    doubled: tuple[str, ...] = ()
    """Effects and watched functions that ran more often than under either version alone."""
    diverged: tuple[str, ...] = ()
    """Messages that would be held in a `diverged` incident."""
    differences: tuple[str, ...] = ()
    """Other incidents, unfinished work, and outcomes that neither version has alone."""
    repeated: tuple[str, ...] = ()
    """Steps that the new version ran again, and so paid for again."""

    @property
    def clean(self) -> bool:
        """A run in which nothing was deployed shows nothing, so it is not clean."""
        return bool(self.deploys) and not (self.doubled or self.diverged or self.differences)

    def __bool__(self) -> bool:
        return self.clean

    def assert_clean(self) -> None:
        __tracebackhide__ = True
        if not self.clean:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        sections = {
            "Would have doubled": self.doubled,
            "Would be held, until a person decides": self.diverged,
            "Not as under either version alone": self.differences,
            "Would be paid for again": self.repeated,
        }
        return _text(self._summary(), sections)

    def __repr__(self) -> str:
        return f"<{self._summary()}>"

    def _summary(self) -> str:
        if not self.deploys:
            return "No handler ran, so nothing was deployed; check the subject that you publish to"
        return (
            f"After {self.deploys} deploy{'s' * (self.deploys != 1)}: {len(self.doubled)} doubled, "
            f"{len(self.diverged)} diverged, {len(self.differences)} different"
        )


def _text(summary: str, sections: dict[str, tuple[str, ...]]) -> str:
    lines = [summary]
    for title, findings in sections.items():
        if findings:
            lines += ["", f"{title}:"]
            lines += ["  - " + finding.replace("\n", "\n      ") for finding in findings]
    return "\n".join(lines)
