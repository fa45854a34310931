"""Dedup rules: which stream, window and retention a subject gets."""

import re
from hashlib import sha256

from msgspec import Struct

from fiamme.protocols.subjects import matches, overlaps, specificity

DEFAULT_CLASS = "default"


class Rule(Struct, frozen=True, kw_only=True):
    """Times are in seconds, and a `dedup_window` of 0 is "off". The default rule has no pattern."""

    pattern: str | None = None
    dedup_window: float = 120.0
    retention: float = 7 * 86400.0

    @property
    def name(self) -> str:
        """The rule's class, which names its stream.

        It depends only on the pattern, so editing the window keeps the same stream.
        """
        if self.pattern is None:
            return DEFAULT_CLASS
        words = self.pattern.lower().replace("*", "any").replace(">", "all")
        readable = "-".join(re.findall("[a-z0-9]+", words))[:40].strip("-") or "rule"
        return f"{readable}-{sha256(self.pattern.encode()).hexdigest()[:8]}"


class Rules(Struct, frozen=True, kw_only=True):
    """`retired` rules were removed: they take no new messages, but are still consumed."""

    default: Rule = Rule()
    subjects: tuple[Rule, ...] = ()
    retired: tuple[Rule, ...] = ()

    def all(self) -> tuple[Rule, ...]:
        return (self.default, *self.subjects, *self.retired)

    def for_subject(self, subject: str) -> Rule:
        matching = [rule for rule in self.subjects if matches(rule.pattern or ">", subject)]
        return max(
            matching, key=lambda rule: specificity(rule.pattern or ">"), default=self.default
        )

    def holding(self, pattern: str) -> list[Rule]:
        """Return every rule whose stream may hold a message that matches `pattern`."""
        return [rule for rule in self.all() if overlaps(rule.pattern or ">", pattern)]
