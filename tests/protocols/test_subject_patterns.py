import re
from functools import cache
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fiamme.protocols.errors import UsageError
from fiamme.protocols.settings.rules import Rule, Rules
from fiamme.protocols.subjects import (
    by_specificity,
    check_pattern,
    check_subject,
    covers,
    matches,
    overlaps,
    specificity,
)

from .seeded import seeded

# One more word and one more token than patterns use, so that every difference has a witness.
SUBJECTS = [".".join(words) for size in range(1, 6) for words in product("abc", repeat=size)]
patterns = st.builds(
    lambda head, last: ".".join([*head, last]),
    st.lists(st.sampled_from("ab*"), max_size=3),
    st.sampled_from("ab*>"),
)


@cache
def matched_by(pattern):
    regex = pattern.replace(".", r"\.").replace("*", "[^.]+").replace(">", ".+")
    return {subject for subject in SUBJECTS if re.fullmatch(regex, subject)}


@seeded
@given(patterns)
def test_matching_agrees_with_a_regular_expression(pattern):
    check_pattern(pattern)
    assert {subject for subject in SUBJECTS if matches(pattern, subject)} == matched_by(pattern)


@seeded
@given(patterns, st.lists(patterns, min_size=10, max_size=10))
def test_covers_is_inclusion_and_overlaps_is_intersection(first, others):
    for second in others:
        assert covers(first, second) == (matched_by(first) >= matched_by(second))
        assert overlaps(first, second) == bool(matched_by(first) & matched_by(second))


@seeded
@given(patterns, st.lists(patterns, min_size=10, max_size=10))
def test_rivals_never_tie_and_the_narrower_wins(first, others):
    for second in set(others) - {first}:
        if overlaps(first, second):
            assert specificity(first) != specificity(second)
        if covers(first, second):
            assert specificity(first) < specificity(second)


def test_specificity_is_decided_from_the_left():
    assert by_specificity([">", "*.b", "a.>", "a.b", "a.*"]) == ["a.b", "a.*", "a.>", "*.b", ">"]


@pytest.mark.parametrize(
    ("check", "text", "cause"),
    [
        (check_subject, "a b", "space"),
        (check_subject, "a\r\nPUB", "control"),
        (check_subject, "a.\ud800", "control"),
        (check_subject, "a.*", "wildcard"),
        (check_subject, "a..b", "empty token"),
        (check_subject, "", "empty token"),
        (check_subject, "é" * 513, "limit"),
        (check_subject, "a." * 24 + "a", "limit"),
        (check_subject, None, "text"),
        (check_pattern, "a.>.b", "put '>' last"),
        (check_pattern, "a.b*", "inside a word"),
    ],
)
def test_bad_subjects_and_patterns(check, text, cause):
    with pytest.raises(UsageError, match=cause):
        check(text)


@seeded
@given(st.lists(patterns, unique=True, max_size=5), patterns)
def test_a_subscriber_reads_every_class_that_its_subjects_go_to(ruled, subscribed):
    rules = Rules(subjects=tuple(Rule(pattern=pattern) for pattern in ruled))
    reordered = Rules(subjects=rules.subjects[::-1])
    read = rules.holding(subscribed)
    assert rules.default in read
    for subject in sorted(matched_by(subscribed))[::7]:
        assert rules.for_subject(subject) in read
        assert rules.for_subject(subject) == reordered.for_subject(subject)


def test_a_retired_rule_is_read_but_takes_nothing_new():
    wide, exact, old = (Rule(pattern=pattern) for pattern in ("a.>", "a.b", "a.c"))
    rules = Rules(subjects=(wide, exact), retired=(old,))
    assert [rules.for_subject(subject) for subject in ("a.b", "a.c", "z")] == [exact, wide, Rule()]
    assert rules.holding("a.c") == [Rule(), wide, old]


def test_class_names_are_safe_distinct_and_independent_of_the_window():
    lookalikes = ["a.*", "a.any", "A.any", "a-any", "é", "ü", "default", "x" * 99, "x" * 98]
    names = {Rule(pattern=pattern).name for pattern in [*lookalikes, None]}
    assert len(names) == len(lookalikes) + 1
    assert all(re.fullmatch("[a-z0-9-]{1,49}", name) for name in names)
    assert Rule(pattern="a", dedup_window=1).name == Rule(pattern="a").name
