"""Which rules come into force when a process brings its own.

Services with different settings files may share a namespace. So unless `force` is set, which is
what `fiamme subjects --apply` does, no subject's retention shrinks and no plain rule is dropped
merely because a file lacks it.
"""

from collections.abc import Collection

from msgspec.structs import replace

from fiamme.protocols.calendar.durations import format_duration
from fiamme.protocols.subjects import intersection, overlaps

from .rules import PlainRule, Rule, Rules

TURNED_OFF = 0.0
"""The `until` of a plain rule that has just been turned off. The caller fills in the time."""


def next_rules(
    current: Rules, wanted: Rules, not_plain: Collection[str] = (), *, force: bool = False
) -> tuple[Rules, list[str]]:
    """Return the rules that replace `current`, and a warning for each change that was withheld."""
    warnings: list[str] = []
    rules = wanted if force else _keep_retention(current, wanted, warnings)
    active = {rule.pattern for rule in rules.subjects}
    removed = {
        rule.pattern: rule for rule in (*wanted.retired, *current.retired, *current.subjects)
    }
    retired = tuple(rule for pattern, rule in removed.items() if pattern not in active)
    plain = {rule.key: rule for rule in wanted.plain}
    for old in current.plain:
        if new := plain.get(old.key):
            since = min(old.since, new.since or old.since)
            plain[old.key] = replace(old, since=since, until=new.until)
        elif old.until is not None:
            plain[old.key] = old
        elif force or old.pattern in not_plain or _is_replaced(old, wanted):
            plain[old.key] = replace(old, until=TURNED_OFF)
        else:
            plain[old.key] = old
            warnings.append(
                f"{old.pattern} stays plain, since another service may rely on it; give its table "
                "plain = false, or run `fiamme subjects --apply`"
            )
    ordered = sorted(plain.values(), key=lambda rule: (rule.pattern, rule.stream or ""))
    return replace(
        rules, retired=retired, plain=tuple(ordered), v2=current.v2 or wanted.v2
    ), warnings


def _is_replaced(old: PlainRule, wanted: Rules) -> bool:
    return any(
        new.stream != old.stream and overlaps(new.pattern, old.pattern)
        for new in wanted.active_plain()
    )


def _keep_retention(current: Rules, wanted: Rules, warnings: list[str]) -> Rules:
    def warn(rule: Rule) -> Rule:
        warnings.append(
            f"retention of {rule.pattern or '[defaults]'} stays {format_duration(rule.retention)}, "
            "since shortening it deletes messages and keys; "
            "run `fiamme subjects --apply` to shorten it"
        )
        return rule

    # A dropped rule stays whole, so that the rule that would take over need not be lengthened.
    named = {rule.pattern for rule in wanted.subjects}
    shortened = {old for old, new in _successors(current, wanted) if new.retention < old.retention}
    kept = [warn(old) for old in current.subjects if old in shortened and old.pattern not in named]
    rules = replace(wanted, subjects=(*wanted.subjects, *kept))
    # The stream of a retired rule keeps its messages too, if the rule comes back.
    pairs = _successors(current, rules)
    pairs |= {(o, n) for o in current.all() for n in rules.all() if o.pattern == n.pattern}

    def lengthened(rule: Rule) -> Rule:
        longest = max((old.retention for old, new in pairs if new == rule), default=0.0)
        return warn(replace(rule, retention=longest)) if longest > rule.retention else rule

    return replace(
        rules, default=lengthened(rules.default), subjects=tuple(map(lengthened, rules.subjects))
    )


def _successors(before: Rules, after: Rules) -> set[tuple[Rule, Rule]]:
    """Every pair of rules such that some subject has the first `before` and the second `after`."""
    olds, news = ({r.pattern or ">" for r in (x.default, *x.subjects)} for x in (before, after))
    depth = max(pattern.count(".") for pattern in olds | news) + 1
    shared = {intersection(old, new) for old in olds for new in news if overlaps(old, new)}
    # In a subject, "*" stands for a word that no pattern names. One of each length is enough.
    subjects = {p.replace(">", "*" + ".*" * extra) for p in shared for extra in range(depth + 1)}
    return {(before.for_subject(subject), after.for_subject(subject)) for subject in subjects}
