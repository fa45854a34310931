"""The rules for subjects: which stream, window and retention each gets, and which are plain."""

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


class PlainRule(Struct, frozen=True, kw_only=True):
    """Subjects that agents also hear, and publish, with no prefix.

    The settings give `pattern` and `stream`. The rest is filled in when the rule is put in force.
    """

    pattern: str
    stream: str | None = None
    """The user's stream. With None, Fiamme keeps these subjects in a stream of its own."""
    acknowledged: tuple[str, ...] = ()
    """The subjects on which the user's stream acknowledges a publish."""
    work_queue: bool = False
    since: float = 0.0
    until: float | None = None
    """When the rule was turned off, by the broker's clock. Earlier messages are still consumed."""

    @property
    def key(self) -> tuple[str, str | None]:
        return self.pattern, self.stream

    def acknowledges(self, subject: str) -> bool:
        return any(matches(pattern, subject) for pattern in self.acknowledged)


class Rules(Struct, frozen=True, kw_only=True):
    """`retired` rules were removed: they take no new messages, but are still consumed."""

    default: Rule = Rule()
    subjects: tuple[Rule, ...] = ()
    retired: tuple[Rule, ...] = ()
    plain: tuple[PlainRule, ...] = ()
    v2: bool = False
    """Streams also have v2 subjects. A `[tenants]` table, or the first use, turns this on."""

    def variants(self) -> tuple[bool, ...]:
        """The values of `v2` for which each stream has subjects."""
        return (False, True) if self.v2 else (False,)

    def all(self) -> tuple[Rule, ...]:
        return (self.default, *self.subjects, *self.retired)

    def for_subject(self, subject: str) -> Rule:
        matching = [rule for rule in self.subjects if matches(rule.pattern or ">", subject)]
        return max(
            matching, key=lambda rule: specificity(rule.pattern or ">"), default=self.default
        )

    def active_plain(self) -> list[PlainRule]:
        return [rule for rule in self.plain if rule.until is None]

    def plain_for(self, subject: str) -> PlainRule | None:
        """Return the subject's plain rule, preferring one whose stream acknowledges the subject."""
        matching = [rule for rule in self.active_plain() if matches(rule.pattern, subject)]
        return max(matching, key=lambda rule: rule.acknowledges(subject), default=None)

    def holding(self, pattern: str) -> list[Rule]:
        """Return every rule whose stream may hold a message that matches `pattern`."""
        return [rule for rule in self.all() if overlaps(rule.pattern or ">", pattern)]
